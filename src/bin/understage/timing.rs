//! How long a run's requests took.

use std::time::{Duration, Instant};

pub struct Stopwatch {
    started: Instant,
    timing: Timing,
}

#[derive(Default)]
pub struct Timing {
    /// From the first submit to the last completion.
    pub seconds: f64,
    /// From each submit to its completion, ascending.
    latencies: Vec<Duration>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { started: Instant::now(), timing: Timing::default() }
    }

    pub fn time<T>(&mut self, request: impl FnOnce() -> T) -> T {
        let submitted = Instant::now();
        let outcome = request();
        let completed = Instant::now();
        self.timing.latencies.push(completed - submitted);
        self.timing.seconds = (completed - self.started).as_secs_f64();
        outcome
    }

    pub fn stop(mut self) -> Timing {
        self.timing.latencies.sort_unstable();
        self.timing
    }
}

impl Timing {
    /// The time spent in requests, without what the caller did between them.
    pub fn waiting_seconds(&self) -> f64 {
        self.latencies.iter().sum::<Duration>().as_secs_f64()
    }

    pub fn percentile_us(&self, percent: usize) -> f64 {
        let rank = (self.latencies.len() * percent).div_ceil(100);
        self.latencies.get(rank.saturating_sub(1)).map_or(0.0, |latency| latency.as_nanos() as f64 / 1e3)
    }
}
