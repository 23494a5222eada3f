//! How our own threads behave in someone else's process.

use std::cell::Cell;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};

/// Leaves the process's signals to the host's threads, and makes short sleeps short.
pub(crate) fn prepare_thread() {
    let mut blocked = SigSet::all();
    // These are raised by the thread itself, and blocking them would bypass the host's handlers.
    let own =
        [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGSYS, Signal::SIGPROF];
    own.into_iter().for_each(|signal| blocked.remove(signal));
    // Both are courtesies, so they may fail.
    let _ = blocked.thread_block();
    let _ = nix::sys::prctl::set_timerslack(1000);
}

/// Looks without sleeping, at least once, for up to `limit`.
///
/// On a core that others want, a thread that yields waits out their time slices, where one that sleeps
/// is woken at once. So after a long yield the thread does not spin for a while.
pub(crate) fn spin_until<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    const YIELD_EVERY: Duration = Duration::from_micros(40);
    const LONG_YIELD: Duration = Duration::from_micros(500);
    const PAUSE_PER_YIELD: u32 = 50;
    const LONGEST_PAUSE: Duration = Duration::from_secs(1);
    thread_local!(static PAUSED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) });

    let mut found = look();
    if found.is_some() || limit.is_zero() {
        return found;
    }
    let started = Instant::now();
    let (mut now, mut last_yield) = (started, started);
    while found.is_none() && now - started < limit && PAUSED_UNTIL.get().is_none_or(|end| now >= end) {
        // What is awaited may need this very core.
        if now - last_yield >= YIELD_EVERY {
            std::thread::yield_now();
            last_yield = Instant::now();
            if last_yield - now > LONG_YIELD {
                PAUSED_UNTIL.set(Some(last_yield + LONGEST_PAUSE.min((last_yield - now) * PAUSE_PER_YIELD)));
            }
        }
        (0..16).for_each(|_| std::hint::spin_loop());
        (found, now) = (look(), Instant::now());
    }
    found
}
