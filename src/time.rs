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

/// A timeout that runs only while this process does.
///
/// A process may be stopped for a long time, by SIGSTOP or a debugger. The threads that we wait for are stopped
/// too, so that time must not count. We therefore wait in short steps, and count a step that took far too long
/// as a short one.
pub(crate) struct Countdown<'a> {
    clock: &'a dyn Clock,
    left: Duration,
    max_wait: Duration,
    last_step: Instant,
}

impl<'a> Countdown<'a> {
    const MAX_WAIT: Duration = Duration::from_millis(100);
    /// A short timeout has shorter waits, so that one stop cannot use it up either.
    const MIN_WAITS: u32 = 8;

    pub fn new(clock: &'a dyn Clock, timeout: Duration) -> Self {
        let max_wait = (timeout / Self::MIN_WAITS).clamp(Duration::from_nanos(1), Self::MAX_WAIT);
        Self { clock, left: timeout, max_wait, last_step: clock.now() }
    }

    /// How long to wait before looking again, or `None` if the time had run out before the last look.
    pub fn next_wait(&mut self) -> Option<Duration> {
        if self.left.is_zero() {
            return None;
        }
        let now = self.clock.now();
        let counted = (now - self.last_step).min(2 * self.max_wait);
        self.left = self.left.saturating_sub(counted);
        self.last_step = now;
        Some(self.left.min(self.max_wait))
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

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// Moves on by `step` whenever it is read.
    struct SteppingClock {
        now: Mutex<Instant>,
        step: Duration,
    }

    impl Clock for SteppingClock {
        fn now(&self) -> Instant {
            let mut now = self.now.lock().unwrap();
            *now += self.step;
            *now
        }
    }

    fn waits_until_expiry(timeout_ms: u64, step_ms: u64) -> usize {
        let clock = SteppingClock { now: Mutex::new(Instant::now()), step: Duration::from_millis(step_ms) };
        let mut countdown = Countdown::new(&clock, Duration::from_millis(timeout_ms));
        std::iter::from_fn(|| countdown.next_wait()).count()
    }

    #[test]
    fn short_steps_count_in_full_and_a_stop_of_the_process_does_not() {
        assert_eq!(waits_until_expiry(10_000, 1), 10_000);
        assert_eq!(waits_until_expiry(10_000, 60_000), 50);
        assert_eq!(waits_until_expiry(16, 60_000), 4);
        assert_eq!(waits_until_expiry(0, 0), 0);
    }
}
