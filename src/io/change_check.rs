//! Notices a file that changes under a running engine.
//!
//! A file is checked after it has been read, and before those bytes are used. So what is in memory is right, and
//! a request that needs no read makes no system call. Such requests check all the files now and then.
//!
//! A change to one of the checkpoint's own files fails every request from then on, because the application may read
//! its dense weights from there. A mirror that changes is only dropped.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::Files;
use crate::checkpoint::FirstChange;
use crate::error::Result;

const INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct ChangeCheck {
    opened: Instant,
    /// When the next check of all the files is due, in nanoseconds since `opened`.
    due: AtomicU64,
    change: FirstChange,
}

impl ChangeCheck {
    pub fn new(now: Instant) -> Self {
        Self { opened: now, due: AtomicU64::new(0), change: FirstChange::default() }
    }

    /// Checks the files with these indices.
    pub fn run(&self, files: &Files, indices: impl IntoIterator<Item = usize>) -> Result<()> {
        indices.into_iter().try_for_each(|index| self.check(files, index).map(drop))?;
        self.change.check(|| Ok(()))
    }

    /// Says whether what has been read from a file may be delivered. If not, the file has been dropped, and those
    /// bytes must be read again from another copy.
    pub fn check(&self, files: &Files, index: usize) -> Result<bool> {
        let outcome = if files.mirror_indices().contains(&index) {
            self.change.check(|| Ok(()))?;
            files.check_contents(index)
        } else {
            match self.change.check(|| files.check_contents(index)) {
                // Without an errno it is a change, and not a check that the drive's failure has prevented.
                Err(change) if change.raw_os_error().is_none() => return Err(change),
                outcome => outcome,
            }
        };
        match outcome {
            Ok(()) => Ok(files.is_in_use(index)),
            Err(cause) => files.drop_copy(index, cause).map(|()| false),
        }
    }

    /// Checks all the files, if that is due.
    pub fn run_if_due(&self, files: &Files, now: Instant) -> Result<()> {
        let age = now.saturating_duration_since(self.opened);
        if (age.as_nanos() as u64) < self.due.load(Acquire) {
            return self.run(files, []);
        }
        // The next check is put off only afterwards. A thread that comes meanwhile makes a check of its own.
        self.run(files, files.indices())?;
        self.due.store((age + INTERVAL).as_nanos() as u64, Release);
        Ok(())
    }
}
