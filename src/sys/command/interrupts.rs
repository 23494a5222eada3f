//! Ctrl-C and its like.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::low_level;

/// A second signal ends the process if it comes this long after the first. One that comes sooner is taken
/// for a key pressed twice.
const FORCE_EXIT_AFTER_MS: u64 = 3000;

/// 0 until a signal comes. Then 1 plus the milliseconds from installing the handlers to the first signal.
static INTERRUPTED_AT: AtomicU64 = AtomicU64::new(0);

/// Makes Ctrl-C, a hang-up or `kill` only show in [`has_come`], and a limit on file size an
/// error from the write, so that partial files are removed.
pub fn defer() -> io::Result<()> {
    static START: OnceLock<Instant> = OnceLock::new();
    let start = Instant::now();
    if START.set(start).is_err() {
        return Ok(());
    }
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // Under nohup, a hang-up must stay ignored.
        if signal == SIGHUP && is_ignored(signal) {
            continue;
        }
        let handle = move || {
            let now = 1 + start.elapsed().as_millis() as u64;
            let first = INTERRUPTED_AT.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed);
            if first.is_err_and(|first| now > first + FORCE_EXIT_AFTER_MS) {
                let _ = low_level::emulate_default_handler(signal);
            }
        };
        // SAFETY: reading the clock, an atomic and the default action are all allowed in a handler.
        unsafe { low_level::register(signal, handle) }?;
    }
    // SAFETY: the handler does nothing.
    unsafe { low_level::register(SIGXFSZ, || {}) }?;
    Ok(())
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new one the call changes nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Whether a signal has been deferred.
pub fn has_come() -> bool {
    INTERRUPTED_AT.load(Ordering::Relaxed) != 0
}
