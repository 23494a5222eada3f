//! The first two blocks of the file. All numbers are little-endian.

use twox_hash::XxHash3_64;

use super::layout::BLOCK;
use super::{Evidence, Fingerprint};

const MAGIC: &[u8; 16] = b"understage cache";
pub(super) const VERSION: u32 = 2;

/// Says what the file holds. It changes only when an engine opens the file.
///
/// | Bytes | Field |
/// |---|---|
/// | 0..16 | [`MAGIC`] |
/// | 16..20 | [`VERSION`] |
/// | 20..32 | the bytes of a record, the records of a segment, and the segments, as u32s |
/// | 32..40 | the size that was asked for |
/// | 40..72 | the fingerprint that the records' checksums cover: the one that the files had at the start |
/// | 72..200 | the four digests of the [`Evidence`] |
/// | 200..208 | the XXH3-64 of all that |
///
/// Version 1 has no evidence, and its checksum is at 72. The rest of the file is the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Header {
    pub layout: super::Layout,
    pub size: u64,
    pub fingerprint: Fingerprint,
    /// `None` in a file of version 1.
    pub evidence: Option<Evidence>,
}

/// What a file's first bytes say that it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "there are never many")]
pub(super) enum Found {
    Empty,
    /// Nothing but its checksum has been checked.
    Cache(Header),
    DamagedCache,
    OtherVersion(u32),
    NotACache,
}

impl Header {
    const EVIDENCE_AT: usize = 72;

    pub fn write(&self, evidence: &Evidence, block: &mut [u8]) {
        let layout = self.layout;
        let numbers =
            [VERSION, layout.record_bytes as u32, layout.segment_records as u32, layout.segments as u32];
        let fields: [&[u8]; 4] =
            [MAGIC, &numbers.map(u32::to_le_bytes).concat(), &self.size.to_le_bytes(), &self.fingerprint.0];
        let mut bytes = fields.concat();
        bytes.extend(
            [evidence.fingerprint.0, evidence.files, evidence.contents, evidence.attributes].as_flattened(),
        );
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        block.fill(0);
        block[..bytes.len()].copy_from_slice(&bytes);
    }

    /// `start` is the start of a file: a block of it, or all of it if it is shorter.
    pub fn parse(start: &[u8]) -> Found {
        if start.is_empty() {
            return Found::Empty;
        }
        if !start.starts_with(MAGIC) {
            return Found::NotACache;
        }
        let checked_bytes = match start.get(..Self::EVIDENCE_AT).map(|bytes| u32_at(bytes, 16)) {
            None => return Found::DamagedCache,
            Some(1) => Self::EVIDENCE_AT,
            Some(VERSION) => Self::EVIDENCE_AT + 4 * 32,
            Some(version) => return Found::OtherVersion(version),
        };
        let Some(bytes) = start.get(..checked_bytes + 8) else { return Found::DamagedCache };
        if XxHash3_64::oneshot(&bytes[..checked_bytes]) != u64_at(bytes, checked_bytes) {
            return Found::DamagedCache;
        }
        let layout = super::Layout {
            record_bytes: u32_at(bytes, 20) as usize,
            segment_records: u32_at(bytes, 24) as usize,
            segments: u32_at(bytes, 28) as usize,
        };
        let fingerprint = Fingerprint(bytes[40..].as_chunks().0[0]);
        let evidence = match bytes[Self::EVIDENCE_AT..].as_chunks().0 {
            &[fingerprint, files, contents, attributes] => {
                Some(Evidence { fingerprint: Fingerprint(fingerprint), files, contents, attributes })
            }
            _ => None,
        };
        Found::Cache(Self { layout, size: u64_at(bytes, 32), fingerprint, evidence })
    }
}

/// Tells the processes that share the file which segments the others have written.
///
/// | Bytes | Field |
/// |---|---|
/// | 0..8 | how many segments have been written |
/// | 8..12 | the segment at which eviction goes on |
/// | 12.. | a ring of u32s: write `n` was of the segment at `n % ENTRIES` |
#[derive(Clone)]
pub(super) struct Journal(pub Box<[u8; BLOCK]>);

impl Journal {
    const RING_AT: usize = 12;
    const ENTRIES: u64 = ((BLOCK - Self::RING_AT) / size_of::<u32>()) as u64;

    pub fn writes(&self) -> u64 {
        u64_at(&*self.0, 0)
    }

    pub fn hand(&self) -> usize {
        u32_at(&*self.0, 8) as usize
    }

    /// The segments that were written after the first `seen` writes, or `None` if it no longer knows them all.
    pub fn written_since(&self, seen: u64) -> Option<Vec<usize>> {
        let is_known = self.writes().checked_sub(seen).is_some_and(|missed| missed <= Self::ENTRIES);
        is_known.then(|| {
            (seen..self.writes()).map(|write| u32_at(&*self.0, Self::entry_at(write)) as usize).collect()
        })
    }

    pub fn add(&mut self, segment: usize, hand: usize) {
        let write = self.writes();
        self.0[..8].copy_from_slice(&write.wrapping_add(1).to_le_bytes());
        self.0[8..12].copy_from_slice(&(hand as u32).to_le_bytes());
        self.0[Self::entry_at(write)..][..4].copy_from_slice(&(segment as u32).to_le_bytes());
    }

    fn entry_at(write: u64) -> usize {
        Self::RING_AT + (write % Self::ENTRIES) as usize * size_of::<u32>()
    }
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..].as_chunks().0[0])
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..].as_chunks().0[0])
}
