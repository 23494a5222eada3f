//! Ties a cache to the tables that its rows came from.

use sha2::{Digest, Sha256};

use crate::checkpoint::Table;
use crate::sys::file::FileStatus;

/// A digest of where some tables' rows lie, and of the status of their files.
///
/// Any write to a file moves its ctime, which no program can put back. A copy, a rename or a `chmod` also gives a
/// new fingerprint. That costs the cache, but only reading a whole table could tell those from an edit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    /// `status_of` takes an index into the checkpoint's files.
    pub fn new(tables: &[Table], status_of: impl Fn(usize) -> FileStatus) -> Self {
        let mut hasher = Sha256::new();
        let mut add = |numbers: &[u64]| numbers.iter().for_each(|number| hasher.update(number.to_le_bytes()));
        for table in tables {
            add(&[table.planes.len() as u64]);
            for plane in &table.planes {
                add(&[plane.bytes as u64, plane.shards.len() as u64]);
                for (first_row, extent) in &plane.shards {
                    // The device's number is left out, because it may change at a reboot.
                    let FileStatus { inode, size, mtime, ctime, .. } = status_of(extent.file);
                    add(&[*first_row, extent.offset, inode, size]);
                    add(&[mtime.0, mtime.1, ctime.0, ctime.1].map(|part| part as u64));
                }
            }
        }
        Self(hasher.finalize().into())
    }
}
