//! One group's record: a checksum, and then its rows as the table stores them.

use twox_hash::XxHash3_128;

use super::Fingerprint;

pub(crate) const CHECKSUM_BYTES: usize = size_of::<u128>();

/// Names a group: the XXH3-128 of the fingerprint, the table's index and the row ids, each number as a u64.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct GroupId(u128);

impl GroupId {
    /// The most rows in a group.
    pub const MAX_ROWS: usize = 64;

    pub fn new(fingerprint: &Fingerprint, table: usize, row_ids: impl Iterator<Item = u64>) -> Self {
        const FINGERPRINT_WORDS: usize = 4;
        let mut words = [[0; 8]; FINGERPRINT_WORDS + 1 + Self::MAX_ROWS];
        words[..FINGERPRINT_WORDS].as_flattened_mut().copy_from_slice(&fingerprint.0);
        let mut len = FINGERPRINT_WORDS;
        for number in std::iter::once(table as u64).chain(row_ids) {
            words[len] = number.to_le_bytes();
            len += 1;
        }
        Self(XxHash3_128::oneshot(words[..len].as_flattened()))
    }

    /// Its entry in a directory and in the index. It is never 0, which marks a free place.
    pub(super) fn key(self) -> u64 {
        (self.0 as u64).max(1)
    }

    /// The XXH3-128 of the id and of the rows' own XXH3-128.
    fn checksum(self, rows: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let both = [self.0, XxHash3_128::oneshot(rows)].map(u128::to_le_bytes);
        XxHash3_128::oneshot(both.as_flattened()).to_le_bytes()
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
