//! The experts' staging buffers, and what each holds. Hinted experts rest here until they are
//! demanded. With a host cache there are more buffers, and uploaded experts stay in theirs.

use std::collections::{HashMap, HashSet};

use tracing::Span;

use crate::actor::{Demand, Load, Urgency};
use crate::io::plan::ExpertLayout;
use crate::memory::Buffer;
use crate::memory::slots::Expert;
use crate::profile::Clock;

enum Place {
    Reading(Demand),
    Resting(Load),
    Uploading,
}

struct Entry {
    place: Place,
    /// Read for a hint, and not demanded since.
    hinted: bool,
    /// The lowest goes first.
    last_use: u64,
}

pub(crate) struct Shelf {
    entries: HashMap<Expert, Entry>,
    empty: Vec<Buffer>,
    capacity: usize,
    /// Hints leave the rest for one token's misses.
    most_hinted: usize,
    keeps_uploaded: bool,
    clock: u64,
}

impl Shelf {
    pub fn new(buffers: Vec<Buffer>, top_k: usize, keeps_uploaded: bool) -> Self {
        let capacity = buffers.len();
        Self {
            entries: HashMap::with_capacity(capacity),
            empty: buffers,
            capacity,
            most_hinted: capacity.saturating_sub(top_k).max(1),
            keeps_uploaded,
            clock: 0,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn most_hinted(&self) -> usize {
        self.most_hinted
    }

    pub(super) fn holds(&self, expert: Expert) -> bool {
        self.entries.contains_key(&expert)
    }

    pub(super) fn has_landed(&self, expert: Expert) -> bool {
        matches!(self.entries.get(&expert), Some(Entry { place: Place::Resting(_), .. }))
    }

    /// Makes an expert the last to go.
    pub(super) fn touch(&mut self, expert: Expert) {
        if let Some(entry) = self.entries.get_mut(&expert) {
            self.clock += 1;
            entry.last_use = self.clock;
        }
    }

    /// An acquire wants this expert, so a read of it that is under way hurries up.
    pub(super) fn demand(&mut self, expert: Expert, urgency: Urgency) {
        if let Some(entry) = self.entries.get_mut(&expert) {
            entry.hinted = false;
            if let Place::Reading(demand) = &entry.place {
                demand.raise(urgency);
            }
        }
    }

    /// No acquire wants this expert any more.
    pub(super) fn withdraw(&mut self, expert: Expert) {
        if let Some(Entry { place: Place::Reading(demand), hinted: false, .. }) = self.entries.get(&expert) {
            demand.raise(Urgency::Withdrawn);
        }
    }

    /// Empties up to `wanted` buffers, or none if there would be fewer than `least`, and returns how
    /// many there are. It stops reads, so that there is room later, if there is too little now.
    pub(super) fn clear_room(&mut self, wanted: usize, least: usize, reserved: &HashSet<Expert>) -> usize {
        let short = wanted.saturating_sub(self.empty.len());
        if short == 0 {
            return wanted;
        }
        let mut resting = self.resting(|expert, _| !reserved.contains(&expert));
        if resting.len() < short {
            let loose = self.entries.iter().filter(|(expert, _)| !reserved.contains(expert));
            let reads = loose.filter_map(|(_, entry)| match &entry.place {
                Place::Reading(demand) => Some(demand),
                _ => None,
            });
            reads.for_each(|demand| demand.raise(Urgency::Withdrawn));
        }
        if self.empty.len() + resting.len() < least {
            return 0;
        }
        if short < resting.len() {
            resting.select_nth_unstable(short);
        }
        resting.iter().take(short).for_each(|&(_, expert)| self.discard(expert));
        self.empty.len()
    }

    /// Empties a buffer for a hint, at the cost of an older hint if need be, and says whether it could.
    pub(super) fn clear_room_for_hint(&mut self, reserved: &HashSet<Expert>) -> bool {
        let crowded = self.entries.values().filter(|entry| entry.hinted).count() >= self.most_hinted;
        if !crowded && !self.empty.is_empty() {
            return true;
        }
        let may_go = |expert, entry: &Entry| !reserved.contains(&expert) && (entry.hinted || !crowded);
        let oldest = self.resting(may_go).into_iter().min();
        oldest.inspect(|&(_, expert)| self.discard(expert)).is_some()
    }

    /// Each with its last use.
    fn resting(&self, chosen: impl Fn(Expert, &Entry) -> bool) -> Vec<(u64, Expert)> {
        let resting = self.entries.iter().filter(|(_, entry)| matches!(entry.place, Place::Resting(_)));
        resting
            .filter(|&(&expert, entry)| chosen(expert, entry))
            .map(|(&e, entry)| (entry.last_use, e))
            .collect()
    }

    fn discard(&mut self, expert: Expert) {
        if let Some(Entry { place: Place::Resting(load), .. }) = self.entries.remove(&expert) {
            self.empty.push(load.staging);
        }
    }

    /// Takes a buffer that has been cleared. The expert is the first to go unless it is touched.
    pub(super) fn begin_read(
        &mut self,
        expert: Expert,
        urgency: Urgency,
        layout: ExpertLayout,
        span: Span,
    ) -> Load {
        let (staging, demand) = (self.empty.pop().expect("room was cleared"), Demand::new(urgency));
        let entry =
            Entry { place: Place::Reading(demand.clone()), hinted: urgency == Urgency::Hint, last_use: 0 };
        self.entries.insert(expert, entry);
        Load { expert, demand, layout, staging, clock: Clock::queued_now(), span }
    }

    pub(super) fn end_read(&mut self, load: Load, landed: bool) {
        self.take_back(load, landed);
    }

    /// The expert must have landed.
    pub(super) fn begin_upload(&mut self, expert: Expert) -> Load {
        let place =
            self.entries.get_mut(&expert).map(|entry| std::mem::replace(&mut entry.place, Place::Uploading));
        let Some(Place::Resting(load)) = place else { unreachable!("only a landed expert is uploaded") };
        load
    }

    pub(super) fn end_upload(&mut self, load: Load) {
        self.take_back(load, self.keeps_uploaded);
    }

    fn take_back(&mut self, mut load: Load, keep: bool) {
        let expert = load.expert;
        // A resting expert may outlive its acquire by hours.
        load.span = Span::none();
        self.entries.get_mut(&expert).expect("every load has an entry").place = Place::Resting(load);
        if !keep {
            self.discard(expert);
        }
    }
}
