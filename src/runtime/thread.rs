//! How our own threads behave in someone else's process.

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
pub(crate) fn spin_until<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    if let Some(found) = look() {
        return Some(found);
    }
    let started = Instant::now();
    while started.elapsed() < limit {
        // What is awaited may need this very core.
        std::thread::yield_now();
        if let Some(found) = look() {
            return Some(found);
        }
    }
    None
}
