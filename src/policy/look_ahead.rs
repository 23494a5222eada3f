//! Decides which of an application's ranked guesses are worth reading.
//!
//! A right guess saves the part of its read that falls in the disk's idle time. A wrong one costs a part of a
//! read. So three things are measured: how often each rank is right, how long the disk is idle between a guess
//! and its acquire, and how long a read takes. Every guess is checked, whether or not it was read, and nothing
//! is read until there is evidence that it pays.
//!
//! A disk that is held to a rate, as a cloud's is, only seems idle: it earns the next reads meanwhile. There a right guess
//! saves nothing. So none is read while the disk delivers as much as it ever has, and acquires still mostly wait for it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Later ranks count as the last of these.
const RANKS: usize = 64;
/// What every average is multiplied by at each of its samples. This gives a half-life of about 44 samples.
const DECAY: f32 = 63.0 / 64.0;
/// A rank starts with this many wrong guesses, so that a little luck does not get it read.
const INITIAL_DOUBT: f32 = 4.0;
/// What a wrong guess costs, in reads. It is stopped when the acquire arrives, but the pieces in flight delay that
/// acquire's own reads, and all of it takes memory bandwidth from the application.
const WRONG_GUESS_COST: f32 = 0.5;

/// The disk's rate is measured over spans of at least this length, which is several of a throttle's periods.
const RATE_SPAN: Duration = Duration::from_millis(800);
/// The disk is saturated at this share of its highest rate, if acquires wait for this share of the time.
const SATURATED_RATE: f64 = 0.8;
const SATURATED_WAITING: f64 = 0.4;
/// What the highest rate is multiplied by at each span, because another program may come to share the disk.
const PEAK_DECAY: f64 = 0.9995;

/// How much the disk delivers.
struct Throughput {
    since: Instant,
    idle_seconds_before: f64,
    reads: u32,
    /// In reads a second.
    peak_rate: f64,
    is_saturated: bool,
}

impl Throughput {
    fn count_read(&mut self, now: Instant, idle_seconds: f64) {
        self.reads += 1;
        if now - self.since < RATE_SPAN {
            return;
        }
        let seconds = (now - self.since).as_secs_f64();
        let rate = f64::from(self.reads) / seconds;
        let waiting = 1.0 - (idle_seconds - self.idle_seconds_before) / seconds;
        let peak_rate = rate.max(self.peak_rate * PEAK_DECAY);
        let is_saturated = rate >= SATURATED_RATE * peak_rate && waiting >= SATURATED_WAITING;
        // Only a disk that has once been waited for nearly all the time has shown what it can do.
        let is_saturated = is_saturated && self.peak_rate > 0.0;
        let peak_rate = if self.peak_rate > 0.0 || waiting > SATURATED_RATE { peak_rate } else { 0.0 };
        *self = Self { since: now, idle_seconds_before: idle_seconds, reads: 0, peak_rate, is_saturated };
    }
}

/// A quotient of two sums, in which older terms count for less.
#[derive(Clone, Copy, Default)]
struct Average {
    sum: f32,
    count: f32,
}

impl Average {
    fn add(&mut self, value: f32, count: f32) {
        self.sum = self.sum * DECAY + value;
        self.count = self.count * DECAY + count;
    }

    fn get(self) -> f32 {
        if self.count > 0.0 { self.sum / self.count } else { 0.0 }
    }
}

/// The guesses for one bank's next acquire.
struct Guesses {
    /// The rank and the id of each guessed expert that had no slot. The others say nothing about reading.
    missing: Vec<(usize, u32)>,
    idle_seconds_before: f64,
}

pub(crate) struct LookAhead {
    guesses: HashMap<usize, Guesses>,
    accuracy: [Average; RANKS],
    /// The seconds for which the disk is idle between a guess and its acquire.
    idle_per_guess: Average,
    seconds_per_read: Average,
    /// Whether an acquire is waiting for a read.
    is_busy: bool,
    /// When that last changed.
    since: Instant,
    /// The experts that have been read since then.
    reads: u32,
    /// All the idle time up to then.
    idle_seconds: f64,
    throughput: Throughput,
}

impl LookAhead {
    pub fn new(now: Instant) -> Self {
        Self {
            guesses: HashMap::new(),
            accuracy: [Average { sum: 0.0, count: INITIAL_DOUBT }; RANKS],
            idle_per_guess: Average::default(),
            seconds_per_read: Average::default(),
            is_busy: false,
            since: now,
            reads: 0,
            idle_seconds: 0.0,
            throughput: Throughput {
                since: now,
                idle_seconds_before: 0.0,
                reads: 0,
                peak_rate: 0.0,
                is_saturated: false,
            },
        }
    }

    /// Notes whether any acquire is waiting for a read. `now` is called only if that has changed.
    pub fn set_busy(&mut self, is_busy: bool, now: impl FnOnce() -> Instant) {
        if is_busy == self.is_busy {
            return;
        }
        let now = now();
        self.idle_seconds = self.idle_seconds_until(now);
        if self.is_busy && self.reads > 0 {
            self.seconds_per_read.add((now - self.since).as_secs_f32(), self.reads as f32);
        }
        self.is_busy = is_busy;
        self.since = now;
        self.reads = 0;
    }

    pub fn count_read(&mut self, now: Instant) {
        self.reads = self.reads.saturating_add(1);
        self.throughput.count_read(now, self.idle_seconds_until(now));
    }

    fn idle_seconds_until(&self, now: Instant) -> f64 {
        self.idle_seconds + if self.is_busy { 0.0 } else { (now - self.since).as_secs_f64() }
    }

    /// Replaces the bank's guesses, and returns the ids that are worth reading. `missing` has the rank and the id of
    /// each guessed expert that has no slot, the likeliest first.
    pub fn guess(&mut self, bank: usize, missing: Vec<(usize, u32)>, now: Instant) -> Vec<u32> {
        let read_seconds = self.seconds_per_read.get();
        let mut idle_left = if self.throughput.is_saturated { 0.0 } else { self.idle_per_guess.get() };
        let mut worth_reading = Vec::new();
        for &(rank, id) in &missing {
            let chance = self.accuracy[rank.min(RANKS - 1)].get();
            let hidden_seconds = idle_left.min(read_seconds);
            if chance * hidden_seconds > (1.0 - chance) * WRONG_GUESS_COST * read_seconds {
                worth_reading.push(id);
                idle_left -= hidden_seconds;
            }
        }
        self.guesses.insert(bank, Guesses { missing, idle_seconds_before: self.idle_seconds_until(now) });
        worth_reading
    }

    /// Learns from the acquire that the bank's guesses were for.
    pub fn check(&mut self, bank: usize, is_wanted: impl Fn(u32) -> bool, now: Instant) {
        let Some(Guesses { missing, idle_seconds_before }) = self.guesses.remove(&bank) else { return };
        self.idle_per_guess.add((self.idle_seconds_until(now) - idle_seconds_before) as f32, 1.0);
        for (rank, id) in missing {
            self.accuracy[rank.min(RANKS - 1)].add(u8::from(is_wanted(id)).into(), 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The ranks that are read in the end, if each is right in so many of ten acquires, a read takes 10 ms, and the
    /// disk is idle for `idle_ms` before each acquire.
    fn ranks_read(right_in_ten: &[u32], idle_ms: u64) -> Vec<u32> {
        let mut now = Instant::now();
        let mut look_ahead = LookAhead::new(now);
        let mut read = Vec::new();
        for turn in 0..300 {
            read = look_ahead.guess(0, (0..right_in_ten.len()).zip(0..).collect(), now);
            assert!(turn > 0 || read.is_empty(), "a guess is read with no evidence");
            now += Duration::from_millis(idle_ms);
            look_ahead.check(0, |id| turn % 10 < right_in_ten[id as usize], now);
            look_ahead.set_busy(true, || now);
            now += Duration::from_millis(10);
            look_ahead.count_read(now);
            look_ahead.set_busy(false, || now);
        }
        read
    }

    #[test]
    fn nothing_is_guessed_on_a_disk_that_is_held_to_a_rate() {
        for (is_held, expected) in [(false, vec![0]), (true, vec![])] {
            let mut now = Instant::now();
            let mut look_ahead = LookAhead::new(now);
            let mut read = Vec::new();
            for turn in 0..600 {
                // A prompt comes first, and keeps the disk busy.
                let idle = Duration::from_millis(if turn < 200 { 0 } else { 4 });
                read = look_ahead.guess(0, vec![(0, 0)], now);
                now += idle;
                look_ahead.check(0, |_| true, now);
                look_ahead.set_busy(true, || now);
                now += Duration::from_millis(10) - if is_held { idle } else { Duration::ZERO };
                look_ahead.count_read(now);
                look_ahead.set_busy(false, || now);
            }
            assert_eq!(read, expected);
        }
    }

    #[test]
    fn only_ranks_that_are_often_right_are_read() {
        assert_eq!(ranks_read(&[10, 1, 6, 0], 100), [0, 2]);
    }

    #[test]
    fn less_idle_time_takes_fewer_and_surer_guesses() {
        assert_eq!(ranks_read(&[9, 9, 9, 9], 18), [0, 1]);
        assert_eq!(ranks_read(&[6, 10], 3), [1]);
        assert!(ranks_read(&[10, 10], 0).is_empty());
    }
}
