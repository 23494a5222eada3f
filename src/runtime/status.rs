//! Whether an engine still takes requests: it may have stopped, or this may be a forked child's copy of it.

use std::sync::OnceLock;

use crate::error::{Error, Result, ensure, error};
use crate::sys::ForkMark;

pub(crate) struct Status {
    origin: ForkMark,
    stop_cause: OnceLock<Error>,
}

impl Status {
    pub(super) fn new() -> Self {
        Self { origin: ForkMark::new(), stop_cause: OnceLock::new() }
    }

    /// Refuses all later requests with `cause`, unless there is an earlier one.
    pub(super) fn stop(&self, cause: Error) {
        self.stop_cause.get_or_init(|| cause);
    }

    pub fn is_stopped(&self) -> bool {
        self.stop_cause.get().is_some()
    }

    /// Whether this is a forked child's copy. There the threads are gone, the locks may be held for good, and
    /// the ring and the descriptors are the parent's. So a child must leak such a copy, not use or free it.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_in_child()
    }

    /// Fails in a forked child.
    pub fn check_process(&self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            Stopped,
            "the engine belongs to process {}, from which this one was forked; open a new one here",
            self.origin.process()
        );
        Ok(())
    }

    /// Fails in a forked child, and once the engine has stopped.
    pub fn check_running(&self) -> Result<()> {
        self.check_process()?;
        self.stop_cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Why work that neither failed nor was cancelled has been dropped.
    pub fn stop_cause(&self) -> Error {
        // A panic drops the work in hand before the engine is stopped with its message.
        self.check_running()
            .err()
            .unwrap_or_else(|| error!(Stopped, "an actor panicked while it held this request"))
    }
}
