//! Room for hints. They have no ticket, so this is what bounds them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) const HINTS_IN_FLIGHT: usize = 16;

/// Counts the hints that the actors hold.
pub(crate) struct HintCredits(Arc<AtomicUsize>);

/// One hint's place in the inboxes, given back on drop.
pub(crate) struct HintCredit(Arc<AtomicUsize>);

impl HintCredits {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn take(&self) -> Option<HintCredit> {
        let credit = HintCredit(self.0.clone());
        (self.0.fetch_add(1, Ordering::AcqRel) < HINTS_IN_FLIGHT).then_some(credit)
    }
}

impl Drop for HintCredit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }
}
