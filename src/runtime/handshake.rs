//! How a sender and a receiver of messages agree, without a lock, on whether the receiver is asleep or gone.
//!
//! Each side stores, fences, and loads what the other stores, so at least one of them sees the other.
//! tests/interleavings.rs compiles this file against loom's atomics.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::atomic::{AtomicBool, fence};

/// Spares a sender the system call unless the receiver is asleep.
#[derive(Default)]
pub(super) struct SleepFlag(AtomicBool);

impl SleepFlag {
    /// Call it after sending. It is true for only one sender each time that the receiver sleeps.
    pub fn needs_waking(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) && self.0.compare_exchange(true, false, Relaxed, Relaxed).is_ok()
    }

    /// Calls `sleep` unless `has_work`. A wake-up that comes before it must not be lost.
    pub fn sleep_unless(&self, has_work: impl FnOnce() -> bool, sleep: impl FnOnce()) {
        self.0.store(true, Relaxed);
        fence(SeqCst);
        if !has_work() {
            sleep();
        }
        self.0.store(false, Relaxed);
    }
}

/// Makes sure that somebody drops a message which is sent while its receiver goes away.
#[derive(Default)]
pub(super) struct ClosedFlag(AtomicBool);

impl ClosedFlag {
    /// Discard the queued messages after calling it.
    pub fn close(&self) {
        self.0.store(true, Relaxed);
        fence(SeqCst);
    }

    /// Call it after sending. If it is true, the sender must discard the queued messages.
    pub fn needs_discarding(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed)
    }
}
