//! Ties a cache to the tables that its rows came from.

use sha2::{Digest, Sha256};

use crate::checkpoint::{Checkpoint, SourceFile, Table};
use crate::sys::file::FileStatus;

/// A digest of where some tables' rows lie, and of the status of their files.
///
/// Any write to a file moves its ctime, which no program can put back. So while this is the same, the rows are too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    /// `status_of` takes an index into the checkpoint's files.
    pub fn new(tables: &[Table], status_of: impl Fn(usize) -> FileStatus) -> Self {
        Self(digest(tables, |file| {
            // The device's number is left out, because it may change at a reboot.
            let FileStatus { inode, size, mtime, ctime, .. } = status_of(file);
            [bytes_of(&[inode, size]), bytes_of_time(mtime), bytes_of_time(ctime)].concat()
        }))
    }
}

/// What a cache knows of its tables' files, as they were when it was last opened. It follows the rule by which a
/// running engine watches them: a new ctime needs a cause that can be seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Evidence {
    pub fingerprint: Fingerprint,
    /// Of their inodes.
    pub files: [u8; 32],
    /// Of their sizes and mtimes, and samples of their contents.
    pub contents: [u8; 32],
    /// Of their names, permissions, owners and numbers of links.
    pub attributes: [u8; 32],
}

impl Evidence {
    /// `sample_of` takes an index into the checkpoint's files.
    pub fn new(checkpoint: &Checkpoint, sample_of: impl Fn(usize) -> [u8; 32]) -> Self {
        let (tables, files) = (checkpoint.tables(), checkpoint.files());
        Self {
            fingerprint: Fingerprint::new(tables, |file| files[file].status),
            files: digest(tables, |file| bytes_of(&[files[file].status.inode])),
            contents: digest(tables, |file| {
                let FileStatus { size, mtime, .. } = files[file].status;
                [bytes_of(&[size]), bytes_of_time(mtime), sample_of(file).into()].concat()
            }),
            attributes: digest(tables, |file| {
                let SourceFile { status: FileStatus { attributes: own, .. }, resolved, .. } = &files[file];
                let numbers = bytes_of(&[own.mode.into(), own.owner.into(), own.group.into(), own.links]);
                [&numbers, resolved.as_os_str().as_encoded_bytes()].concat()
            }),
        }
    }

    /// Whether the files still have the rows that they had `before`.
    pub fn shows_same_rows(&self, before: &Self) -> bool {
        let has_visible_cause = self.attributes != before.attributes;
        self.fingerprint == before.fingerprint
            || (has_visible_cause && (self.files, self.contents) == (before.files, before.contents))
    }
}

/// A digest of where the tables' rows lie, and of what `describe` says of each file that has some.
fn digest(tables: &[Table], describe: impl Fn(usize) -> Vec<u8>) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for table in tables {
        hasher.update(bytes_of(&[table.planes.len() as u64]));
        for plane in &table.planes {
            hasher.update(bytes_of(&[plane.bytes as u64, plane.shards.len() as u64]));
            for (first_row, extent) in &plane.shards {
                hasher.update(bytes_of(&[*first_row, extent.offset]));
                hasher.update(describe(extent.file));
            }
        }
    }
    hasher.finalize().into()
}

fn bytes_of(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

fn bytes_of_time((seconds, nanos): (i64, i64)) -> Vec<u8> {
    bytes_of(&[seconds as u64, nanos as u64])
}
