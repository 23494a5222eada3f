//! Room in the inboxes for work that has no ticket: hints, and the steps of graph gates.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Finished, JobSink};
use crate::error::{Error, error};

pub(crate) const MAX_HINTS: usize = 16;
pub(crate) const MAX_GATES: usize = 64;

pub(crate) struct Credits {
    taken: Arc<AtomicUsize>,
    limit: usize,
}

/// Room for one hint or gate. It is given back on drop.
pub(crate) struct Credit(Arc<AtomicUsize>);

impl Credits {
    pub fn new(limit: usize) -> Self {
        Self { taken: Arc::default(), limit }
    }

    pub fn take(&self) -> Option<Credit> {
        let taken_before = self.taken.fetch_add(1, Ordering::AcqRel);
        let credit = Credit(self.taken.clone());
        // Over the limit, the credit's drop undoes the increment.
        if taken_before < self.limit { Some(credit) } else { None }
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }
}

/// Nobody hears how a hint ended. Its job only has to hold the credit until then.
impl JobSink for Credit {
    fn complete(&self, _: Finished) {}

    fn stop_cause(&self) -> Error {
        error!(Stopped, "the hint was dropped")
    }
}
