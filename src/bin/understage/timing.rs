//! How long a run's requests took.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

/// How long some requests took.
#[derive(Default)]
pub struct Latencies(pub Vec<Duration>);

impl Latencies {
    /// The total time. What the caller does between requests is not counted.
    pub fn seconds(&self) -> f64 {
        self.0.iter().sum::<Duration>().as_secs_f64()
    }

    pub fn percentile_us(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        let rank = (self.0.len() * percent).div_ceil(100);
        sorted.sort_unstable();
        sorted.get(rank.saturating_sub(1)).map_or(f64::NAN, |latency| latency.as_nanos() as f64 / 1e3)
    }

    pub fn summary(&self, tokens_each: usize) -> Value {
        let tokens = self.0.len() * tokens_each;
        json!({
            "tokens": tokens,
            "tokens_per_second": tokens as f64 / self.seconds(),
            "p50_us": self.percentile_us(50),
            "p99_us": self.percentile_us(99),
        })
    }
}

#[derive(Default)]
pub struct Timing {
    started: Option<Instant>,
    /// From the first submit to the last completion.
    pub seconds: f64,
    /// From each submit to its completion.
    pub latencies: Latencies,
}

impl Timing {
    pub fn time<T>(&mut self, request: impl FnOnce() -> T) -> T {
        let submitted = Instant::now();
        let outcome = request();
        let completed = Instant::now();
        self.latencies.0.push(completed - submitted);
        self.seconds = (completed - *self.started.get_or_insert(submitted)).as_secs_f64();
        outcome
    }

    /// It is 0 for a run without requests.
    pub fn percentile_us(&self, percent: usize) -> f64 {
        if self.latencies.0.is_empty() { 0.0 } else { self.latencies.percentile_us(percent) }
    }
}
