//! Stored rows that have been read, by n-gram or by row id.
//!
//! This is S3-FIFO over two rings of bytes, which hold entries of any size with no fragmentation. A new
//! entry waits in the small ring, and moves to the main one if it is used again or if that has room.
//! Text that never repeats therefore passes through the small ring alone.

use std::hash::{Hash, Hasher};

use super::{Buffer, prefetch};
use crate::hash::constants::split_mix;

/// Entries start on multiples of this, and it is the size of their header.
const UNIT: usize = 32;
/// No entry takes less. That bounds the number of entries, and so the size of the index.
const MIN_ENTRY_BYTES: usize = 256;
/// The index has one bucket, and the ghost list one tag, for this many bytes of the cache.
const BYTES_PER_BUCKET: usize = 192;
const BYTES_PER_GHOST: usize = 1024;
const MAX_USES: i8 = 3;
/// How many used entries one eviction may move to the back of the main ring. That bounds its time when
/// every entry is in use.
const MAX_REINSERTIONS: usize = 16;
const SMALL: usize = 0;
const MAIN: usize = 1;

/// Names the rows of one n-gram's heads, or one row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RowKey {
    /// The n-gram's mix, or the row id.
    pub value: u64,
    /// The table, the n-gram's order and the choice of heads.
    pub scope: u64,
}

impl RowKey {
    fn digest(self) -> u64 {
        split_mix(self.value, self.scope)
    }
}

impl Hash for RowKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.digest());
    }
}

/// The digest is well mixed already, so a map need not hash it again.
impl nohash_hasher::IsEnabled for RowKey {}

#[derive(Clone, Copy)]
struct Header {
    key: RowKey,
    /// The bytes of the rows. It is 0 for the padding at a ring's end.
    len: usize,
    /// Hits since it was inserted. A hinted entry starts at -1, because its first hit is its first use.
    uses: i8,
}

impl Header {
    fn is_unused_hint(self) -> bool {
        self.uses < 0
    }

    fn size(self) -> usize {
        (UNIT + self.len).next_multiple_of(UNIT).max(MIN_ENTRY_BYTES)
    }
}

#[derive(Clone, Copy)]
struct Ring {
    start: usize,
    len: usize,
    /// The oldest entry's offset from `start`.
    oldest: usize,
    used: usize,
}

impl Ring {
    /// Where the next entry goes, and the padding before it, if there is room.
    fn place(&self, size: usize) -> Option<(usize, usize)> {
        let next = (self.oldest + self.used) % self.len;
        let padding = if next + size > self.len { self.len - next } else { 0 };
        (self.used + padding + size <= self.len).then_some((self.start + next, padding))
    }
}

/// What has become of some entries.
#[derive(Default, Debug, PartialEq, Eq)]
pub(crate) struct Tally {
    pub evictions: u64,
    /// Hinted entries that have had their first hit.
    pub hints_used: u64,
    /// Hinted entries that were evicted before it, or that were not stored at all.
    pub hints_wasted: u64,
}

pub(crate) struct RowCache {
    tally: Tally,
    entries: Buffer,
    rings: [Ring; 2],
    /// The index: a hash table of u64s, with linear probing. 0 means empty. Otherwise the high 32 bits are
    /// the key's tag, and the low 32 are `offset / UNIT + 1`.
    buckets: Buffer,
    /// The tags of entries that left the small ring unused. A key that is found here has been read before,
    /// so it goes straight to the main ring. Each key has one place, which a later key may take.
    ghosts: Buffer,
}

impl RowCache {
    pub const MIN_BYTES: usize = 64 << 10;
    pub const MAX_BYTES: u64 = crate::config::MAX_ROW_CACHE_MIB << 20;

    /// `memory` is zeroed, and has at least [`Self::MIN_BYTES`]. It has less than 128 GiB, because a bucket
    /// stores `offset / UNIT` in 32 bits.
    pub fn new(mut memory: Buffer) -> Self {
        let whole_units = |bytes: usize| bytes - bytes % UNIT;
        let buckets = memory.split_to(whole_units(memory.len() / BYTES_PER_BUCKET * 8));
        let ghosts = memory.split_to(whole_units(memory.len() / BYTES_PER_GHOST * 4));
        let ring = |start, len| Ring { start, len, oldest: 0, used: 0 };
        // The small ring must hold a hinted prefill chunk until it is asked for.
        let small = whole_units(memory.len() / 4);
        let rings = [ring(0, small), ring(small, whole_units(memory.len() - small))];
        Self { tally: Tally::default(), entries: memory, rings, buckets, ghosts }
    }

    /// The tally since the last call.
    pub fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.tally)
    }

    pub fn contains(&self, key: RowKey) -> bool {
        self.find(key).is_some()
    }

    /// Makes it quicker to look up these keys next. It suits a few dozen at a time.
    pub fn prefetch(&self, keys: impl Iterator<Item = RowKey> + Clone) {
        let buckets = self.buckets.host().as_chunks::<8>().0;
        keys.clone().for_each(|key| prefetch(&buckets[scale(tag(key), buckets.len())]));
        let entries = self.entries.host();
        let places = keys.filter_map(|key| self.places(key).next());
        places.for_each(|at| prefetch(&entries[at..][..MIN_ENTRY_BYTES]));
    }

    /// Counts as a use.
    pub fn get(&mut self, key: RowKey) -> Option<&[u8]> {
        let (at, mut header) = self.find(key)?;
        self.tally.hints_used += u64::from(header.is_unused_hint());
        header.uses = MAX_USES.min(header.uses + 1);
        self.write_header(at, header);
        Some(&self.entries.host()[at + UNIT..][..header.len])
    }

    pub fn insert(&mut self, key: RowKey, rows: &[u8], hinted: bool) {
        let header = Header { key, len: rows.len(), uses: -i8::from(hinted) };
        if header.size() > self.rings[SMALL].len / 2 || self.contains(key) {
            self.tally.hints_wasted += u64::from(hinted);
            return;
        }
        let ring = if *self.ghost(key) == tag(key).to_le_bytes() { MAIN } else { SMALL };
        let at = self.allocate(ring, header.size());
        self.write_header(at, header);
        self.entries.host_mut()[at + UNIT..][..rows.len()].copy_from_slice(rows);
        let free =
            self.probe(tag(key)).find(|&bucket| self.bucket(bucket) == 0).expect("buckets outnumber entries");
        self.set_bucket(free, bucket_value(key, at));
    }

    /// Evicts until the ring has room for `size` bytes, and returns their offset.
    fn allocate(&mut self, ring: usize, size: usize) -> usize {
        let mut reinsertions = 0;
        loop {
            if let Some(at) = self.append(ring, size) {
                return at;
            }
            let Some((from, mut header)) = self.pop(ring) else { continue };
            let to = match ring {
                SMALL if header.uses > 0 => Some(self.allocate(MAIN, header.size())),
                SMALL => self.append(MAIN, header.size()),
                _ if header.uses > 0 && reinsertions < MAX_REINSERTIONS => {
                    reinsertions += 1;
                    header.uses -= 1;
                    // Padding would be written over the entry before it has moved.
                    let fits = self.rings[MAIN].place(header.size()).is_some_and(|(_, padding)| padding == 0);
                    fits.then(|| self.allocate(MAIN, header.size()))
                }
                _ => None,
            };
            let value = bucket_value(header.key, from);
            let bucket = self.probe(tag(header.key)).find(|&bucket| self.bucket(bucket) == value);
            let bucket = bucket.expect("every entry is in the index");
            if let Some(to) = to {
                self.entries.host_mut().copy_within(from..from + UNIT + header.len, to);
                self.write_header(to, header);
                self.set_bucket(bucket, bucket_value(header.key, to));
            } else {
                self.clear_bucket(bucket);
                self.tally.evictions += 1;
                self.tally.hints_wasted += u64::from(header.is_unused_hint());
                if ring == SMALL {
                    *self.ghost(header.key) = tag(header.key).to_le_bytes();
                }
            }
        }
    }

    /// Takes `size` bytes at the back of a ring, if it has room, and returns their offset.
    fn append(&mut self, ring: usize, size: usize) -> Option<usize> {
        let (at, padding) = self.rings[ring].place(size)?;
        self.rings[ring].used += padding + size;
        if padding == 0 {
            return Some(at);
        }
        self.write_header(at, Header { key: RowKey { value: 0, scope: 0 }, len: 0, uses: 0 });
        Some(self.rings[ring].start)
    }

    /// Frees the oldest entry of a ring that is not empty, and returns it unless it is padding.
    fn pop(&mut self, ring: usize) -> Option<(usize, Header)> {
        let Ring { start, len, oldest, used } = self.rings[ring];
        let header = self.header(start + oldest);
        let size = if header.len == 0 { len - oldest } else { header.size() };
        self.rings[ring].oldest = (oldest + size) % len;
        self.rings[ring].used = used - size;
        (header.len > 0).then_some((start + oldest, header))
    }

    #[inline]
    fn header(&self, at: usize) -> Header {
        let word = |index: usize| u64::from_le_bytes(self.entries.host()[at..].as_chunks().0[index]);
        Header { key: RowKey { value: word(0), scope: word(1) }, len: word(2) as usize, uses: word(3) as i8 }
    }

    fn write_header(&mut self, at: usize, Header { key, len, uses }: Header) {
        let words = [key.value, key.scope, len as u64, uses as u64].map(u64::to_le_bytes);
        self.entries.host_mut()[at..][..UNIT].copy_from_slice(words.as_flattened());
    }

    fn find(&self, key: RowKey) -> Option<(usize, Header)> {
        self.places(key).map(|at| (at, self.header(at))).find(|(_, header)| header.key == key)
    }

    /// The offsets of the entries that have this key's tag.
    #[inline]
    fn places(&self, key: RowKey) -> impl Iterator<Item = usize> {
        let tag = tag(key);
        let buckets = self.buckets.host().as_chunks().0;
        let values =
            self.probe(tag).map(|bucket| u64::from_le_bytes(buckets[bucket])).take_while(|&value| value != 0);
        values
            .filter(move |value| (value >> 32) as u32 == tag)
            .map(|value| (value as u32 - 1) as usize * UNIT)
    }

    /// Every bucket, starting with the first that may hold this tag.
    fn probe(&self, tag: u32) -> impl Iterator<Item = usize> + use<> {
        let count = self.buckets.len() / 8;
        let home = scale(tag, count);
        (home..count).chain(0..home)
    }

    fn bucket(&self, bucket: usize) -> u64 {
        u64::from_le_bytes(self.buckets.host().as_chunks().0[bucket])
    }

    fn set_bucket(&mut self, bucket: usize, value: u64) {
        self.buckets.host_mut().as_chunks_mut().0[bucket] = value.to_le_bytes();
    }

    /// Moves later buckets back, so that no probe stops at the gap.
    fn clear_bucket(&mut self, mut gap: usize) {
        let count = self.buckets.len() / 8;
        let distance = |from: usize, to: usize| (to + count - from) % count;
        for bucket in (gap + 1..count).chain(0..gap) {
            let value = self.bucket(bucket);
            if value == 0 {
                break;
            }
            if distance(scale((value >> 32) as u32, count), bucket) >= distance(gap, bucket) {
                self.set_bucket(gap, value);
                gap = bucket;
            }
        }
        self.set_bucket(gap, 0);
    }

    fn ghost(&mut self, key: RowKey) -> &mut [u8; 4] {
        let ghosts = self.ghosts.host_mut().as_chunks_mut().0;
        &mut ghosts[scale(key.digest() as u32, ghosts.len())]
    }
}

fn tag(key: RowKey) -> u32 {
    (key.digest() >> 32) as u32
}

fn bucket_value(key: RowKey, at: usize) -> u64 {
    u64::from(tag(key)) << 32 | (at / UNIT + 1) as u64
}

/// Maps a random number evenly onto `0..count`, with no division.
fn scale(random: u32, count: usize) -> usize {
    ((u64::from(random) * count as u64) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(bytes: usize) -> RowCache {
        RowCache::new(vec![0; bytes].into())
    }

    fn key(value: u64) -> RowKey {
        RowKey { value: value / 2, scope: value % 2 }
    }

    /// Looks an entry up as the deduper does, and says whether it was a hit.
    fn fetch(cache: &mut RowCache, value: u64, len: usize) -> bool {
        let rows: Vec<u8> = (0..len as u64).map(|at| split_mix(value, at / 8) as u8).collect();
        let hit = cache.get(key(value)).inspect(|&cached| assert_eq!(cached, rows)).is_some();
        if !hit {
            cache.insert(key(value), &rows, value.is_multiple_of(5));
        }
        hit
    }

    #[test]
    fn entries_of_any_size_keep_their_bytes_through_churn() {
        for seed in 0..8 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut cache = cache(RowCache::MIN_BYTES + random.usize(..9999));
            let max_len = [40, 900, 9000][seed as usize % 3];
            let mut fetch_one = |_: &u32| {
                let spread = 40 << random.u8(0..6);
                let value = random.u64(0..=spread);
                fetch(&mut cache, value, 1 + (value as usize * 7919) % max_len)
            };
            assert!((0..6000).filter(&mut fetch_one).count() > 100);
        }
    }

    #[test]
    fn nothing_is_lost_while_it_fits() {
        let mut cache = cache(1 << 20);
        assert!(!(0..750).any(|value| fetch(&mut cache, value, 1280)));
        assert!((0..750).all(|value| fetch(&mut cache, value, 1280)));
    }

    #[test]
    fn a_long_run_of_new_entries_flushes_nothing_that_was_reused() {
        let mut cache = cache(1 << 20);
        let reused = (0..400).flat_map(|value| [value; 3]);
        for value in (10_000..12_000).chain(reused).chain(20_000..40_000) {
            fetch(&mut cache, value, 1280);
        }
        assert!((0..400).all(|value| fetch(&mut cache, value, 1280)));
    }
}
