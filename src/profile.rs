//! Where the time goes: how long work waits for each actor, and how long the actor takes over it.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::config::Role;
use crate::lock::lock;
use crate::time::Clock;

const MAX_NANOS: u64 = 3_600_000_000_000;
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
            hdrhistogram::Histogram::new_with_max(MAX_NANOS, SIGNIFICANT_DIGITS)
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

/// Times one piece of work at each actor in turn. It travels with the work.
#[derive(Clone, Copy)]
pub(crate) struct StageTimer {
    queued: Instant,
    started: Option<Instant>,
}

impl StageTimer {
    /// When the work was submitted, or left the last actor.
    pub fn queued(&self) -> Instant {
        self.queued
    }
}

/// Collects every actor's times. Each actor has a lock of its own, so actors do not contend.
pub(crate) struct Profiler {
    stages: [Mutex<StageProfile>; Role::ALL.len()],
    clock: Arc<dyn Clock>,
}

impl Profiler {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        let stage = |role: Role| StageProfile {
            actor: role.name(),
            wait: Histogram::new(),
            service: Histogram::new(),
        };
        Self { stages: Role::ALL.map(stage).map(Mutex::new), clock }
    }

    pub fn snapshot(&self) -> Vec<StageProfile> {
        self.stages.iter().map(|stage| lock(stage).clone()).collect()
    }

    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// A timer for work that begins to wait now.
    pub fn timer(&self) -> StageTimer {
        StageTimer { queued: self.clock.now(), started: None }
    }

    /// Ends the wait and starts the service. It does nothing if the service has started already.
    pub fn start(&self, timer: &mut StageTimer) {
        if timer.started.is_none() {
            timer.started = Some(self.clock.now());
        }
    }

    /// Records the wait and the service under `role`, and starts the wait for the next actor.
    pub fn stop(&self, timer: &mut StageTimer, role: Role) {
        let now = self.clock.now();
        let started = timer.started.unwrap_or(now);
        let mut stage = lock(&self.stages[role as usize]);
        stage.wait.0.saturating_record((started - timer.queued).as_nanos() as u64);
        stage.service.0.saturating_record((now - started).as_nanos() as u64);
        *timer = StageTimer { queued: now, started: None };
    }
}
