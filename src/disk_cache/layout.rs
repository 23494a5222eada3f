//! Where things lie in the file.
//!
//! ```text
//! header | journal | segment 0 | segment 1 | ... | usage
//! segment: directory | records
//! ```
//!
//! Each part starts on a block's boundary. A segment is written as a whole. Its directory has the key of each of
//! its records. A record's *place* is its number in the whole file.

use std::ops::Range;

/// Suits direct I/O on any drive that the cache reads directly.
pub(crate) const BLOCK: usize = 4096;
pub(super) const KEY_BYTES: usize = size_of::<u64>();
/// The header and the journal.
pub(super) const FRONT_BYTES: usize = 2 * BLOCK;
/// How many keys that were seen once are remembered, for each place.
pub(super) const SIGHTINGS_PER_PLACE: usize = 2;

const MIN_SEGMENT_RECORDS: usize = 4;
const MAX_SEGMENT_RECORDS: usize = 1024;
/// A small cache has small segments, so that it has about this many.
const WANTED_SEGMENTS: u64 = 16;
const MIN_SEGMENTS: usize = 2;
/// A bucket of the index holds a place in 32 bits.
const MAX_PLACES: usize = 1 << 30;
/// New records that can wait in memory: those of about a quarter of a second of prefill.
const MAX_QUEUED: usize = 8192;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout {
    /// Every place is as long as the longest record.
    pub record_bytes: usize,
    /// A power of two.
    pub(super) segment_records: usize,
    pub(super) segments: usize,
}

impl Layout {
    /// The most that fits in a file of `size` bytes, or `None` if that is too little to work with.
    pub fn within(size: u64, record_bytes: usize) -> Option<Self> {
        let wanted = (size / WANTED_SEGMENTS / record_bytes as u64) as usize;
        let segment_records = 1 << wanted.clamp(MIN_SEGMENT_RECORDS, MAX_SEGMENT_RECORDS).ilog2();
        let empty = Self { record_bytes, segment_records, segments: 0 };
        let segments = size.saturating_sub(Self::FIXED_BYTES) / empty.bytes_per_segment();
        let segments = (segments as usize).min(MAX_PLACES / segment_records);
        (segments >= MIN_SEGMENTS).then_some(Self { segments, ..empty })
    }

    /// The least size for which [`Self::within`] has an answer.
    pub fn min_size(record_bytes: usize) -> u64 {
        let smallest = Self { record_bytes, segment_records: MIN_SEGMENT_RECORDS, segments: MIN_SEGMENTS };
        Self::FIXED_BYTES + MIN_SEGMENTS as u64 * smallest.bytes_per_segment()
    }

    /// The front, and the padding after the usage.
    const FIXED_BYTES: u64 = (FRONT_BYTES + BLOCK) as u64;

    /// With its share of the usage.
    fn bytes_per_segment(self) -> u64 {
        (self.segment_bytes() + self.segment_records * (1 + SIGHTINGS_PER_PLACE)) as u64
    }

    pub(super) fn places(self) -> usize {
        self.segments * self.segment_records
    }

    pub(super) fn places_of(self, segment: usize) -> Range<usize> {
        segment * self.segment_records..(segment + 1) * self.segment_records
    }

    pub(super) fn segment_of(self, place: usize) -> usize {
        place / self.segment_records
    }

    pub(super) fn directory_bytes(self) -> usize {
        (self.segment_records * KEY_BYTES).next_multiple_of(BLOCK)
    }

    pub fn segment_bytes(self) -> usize {
        self.directory_bytes() + (self.segment_records * self.record_bytes).next_multiple_of(BLOCK)
    }

    pub(super) fn segment_offset(self, segment: usize) -> u64 {
        FRONT_BYTES as u64 + segment as u64 * self.segment_bytes() as u64
    }

    /// A place's bytes within its segment.
    pub(super) fn record_in_segment(self, place: usize) -> Range<usize> {
        let start = self.directory_bytes() + place % self.segment_records * self.record_bytes;
        start..start + self.record_bytes
    }

    pub fn record_offset(self, place: usize) -> u64 {
        self.segment_offset(self.segment_of(place)) + self.record_in_segment(place).start as u64
    }

    pub(super) fn usage_offset(self) -> u64 {
        self.segment_offset(self.segments)
    }

    /// A byte for each place's uses, and then one for each sighting.
    pub(super) fn usage_bytes(self) -> usize {
        (self.places() * (1 + SIGHTINGS_PER_PLACE)).next_multiple_of(BLOCK)
    }

    pub(super) fn queue_capacity(self) -> usize {
        self.places().min(MAX_QUEUED)
    }
}
