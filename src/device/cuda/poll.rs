//! Waiting for the GPU with a timeout. The driver has no call for that.

use std::time::Duration;

use crate::time::{Countdown, SystemClock};

pub(super) const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Polls until `is_done`, and says whether that happened. The last poll starts after the timeout has passed.
pub(super) fn poll_until(timeout: Duration, interval: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let mut countdown = Countdown::new(&SystemClock, timeout);
    while !is_done() {
        let Some(max_wait) = countdown.next_wait() else { return false };
        std::thread::sleep(interval.min(max_wait));
    }
    true
}
