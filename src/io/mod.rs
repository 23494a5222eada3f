//! Reading from checkpoint files: one trait, over io_uring or a pool of `pread` threads.

mod bulk;
mod change_check;
mod descriptor;
mod file;
mod mirror;
pub(crate) mod plan;
mod pool;
mod read;
mod ring;
mod storage;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;

pub(crate) use bulk::BulkRead;
pub(crate) use change_check::ChangeCheck;
pub(crate) use file::{Alignment, DriveSet, Files};
pub(crate) use mirror::{Comparison, Mirror, find_mirrors};
pub(crate) use read::Read;
pub(crate) use storage::{DirectFile, DiskOptions, OpenedDisk, Storage, SystemStorage};

use crate::error::Result;

/// Runs reads. It owns each until the kernel has finished with its buffer.
pub(crate) trait Disk: Send {
    /// Queues a read. The caller keeps each drive within the depth that the disk was made with.
    fn start(&mut self, read: Read);

    /// Issues what is queued and collects what has ended, without waiting. An error means that
    /// the disk itself is broken.
    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()>;

    /// Readable when [`Self::advance`] has something to collect.
    fn ready(&self) -> BorrowedFd<'_>;

    /// Waits for the reads in flight and discards them. If they do not end in time, it leaks their buffers.
    fn close(&mut self) -> Result<()>;
}
