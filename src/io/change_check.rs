//! Notices a file that changes under a running engine, without a system call for each request.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::Files;
use crate::error::{Error, Result};

/// For this long after the files were checked, they are taken to be the same.
const INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct ChangeCheck {
    opened: Instant,
    /// When the next check is due, in nanoseconds since `opened`.
    due: AtomicU64,
    /// It stays, because the cache and the slots may hold bytes that were read after the change.
    change: OnceLock<Error>,
}

impl ChangeCheck {
    pub fn new(now: Instant) -> Self {
        Self { opened: now, due: AtomicU64::new(0), change: OnceLock::new() }
    }

    /// Checks the files if that is due. Once it has found a change, it always fails.
    pub fn run(&self, files: &Files, now: Instant) -> Result<()> {
        if let Some(change) = self.change.get() {
            return Err(change.clone());
        }
        let age = now.saturating_duration_since(self.opened);
        if (age.as_nanos() as u64) < self.due.load(Acquire) {
            return Ok(());
        }
        // The next check is put off only afterwards. A thread that comes meanwhile makes a check of its own.
        match files.check_contents() {
            Ok(()) => {
                self.due.store((age + INTERVAL).as_nanos() as u64, Release);
                Ok(())
            }
            // A check that could not be made says nothing about the file.
            Err(error) if error.raw_os_error().is_some() => Err(error),
            Err(change) => {
                let change = self.change.get_or_init(|| {
                    tracing::error!("{change}; requests fail until the checkpoint is opened again");
                    change
                });
                Err(change.clone())
            }
        }
    }
}
