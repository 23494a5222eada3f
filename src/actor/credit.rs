//! Room in the inboxes for work that has no ticket: hints, and the steps of graph gates.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Finished, JobSink};
use crate::error::{Error, error};

pub(crate) const MOST_HINTS: usize = 16;
pub(crate) const MOST_GATES: usize = 64;

pub(crate) struct Credits {
    taken: Arc<AtomicUsize>,
    limit: usize,
}

/// One place, given back on drop.
pub(crate) struct Credit(Arc<AtomicUsize>);

impl Credits {
    pub fn new(limit: usize) -> Self {
        Self { taken: Arc::default(), limit }
    }

    pub fn take(&self) -> Option<Credit> {
        let credit = Credit(self.taken.clone());
        (self.taken.fetch_add(1, Ordering::AcqRel) < self.limit).then_some(credit)
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }
}

/// Nobody hears how a hint ended. Its job only has to keep its place until then.
impl JobSink for Credit {
    fn complete(&self, _: Finished) {}

    fn stop_cause(&self) -> Error {
        error!(Stopped, "the hint was dropped")
    }
}
