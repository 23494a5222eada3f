//! One group's record: a checksum, and then its rows as the table stores them.

use twox_hash::XxHash3_128;

use super::Fingerprint;

pub(crate) const CHECKSUM_BYTES: usize = size_of::<u128>();

/// Names a group of some checkpoint's rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct GroupId {
    fingerprint: Fingerprint,
    /// The XXH3-128 of the table's index and the row ids, each as a u64.
    digest: u128,
}

impl GroupId {
    /// The most rows in a group.
    pub const MAX_ROWS: usize = crate::config::MAX_DISK_CACHE_GROUP;

    pub fn new(fingerprint: &Fingerprint, table: usize, row_ids: impl Iterator<Item = u64>) -> Self {
        let mut words = [[0; 8]; 1 + Self::MAX_ROWS];
        let mut len = 0;
        for number in std::iter::once(table as u64).chain(row_ids) {
            words[len] = number.to_le_bytes();
            len += 1;
        }
        Self { fingerprint: *fingerprint, digest: XxHash3_128::oneshot(words[..len].as_flattened()) }
    }

    /// Its entry in a directory and in the index. It is never 0, which marks a free place.
    pub(super) fn key(self) -> u64 {
        (self.digest as u64).max(1)
    }

    /// The XXH3-128 of the fingerprint, the digest and the rows' own XXH3-128.
    fn checksum(self, rows: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let digests = [self.digest, XxHash3_128::oneshot(rows)].map(u128::to_le_bytes);
        let mut all = [self.fingerprint.0; 2];
        all[1].copy_from_slice(digests.as_flattened());
        XxHash3_128::oneshot(all.as_flattened()).to_le_bytes()
    }

    /// Fills a place with this group's record.
    pub(super) fn write_record(self, rows: &[u8], place: &mut [u8]) {
        let (checksum, rest) = place.split_at_mut(CHECKSUM_BYTES);
        checksum.copy_from_slice(&self.checksum(rows));
        rest[..rows.len()].copy_from_slice(rows);
        rest[rows.len()..].fill(0);
    }

    /// This group's `len` bytes of rows, if `place` holds its record, whole.
    pub fn rows_in(self, place: &[u8], len: usize) -> Option<&[u8]> {
        let (checksum, rest) = place.split_at_checked(CHECKSUM_BYTES)?;
        rest.get(..len).filter(|rows| self.checksum(rows) == checksum)
    }
}
