//! The totals behind [`Stats`](crate::Stats), which describes them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::checkpoint::ExpertBank;
use crate::memory::slots::ResidentBits;

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: u64) {
        // Most counts are 0 for most requests, and skipping them keeps the threads off each other's cache lines.
        if count > 0 {
            self.0.fetch_add(count, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A number that is replaced, and not added to.
#[derive(Default)]
pub(crate) struct Level(AtomicU64);

impl Level {
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// How many callers are waiting now.
#[derive(Default)]
pub(crate) struct Waiters(AtomicU64);

impl Waiters {
    /// Counts the caller while `wait` runs.
    pub fn during<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Relaxed);
        let outcome = wait();
        self.0.fetch_sub(1, Relaxed);
        outcome
    }

    pub fn any(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub waiters: Waiters,
    pub reads: Counter,
    pub bytes_read: Counter,
    pub mirror_bytes_read: Counter,
    pub useful_bytes: Counter,
    pub keep_alive_reads: Counter,
    pub read_errors: Counter,
    pub read_retries: Counter,
    pub failed_requests: Counter,
    pub row_stall_ns: Counter,
    pub expert_stall_ns: Counter,
    pub rows_from_cache: Counter,
    pub row_evictions: Counter,
    pub row_hints_used: Counter,
    pub row_hints_wasted: Counter,
    pub expert_staging_hits: Counter,
    pub experts_read: Counter,
    pub expert_evictions: Counter,
    pub expert_hints_used: Counter,
    pub expert_hints_wasted: Counter,
    pub hints_dropped: Counter,
    /// One for each of the checkpoint's banks.
    pub banks: Vec<BankCounters>,
}

pub(crate) struct BankCounters {
    pub requests: Counter,
    pub misses: Counter,
    /// Choices that `prefer_resident` replaced.
    pub replacements: Counter,
    /// How many experts its latest waves named as held elsewhere.
    pub held_elsewhere: Level,
    pub resident: ResidentBits,
}

impl Counters {
    pub fn new(banks: &[ExpertBank]) -> Self {
        let of_bank = |bank: &ExpertBank| BankCounters {
            requests: Counter::default(),
            misses: Counter::default(),
            replacements: Counter::default(),
            held_elsewhere: Level::default(),
            resident: ResidentBits::new(bank.experts()),
        };
        Self { banks: banks.iter().map(of_bank).collect(), ..Self::default() }
    }
}
