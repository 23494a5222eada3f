//! Where the time goes: how long work waits for each actor, and how long that takes over it.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::config::Role;

const LONGEST_NANOS: u64 = 3_600_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 2;

/// One actor's times since the engine opened. A sample is a batch, an acquire or an expert.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StageProfile {
    /// The actor, as pipelines name it.
    pub actor: &'static str,
    /// From the end of the stage before, or from the submit, to the start of this one.
    pub wait: Histogram,
    /// From that start to its end. For the reader and the uploader this is mostly the disk's time and the
    /// device's; for the lease-keeper it is the choice of slots.
    pub service: Histogram,
}

/// Durations, to within 1%.
#[derive(Clone)]
pub struct Histogram(hdrhistogram::Histogram<u64>);

impl Histogram {
    fn new() -> Self {
        Self(
            hdrhistogram::Histogram::new_with_max(LONGEST_NANOS, SIGNIFICANT_DIGITS)
                .expect("the bounds are valid"),
        )
    }

    /// The number of samples.
    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// Their mean, or zero if there are none.
    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.0.mean() as u64)
    }

    /// The duration that this fraction of the samples do not exceed: 0.5 gives the median.
    pub fn quantile(&self, fraction: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_quantile(fraction))
    }
}

impl fmt::Debug for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Histogram").field("count", &self.count()).field("mean", &self.mean()).finish()
    }
}

/// Only an actor's own replicas, and whoever asks for a copy, ever meet at its lock.
pub(crate) struct Profiler([Mutex<StageProfile>; Role::ALL.len()]);

impl Profiler {
    pub fn new() -> Self {
        let stage = |role: Role| StageProfile {
            actor: role.name(),
            wait: Histogram::new(),
            service: Histogram::new(),
        };
        Self(Role::ALL.map(stage).map(Mutex::new))
    }

    pub fn snapshot(&self) -> Vec<StageProfile> {
        self.0.iter().map(|stage| stage.lock().unwrap_or_else(PoisonError::into_inner).clone()).collect()
    }
}

/// Travels with a piece of work.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    queued: Instant,
    started: Option<Instant>,
}

impl Clock {
    pub fn queued_now() -> Self {
        Self { queued: Instant::now(), started: None }
    }

    /// Does nothing if the stage has started already.
    pub fn start(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    /// Records the stage, and starts the wait for the next.
    pub fn stop(&mut self, role: Role, profiler: &Profiler) {
        let Self { queued, started } = std::mem::replace(self, Self::queued_now());
        let started = started.unwrap_or(self.queued);
        let mut stage = profiler.0[role as usize].lock().unwrap_or_else(PoisonError::into_inner);
        stage.wait.0.saturating_record((started - queued).as_nanos() as u64);
        stage.service.0.saturating_record((self.queued - started).as_nanos() as u64);
    }
}
