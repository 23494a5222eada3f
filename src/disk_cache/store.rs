//! What this process knows about the cache: where each group is, how much it is used, and which new records
//! wait to be written. It also decides what is kept.
//!
//! While the file has room, every group is kept. After that a group gets in when it is seen a second time, so
//! text that never repeats causes no writes. It takes the place of a record whose count of uses is 0. A *hand*
//! goes round the segments in search of those, and lowers the counts of the records that it passes.

use std::collections::BTreeSet;
use std::ops::Range;

use super::index::Index;
use super::layout::SIGHTINGS_PER_PLACE;
use super::{GroupId, Layout};
use crate::memory::Buffer;

/// So a record that is no longer used is gone after this many rounds of the hand.
const MAX_USES: u8 = 15;
/// A segment is written only if at least one place in this many is free.
const MIN_FREE_SHARE: usize = 16;
/// Or, in a full cache, if one in this many can be taken. That bounds what is written for each new record.
const MIN_EVICTED_SHARE: usize = 4;

/// What became of a group that a request has used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intake {
    /// It was known already, or is not worth keeping.
    None,
    Queued,
    /// The writer is behind.
    Dropped,
}

pub(crate) struct Store {
    layout: Layout,
    /// The file's places, and after them those of the queue.
    index: Index,
    /// As in the file: a count of uses for each place, and then the sightings. A sighting is a byte of the key of
    /// a group that was turned away. Each key has one spot among them, which a later key may take.
    usage: Buffer,
    has_new_usage: bool,
    /// The records of the queue, which is a ring. A record whose key has moved to the file is skipped.
    queue: Buffer,
    queue_uses: Vec<u8>,
    oldest: usize,
    queued: usize,
    /// Each segment's free places.
    free: Vec<u16>,
    /// The free places of the segments that have enough to be written.
    room: usize,
    pub(super) hand: usize,
    /// Segments whose directory in the file names a record that has turned out to be bad.
    pub(super) outdated: BTreeSet<usize>,
    accepts_records: bool,
}

impl Store {
    pub fn bytes(layout: Layout) -> usize {
        let queue_bytes = layout.queue_capacity() * layout.record_bytes;
        Index::bytes(layout.places() + layout.queue_capacity()) + layout.usage_bytes() + queue_bytes
    }

    /// An empty store. `memory` is zeroed, and has [`Self::bytes`].
    pub fn new(layout: Layout, mut memory: Buffer) -> Self {
        let places = layout.places() + layout.queue_capacity();
        Self {
            layout,
            index: Index::new(places, memory.split_to(Index::bytes(places))),
            usage: memory.split_to(layout.usage_bytes()),
            has_new_usage: false,
            queue: memory,
            queue_uses: vec![0; layout.queue_capacity()],
            oldest: 0,
            queued: 0,
            free: vec![layout.segment_records as u16; layout.segments],
            room: layout.places(),
            hand: 0,
            outdated: BTreeSet::new(),
            accepts_records: true,
        }
    }

    /// The place in the file at which the group's record should be.
    pub fn find(&self, group: GroupId) -> Option<usize> {
        self.index.find(group.key()).filter(|&place| place < self.layout.places())
    }

    /// Notes that the group's record was not at `place`.
    pub fn forget(&mut self, group: GroupId, place: usize) {
        // The writer may have given the place to another group since it was looked up.
        if self.index.key_at(place) == group.key() {
            self.free_place(place);
            self.outdated.insert(self.layout.segment_of(place));
        }
    }

    /// Notes that a request has used a group, wherever its rows came from.
    pub fn note_use(&mut self, group: GroupId, rows: &[u8]) -> Intake {
        if !self.accepts_records {
            return Intake::None;
        }
        self.has_new_usage = true;
        let key = group.key();
        if let Some(place) = self.index.find(key) {
            let uses = self.uses_mut(place);
            *uses = MAX_USES.min(uses.saturating_add(1));
            return Intake::None;
        }
        let has_room = self.queued < self.room;
        if !has_room && !self.note_sighting(key) {
            return Intake::None;
        }
        if self.queued == self.layout.queue_capacity() {
            return Intake::Dropped;
        }
        let place = self.queue_place(self.queued);
        let bytes = self.queue_bytes(place);
        group.write_record(rows, &mut self.queue.host_mut()[bytes]);
        self.index.insert(key, place);
        // One is for its second use. The hand takes the other when it leaves the segment that this goes into.
        *self.uses_mut(place) = if has_room { 0 } else { 2 };
        self.queued += 1;
        Intake::Queued
    }

    /// Says whether the key has been seen before.
    fn note_sighting(&mut self, key: u64) -> bool {
        let places = self.layout.places();
        let spot = places + (key >> 8) as usize % (places * SIGHTINGS_PER_PLACE);
        let mark = (key as u8).max(1);
        std::mem::replace(&mut self.usage.host_mut()[spot], mark) == mark
    }

    /// Whether the record that was just queued is a reason to wake the writer: it is the first, or it fills a segment.
    pub fn needs_writer(&self) -> bool {
        self.queued == 1 || self.queued == self.layout.segment_records
    }

    pub(super) fn queued(&self) -> usize {
        self.queued
    }

    /// From now on it only finds groups.
    pub(super) fn stop_accepting(&mut self) {
        self.accepts_records = false;
        self.has_new_usage = false;
        self.outdated.clear();
        self.pop_queue(self.queued);
    }

    pub(super) fn key_at(&self, place: usize) -> u64 {
        self.index.key_at(place)
    }

    pub(super) fn has_records_in(&self, segment: usize) -> bool {
        usize::from(self.free[segment]) < self.layout.segment_records
    }

    /// Takes over a place's entry in a directory that was read from the file.
    pub(super) fn adopt(&mut self, place: usize, key: u64) {
        if self.index.key_at(place) != key {
            self.free_place(place);
            if key != 0 {
                // Some other process found it worth keeping.
                self.move_to(place, key, 1);
            }
        }
    }

    /// Puts a key in a free place of the file. It keeps its uses if it was elsewhere, and else gets `new_uses`.
    pub(super) fn move_to(&mut self, place: usize, key: u64, new_uses: u8) {
        let mut uses = new_uses;
        if let Some(from) = self.index.find(key) {
            uses = *self.uses_mut(from);
            self.free_place(from);
        }
        self.index.insert(key, place);
        *self.uses_mut(place) = uses;
        self.change_free(place, -1);
    }

    pub(super) fn free_place(&mut self, place: usize) {
        if self.index.key_at(place) != 0 {
            self.index.remove(place);
            self.change_free(place, 1);
        }
    }

    fn change_free(&mut self, place: usize, change: i16) {
        let min_free = self.min_free();
        let usable = |free: u16| if usize::from(free) >= min_free { free.into() } else { 0 };
        // The queue's places are in no segment.
        let Some(free) = self.free.get_mut(self.layout.segment_of(place)) else { return };
        self.room -= usable(*free);
        *free = free.wrapping_add_signed(change);
        self.room += usable(*free);
    }

    fn min_free(&self) -> usize {
        self.layout.segment_records.div_ceil(MIN_FREE_SHARE)
    }

    /// The places that new records may take, all in one segment and the free ones first. It is `None` if the hand
    /// had to move on, and it should be asked again then.
    pub(super) fn choose_places(&mut self) -> Option<Vec<usize>> {
        let is_free = |place: &usize| self.index.key_at(*place) == 0;
        if self.room > 0 {
            let segment = self.free.iter().position(|&free| usize::from(free) >= self.min_free());
            return Some(self.layout.places_of(segment.expect("it has room")).filter(is_free).collect());
        }
        let all = self.layout.places_of(self.hand);
        let unused = all.clone().filter(|place| !is_free(place) && self.usage.host()[*place] == 0);
        let places: Vec<usize> = all.clone().filter(is_free).chain(unused).collect();
        if places.len() >= self.layout.segment_records / MIN_EVICTED_SHARE {
            return Some(places);
        }
        for uses in &mut self.usage.host_mut()[all] {
            // A count from a damaged file may be anything.
            *uses = MAX_USES.min(*uses).saturating_sub(1);
        }
        self.hand = (self.hand + 1) % self.layout.segments;
        None
    }

    /// The key and the record that are `position` behind the oldest in the queue, unless they are to be skipped.
    pub(super) fn queued_record(&self, position: usize) -> Option<(u64, &[u8])> {
        let place = self.queue_place(position);
        let key = self.index.key_at(place);
        (key != 0).then(|| (key, &self.queue.host()[self.queue_bytes(place)]))
    }

    pub(super) fn pop_queue(&mut self, count: usize) {
        for position in 0..count {
            self.free_place(self.queue_place(position));
        }
        self.oldest = (self.oldest + count) % self.layout.queue_capacity();
        self.queued -= count;
    }

    fn queue_place(&self, position: usize) -> usize {
        self.layout.places() + (self.oldest + position) % self.layout.queue_capacity()
    }

    fn queue_bytes(&self, place: usize) -> Range<usize> {
        let start = (place - self.layout.places()) * self.layout.record_bytes;
        start..start + self.layout.record_bytes
    }

    fn uses_mut(&mut self, place: usize) -> &mut u8 {
        match place.checked_sub(self.layout.places()) {
            Some(in_queue) => &mut self.queue_uses[in_queue],
            None => &mut self.usage.host_mut()[place],
        }
    }

    pub(super) fn usage_mut(&mut self) -> &mut [u8] {
        self.usage.host_mut()
    }

    /// Whether a group has been used since the last call.
    pub(super) fn take_has_new_usage(&mut self) -> bool {
        std::mem::take(&mut self.has_new_usage)
    }
}
