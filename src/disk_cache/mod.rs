//! A file that keeps n-grams' rows together, so that an n-gram costs one read and not one for each head.
//!
//! A *group* is the rows of one n-gram, and its *record* is those rows with a checksum. The checksum also covers
//! the row ids and the checkpoint's fingerprint, so a record proves by itself that it is the one that was asked
//! for. Everything else in the file only says where to look, and damage to it can only cost reads.
//!
//! The deduper looks groups up in the [`Store`] and queues new ones there, the reader reads and checks records,
//! and the [`Writer`] takes the queue to the file.

mod file;
mod fingerprint;
mod format;
mod index;
mod layout;
mod record;
mod store;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::atomic::AtomicU64;

pub(crate) use file::{CacheFile, stored_size};
pub(crate) use fingerprint::{Evidence, Fingerprint};
pub(crate) use layout::{BLOCK, Layout};
pub(crate) use record::{CHECKSUM_BYTES, GroupId};
pub(crate) use store::{Intake, Store};
pub(crate) use writer::Writer;

/// The totals behind the engine's statistics, and one that the writer watches.
#[derive(Default)]
pub(crate) struct CacheCounters {
    pub rows_found: AtomicU64,
    pub bad_records: AtomicU64,
    pub bytes_written: AtomicU64,
    pub dropped: AtomicU64,
    /// Reads of any file that were started for a decode step.
    pub decode_reads: AtomicU64,
}
