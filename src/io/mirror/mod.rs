//! Mirrors: copies of a checkpoint's files on other drives, which share its reads.
//!
//! [`find_mirrors`] pairs the files by a few samples. A mirror is read only once [`Comparison`] has proved it equal.

mod comparison;
mod find;
mod record;

pub(crate) use comparison::Comparison;
pub(crate) use find::find_mirrors;

use crate::checkpoint::SourceFile;

/// A file that seems to be a copy of one of the checkpoint's.
#[derive(Clone)]
pub(crate) struct Mirror {
    /// An index into the checkpoint's files.
    pub original: usize,
    pub source: SourceFile,
    pub drive: DriveName,
    /// Whether it may be the copy of another model that the process serves. A difference is then only a warning.
    pub may_be_unrelated: bool,
}

/// Equal for the files that share a queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DriveName {
    device: u64,
    /// How many earlier copies of the same file that device has. A file system that spans several drives gives them
    /// all one number, so each copy is taken to be on its own.
    earlier_copies: usize,
}

impl DriveName {
    pub fn of_device(device: u64) -> Self {
        Self { device, earlier_copies: 0 }
    }
}
