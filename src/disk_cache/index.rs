//! Which key each place holds, and the place of each key.

use super::layout::KEY_BYTES;
use crate::memory::Buffer;

const BUCKET_BYTES: usize = size_of::<u32>();

pub(super) struct Index {
    /// A u64 for each place. 0 means that the place is free.
    keys: Buffer,
    /// A hash table of u32s, with linear probing. 0 means empty, and any other value is a place plus 1.
    buckets: Buffer,
}

impl Index {
    /// A third of the buckets stay empty, which keeps probes short.
    fn bucket_count(places: usize) -> usize {
        places + places / 2 + 1
    }

    pub fn bytes(places: usize) -> usize {
        places * KEY_BYTES + Self::bucket_count(places) * BUCKET_BYTES
    }

    /// `memory` is zeroed, and has [`Self::bytes`].
    pub fn new(places: usize, mut memory: Buffer) -> Self {
        Self { keys: memory.split_to(places * KEY_BYTES), buckets: memory }
    }

    pub fn key_at(&self, place: usize) -> u64 {
        u64::from_le_bytes(self.keys.host().as_chunks().0[place])
    }

    pub fn find(&self, key: u64) -> Option<usize> {
        self.probe(key).map_while(|bucket| self.place_in(bucket)).find(|&place| self.key_at(place) == key)
    }

    /// The place is free, and the key is in no other.
    pub fn insert(&mut self, key: u64, place: usize) {
        self.set_key(place, key);
        let empty = self.probe(key).find(|&bucket| self.place_in(bucket).is_none());
        self.set_bucket(empty.expect("buckets outnumber places"), Some(place));
    }

    /// The place holds a key.
    pub fn remove(&mut self, place: usize) {
        let bucket = self.probe(self.key_at(place)).find(|&bucket| self.place_in(bucket) == Some(place));
        let mut gap = bucket.expect("every key has a bucket");
        self.set_key(place, 0);
        // Later buckets move back, so that no probe stops at the gap.
        let count = self.count();
        let distance = |from: usize, to: usize| (to + count - from) % count;
        for bucket in (gap + 1..count).chain(0..gap) {
            let Some(later) = self.place_in(bucket) else { break };
            if distance(self.home(self.key_at(later)), bucket) >= distance(gap, bucket) {
                self.set_bucket(gap, Some(later));
                gap = bucket;
            }
        }
        self.set_bucket(gap, None);
    }

    fn count(&self) -> usize {
        self.buckets.len() / BUCKET_BYTES
    }

    /// The first bucket that may hold this key. Keys from a damaged directory need not be random, so it mixes them.
    fn home(&self, key: u64) -> usize {
        const ODD_MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;
        ((u128::from(key.wrapping_mul(ODD_MULTIPLIER)) * self.count() as u128) >> 64) as usize
    }

    fn probe(&self, key: u64) -> impl Iterator<Item = usize> + use<> {
        let home = self.home(key);
        (home..self.count()).chain(0..home)
    }

    fn place_in(&self, bucket: usize) -> Option<usize> {
        (u32::from_le_bytes(self.buckets.host().as_chunks().0[bucket]) as usize).checked_sub(1)
    }

    fn set_bucket(&mut self, bucket: usize, place: Option<usize>) {
        let value = place.map_or(0, |place| place as u32 + 1);
        self.buckets.host_mut().as_chunks_mut().0[bucket] = value.to_le_bytes();
    }

    fn set_key(&mut self, place: usize, key: u64) {
        self.keys.host_mut().as_chunks_mut().0[place] = key.to_le_bytes();
    }
}
