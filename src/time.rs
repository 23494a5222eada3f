//! Where an engine gets the time from, and how long it waits before it gives up.

use std::time::{Duration, Instant};

pub(crate) trait Clock: Send + Sync {
    fn now(&self) -> Instant;

    /// Zero once the deadline has passed. No deadline gives no limit.
    fn time_until(&self, deadline: Option<Instant>) -> Option<Duration> {
        deadline.map(|deadline| deadline.saturating_duration_since(self.now()))
    }
}

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }
}

/// How long closing waits for something that does not answer, before it leaks the memory in use there.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Timeouts {
    /// For the reads in flight.
    pub disk: Duration,
    /// For an accelerator's transfers, or for a stream to pass a lease's release.
    pub device: Duration,
    /// For the worker threads. They wait for the disk and the device first, so this is longer than both.
    pub workers: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            disk: Duration::from_secs(10),
            device: Duration::from_secs(10),
            workers: Duration::from_secs(30),
        }
    }
}
