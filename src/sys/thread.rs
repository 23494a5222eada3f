//! How our own threads behave in someone else's process.

use std::cell::Cell;
use std::io;
use std::thread::{Builder, JoinHandle, Scope};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Starts one of our threads. It leaves the process's signals to the application's threads.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    with_signals_blocked(|| Builder::new().name(name.to_owned()).spawn(|| run(body)))
}

/// The same for a thread that ends with `scope`.
pub(crate) fn spawn_scoped<'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    body: impl FnOnce() + Send + 'scope,
) -> io::Result<()> {
    with_signals_blocked(|| Builder::new().name(name.to_owned()).spawn_scoped(scope, || run(body)))?;
    Ok(())
}

/// A new thread inherits the signal mask of the thread that starts it, so it never takes a signal if that
/// thread blocks them meanwhile.
fn with_signals_blocked<T>(start_thread: impl FnOnce() -> T) -> T {
    // These are raised by the thread itself, and blocking them would bypass the application's handlers.
    const UNBLOCKED: [Signal; 6] =
        [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGSYS, Signal::SIGPROF];
    let mut blocked = SigSet::all();
    for signal in UNBLOCKED {
        blocked.remove(signal);
    }
    let previous = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let started = start_thread();
    if let Ok(previous) = previous {
        let _ = previous.thread_set_mask();
    }
    started
}

fn run(body: impl FnOnce()) {
    // By default the kernel may end a sleep 50 us late, which is longer than some of ours are. The engine
    // works without this, so it may fail.
    const TIMER_SLACK_NANOS: u64 = 1000;
    let _ = nix::sys::prctl::set_timerslack(TIMER_SLACK_NANOS);
    body();
}

/// Calls `poll` until it finds something or `limit` has passed, without sleeping, and at least once.
///
/// It yields now and then, because what it waits for may need this very core. On a busy core a thread
/// that yields waits out the others' time slices, whereas one that sleeps is woken at once. So after a
/// slow yield, this thread does not spin for a while.
pub(crate) fn spin_until<T>(limit: Duration, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    const YIELD_INTERVAL: Duration = Duration::from_micros(40);
    const SLOW_YIELD: Duration = Duration::from_micros(500);
    /// A pause is this many times as long as the slow yield was.
    const PAUSE_FACTOR: u32 = 50;
    const MAX_PAUSE: Duration = Duration::from_secs(1);
    thread_local!(static PAUSED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) });

    let mut found = poll();
    if found.is_some() || limit.is_zero() {
        return found;
    }
    let started = Instant::now();
    let mut now = started;
    let mut last_yield = started;
    while found.is_none() && now - started < limit && PAUSED_UNTIL.get().is_none_or(|end| now >= end) {
        if now - last_yield >= YIELD_INTERVAL {
            std::thread::yield_now();
            last_yield = Instant::now();
            let yield_time = last_yield - now;
            if yield_time > SLOW_YIELD {
                PAUSED_UNTIL.set(Some(last_yield + MAX_PAUSE.min(yield_time * PAUSE_FACTOR)));
            }
        }
        for _ in 0..16 {
            std::hint::spin_loop();
        }
        found = poll();
        now = Instant::now();
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_thread_blocks_signals_and_its_parent_does_not() {
        let before = SigSet::thread_get_mask().unwrap();
        let check = || {
            let mask = SigSet::thread_get_mask().unwrap();
            assert!(mask.contains(Signal::SIGUSR1) && !mask.contains(Signal::SIGSEGV));
        };
        spawn("us-test", check).unwrap().join().unwrap();
        std::thread::scope(|scope| spawn_scoped(scope, "us-test", check).unwrap());
        assert_eq!(SigSet::thread_get_mask().unwrap(), before);
    }
}
