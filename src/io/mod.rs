//! Reading from checkpoint files: one trait, over io_uring or a pool of `pread` threads.

mod bulk;
mod descriptor;
pub(crate) mod file;
pub(crate) mod plan;
mod pool;
mod ring;
mod signal;
#[cfg(test)]
pub(crate) mod simulated;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub(crate) use bulk::BulkRead;
pub(crate) use file::{Alignment, Files, OpenFile};
pub(crate) use pool::PreadPool;
pub(crate) use ring::Ring;
pub(crate) use signal::{Signal, wait_readable};

use crate::error::{Result, error};
use crate::memory::Buffer;

/// How long unwinding waits for the kernel or a device before it leaks what they hold.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// Runs reads. It owns each until the kernel has finished with its buffer.
pub(crate) trait Disk: Send {
    /// Queues a read. The caller keeps within the depth that the disk was made with.
    fn start(&mut self, read: Read);

    /// Issues what is queued and collects what has ended, without waiting. An error means that
    /// the disk itself is broken.
    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()>;

    /// Readable when [`Self::advance`] has something to do.
    fn ready(&self) -> BorrowedFd<'_>;

    /// Waits for the reads in flight and discards them. If they never end, it leaks their buffers.
    fn close(&mut self) -> Result<()>;
}

/// One aligned read into the start of a buffer.
pub(crate) struct Read {
    file: OpenFile,
    offset: u64,
    /// The bytes that must arrive. The padding after them may lie past the end of the file.
    needed: usize,
    arrived: usize,
    /// A refused read is tried again only once.
    has_fallen_back: bool,
    pub buffer: Buffer,
    /// The caller's name for this read.
    pub tag: usize,
}

impl Read {
    pub fn new(file: OpenFile, offset: u64, needed: usize, buffer: Buffer, tag: usize) -> Self {
        Self { file, offset, needed, arrived: 0, has_fallen_back: false, buffer, tag }
    }

    /// The bytes asked of the kernel.
    pub fn len(&self) -> usize {
        self.needed.next_multiple_of(self.file.data.alignment)
    }

    /// After a short read, direct I/O can only go on from a sector's start.
    fn resume_at(&self) -> usize {
        self.arrived - self.arrived % self.file.data.alignment
    }

    /// The file offset and the memory for the next attempt.
    fn remainder(&mut self) -> (u64, &mut [u8]) {
        let (start, end) = (self.resume_at(), self.len());
        (self.offset + start as u64, &mut self.buffer.host_mut()[start..end])
    }

    /// Takes an attempt's result, and returns `None` if another attempt is needed.
    fn record(&mut self, attempt: io::Result<usize>) -> Option<Result<()>> {
        let path = self.file.data.source.path.display();
        let reached = match attempt {
            Ok(count) => self.resume_at() + count,
            // io_uring cancels the reads of a thread that exits, as an inline caller may.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EINTR | libc::ECANCELED)) => return None,
            Err(cause) if !self.has_fallen_back && self.file.fall_back(&cause) => {
                self.has_fallen_back = true;
                return None;
            }
            Err(cause) => {
                return Some(Err(error!(Io, "cannot read {path} at byte {}: {cause}", self.offset)));
            }
        };
        if reached <= self.arrived {
            let (found, wanted) = (self.offset + reached as u64, self.offset + self.needed as u64);
            return Some(Err(error!(
                Io,
                "{path} has no data at byte {found}, expected data up to {wanted}; was it truncated?"
            )));
        }
        self.arrived = reached;
        (reached >= self.needed).then_some(Ok(()))
    }

    /// Runs the read on this thread.
    fn run(&mut self) -> Result<()> {
        use std::os::unix::fs::FileExt;
        let descriptor = self.file.descriptor.clone();
        loop {
            let (offset, memory) = self.remainder();
            let attempt = descriptor.file.read_at(memory, offset);
            if let Some(outcome) = self.record(attempt) {
                return outcome;
            }
        }
    }
}
