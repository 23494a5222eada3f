//! Reads through io_uring.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::read::Attempt;
use super::{Disk, Read};
use crate::error::{Result, error};
use crate::sys::{Uring, wait_readable};
use crate::time::{Clock, Countdown};

/// The kernel hands a submission to the drive only when it has prepared all of it. So an idle drive gets this many
/// reads to work on meanwhile, and each further submission has one more than the last.
const FIRST_SUBMISSION: usize = 2;

pub(super) struct Ring {
    ring: Uring,
    /// The kernel writes to a buffer even after a cancel or the ring's drop, so only a completion
    /// takes a read out of here.
    reads: Slab<Read>,
    /// Reads are submitted as soon as this many are queued.
    submission_size: usize,
    timeout: Duration,
    clock: Arc<dyn Clock>,
}

impl Ring {
    /// Fails if io_uring is missing, denied, or too old to read.
    pub fn new(depth: usize, timeout: Duration, clock: Arc<dyn Clock>) -> io::Result<Self> {
        let reads = Slab::with_capacity(depth);
        Ok(Self { ring: Uring::new(depth)?, reads, submission_size: FIRST_SUBMISSION, timeout, clock })
    }

    fn queue(&mut self, key: usize) {
        let Attempt { file, offset, out, is_retry } = self.reads[key].next_attempt();
        // SAFETY: the read keeps its file and memory alive, and stays in `reads` until it completes.
        unsafe { self.ring.queue_read(file, offset, out, is_retry, key) };
    }

    fn submit(&mut self) -> Result<()> {
        self.ring
            .submit_all(self.timeout)
            .map_err(|cause| error!(Io, "io_uring refused to take reads: {cause}").caused_by(&cause))
    }
}

impl Disk for Ring {
    fn start(&mut self, read: Read) {
        if self.reads.is_empty() {
            self.submission_size = FIRST_SUBMISSION;
        }
        let key = self.reads.insert(read);
        self.queue(key);
        if self.ring.queued() == self.submission_size {
            self.ring.submit_some(self.submission_size);
            self.submission_size += 1;
        }
    }

    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()> {
        self.submit()?;
        self.ring.flush_completions();
        while let Some((key, result)) = self.ring.next_completion() {
            match self.reads[key].record(result) {
                Some(outcome) => ended.push((self.reads.remove(key), outcome)),
                None => self.queue(key),
            }
        }
        self.submit()
    }

    fn ready(&self) -> BorrowedFd<'_> {
        self.ring.fd()
    }

    fn close(&mut self) -> Result<()> {
        let timeout = self.timeout;
        let mut countdown = Countdown::new(&*self.clock, timeout);
        // The kernel has never seen the reads that are still queued.
        let unsubmitted = self.ring.queued();
        while self.reads.len() > unsubmitted {
            let Some(wait) = countdown.next_wait() else {
                let stuck = self.reads.len();
                std::mem::forget(std::mem::take(&mut self.reads));
                return Err(error!(
                    Io,
                    "{stuck} reads did not end within {timeout:?}; their buffers are leaked"
                ));
            };
            wait_readable(self.ring.fd(), None, Some(wait));
            while let Some((key, _)) = self.ring.next_completion() {
                self.reads.remove(key);
            }
        }
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // An explicit `close` has already reported any failure.
        let _ = self.close();
    }
}
