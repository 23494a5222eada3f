//! Which expert is in which slot.
//!
//! A claim changes the mapping at once, so that victims depend on the sequence of claims and not on the
//! disk's timing. A victim's bytes stay where they are until its slot is filled. If the claim is given up
//! before that, the victim gets its slot back.

mod hints;
mod padded;
mod published;
mod residents;
mod resize;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

pub(crate) use hints::HintCounts;
pub(crate) use padded::{cut_into_planes, whole_slot};
pub(crate) use published::ResidentBits;
use residents::Residents;
pub(crate) use residents::Scores;
pub(crate) use resize::{Retiring, Size};

use super::Buffer;

/// A slot's memory, one buffer for each plane. Leases share it, and a read or an upload needs it alone.
pub(crate) type Planes = Vec<Buffer>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Expert {
    pub bank: usize,
    pub id: u32,
}

/// A slot goes through these from top to bottom. It usually skips `Draining`, and is filled in one of two ways.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    /// It is promised to an expert, but a stream or a read may still be using it for the one before.
    Draining,
    /// It is promised to an expert, and may be filled.
    Reserved,
    /// The disk is writing to it.
    Reading,
    /// An upload from staging is writing to it.
    Uploading,
    Ready,
}

impl State {
    /// Whether the slot is promised to an expert, and has not begun to be filled.
    pub fn awaits_fill(self) -> bool {
        matches!(self, Self::Draining | Self::Reserved)
    }
}

#[derive(Clone, Copy)]
struct Occupant {
    expert: Expert,
    last_use: u64,
    /// Only a scan has wanted it, so it is evicted before any other. See [`SlotTable::claim`].
    is_scan_only: bool,
}

/// An evicted expert whose bytes are still whole.
#[derive(Clone, Copy)]
struct Victim {
    occupant: Occupant,
    /// The number of the claim that evicted it.
    claim: u64,
}

struct Slot {
    state: State,
    occupant: Option<Occupant>,
    /// The expert that it is promised to, if it has no occupant.
    hint: Option<Expert>,
    victim: Option<Victim>,
    /// Leases, and acquires on their way to one. A slot that has any is never chosen for eviction.
    references: u32,
    /// Releases on a stream that the stream has not reached. A slot that has any is never filled.
    open_fences: u32,
    /// `None` while a read or an upload has it. A read may outlast the promise that it was started for.
    planes: Option<Arc<Planes>>,
}

impl Slot {
    fn holds_victim_of(&self, claim: &Claim) -> bool {
        self.victim.is_some_and(|victim| victim.claim == claim.number)
    }

    fn reserve(&mut self) {
        let is_in_use = self.open_fences > 0 || self.planes.is_none();
        self.state = if is_in_use { State::Draining } else { State::Reserved };
    }
}

/// How many slots are kept without an occupant.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Spare {
    /// So that a miss can be filled before its victim goes.
    pub for_misses: usize,
    pub for_hints: usize,
}

impl Spare {
    pub fn total(self) -> usize {
        self.for_misses + self.for_hints
    }
}

/// The slots of one layer, or of one pool.
pub(crate) struct SlotTable {
    slots: Vec<Slot>,
    residents: Residents,
    /// The slots with no occupant and no hint, in the order in which they are taken.
    empty: VecDeque<u32>,
    /// The slots with a hint, the oldest first.
    hinted: VecDeque<u32>,
    hinted_slot_of: HashMap<Expert, u32>,
    pub hint_counts: HintCounts,
    spare: Spare,
    /// How many slots are to be in use.
    limit: usize,
    /// Those that are not. They are free, and in no other list.
    retired: BTreeSet<u32>,
    /// Whether a scan has claimed any since [`Self::end_scans`].
    has_scanned: bool,
    /// How many slots have a reference.
    referenced: usize,
    /// Goes up with every claim and every use, and so numbers them.
    ticks: u64,
}

/// The slots of an acquire's experts. It holds a reference to each.
pub(crate) struct Claim {
    number: u64,
    pub slots: Vec<u32>,
    /// Those of them that its misses got.
    pub missed: Vec<u32>,
    /// Slots that it emptied to replace the spare slots that it took.
    freed: Vec<u32>,
    pub victims: Vec<Expert>,
}

/// More experts are missing than there are slots to put them in.
#[derive(Debug)]
pub(crate) struct Shortage {
    pub missing: usize,
    pub evictable: usize,
}

impl SlotTable {
    pub fn new(memory: Vec<Planes>, spare: Spare) -> Self {
        let slot = |planes| Slot {
            state: State::Free,
            occupant: None,
            hint: None,
            victim: None,
            references: 0,
            open_fences: 0,
            planes: Some(Arc::new(planes)),
        };
        Self {
            empty: (0..memory.len() as u32).collect(),
            limit: memory.len(),
            retired: BTreeSet::new(),
            slots: memory.into_iter().map(slot).collect(),
            residents: Residents::default(),
            hinted: VecDeque::new(),
            hinted_slot_of: HashMap::new(),
            hint_counts: HintCounts::default(),
            spare,
            has_scanned: false,
            referenced: 0,
            ticks: 0,
        }
    }

    /// With the retired slots.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn slot_of(&self, expert: Expert) -> Option<u32> {
        self.residents.slot_of(expert)
    }

    /// Keeps `bits` up to date from now on. The bank has no expert in a slot yet.
    pub fn publish(&mut self, bank: usize, bits: ResidentBits) {
        self.residents.publish(bank, bits);
    }

    /// Call this when the bank's scores have changed.
    pub fn note_new_scores(&mut self, bank: usize) {
        self.residents.forget_order(bank);
    }

    /// From now on, the experts that only scans have wanted are ranked like any other.
    pub fn end_scans(&mut self) {
        if !std::mem::take(&mut self.has_scanned) {
            return;
        }
        for occupant in self.slots.iter_mut().filter_map(|slot| slot.occupant.as_mut()) {
            if std::mem::take(&mut occupant.is_scan_only) {
                self.residents.forget_order(occupant.expert.bank);
            }
        }
    }

    fn unoccupied(&self) -> usize {
        self.empty.len() + self.hinted.len()
    }

    /// Takes a reference to a slot for each of `experts`, which are distinct, ascending and from `bank`. If there
    /// are too few slots, it changes nothing.
    ///
    /// A scan is a wave of a prefill, which uses nearly every expert once. Its hits do not count as uses, and
    /// its misses are the next to be evicted, so it does not push out the experts that decode uses.
    pub fn claim(
        &mut self,
        bank: usize,
        experts: &[Expert],
        is_scan: bool,
        scores: &impl Scores,
    ) -> Result<Claim, Shortage> {
        self.residents.forget_order(bank);
        let hits: Vec<u32> = experts.iter().filter_map(|&expert| self.slot_of(expert)).collect();
        let missing = experts.len() - hits.len();
        let idle_hits = hits.iter().filter(|&&index| self.slots[index as usize].references == 0).count();
        // No release could make room for more experts than there are slots in use.
        let borrowed = experts.len().saturating_sub(self.in_use());
        let evictable = self.in_use() + borrowed - self.referenced - idle_hits;
        if evictable < missing {
            return Err(Shortage { missing, evictable });
        }
        self.revive(borrowed);
        self.has_scanned |= is_scan;
        self.refer_to(&hits);
        self.ticks += 1;
        let mut claim = Claim {
            number: self.ticks,
            slots: hits,
            missed: Vec::new(),
            freed: Vec::new(),
            victims: Vec::new(),
        };
        if missing > 0 {
            self.place_misses(&mut claim, experts, is_scan, scores);
            self.refer_to(&claim.missed);
            claim.slots = experts.iter().filter_map(|&expert| self.slot_of(expert)).collect();
        }
        for &index in &claim.slots {
            if !is_scan && let Some(occupant) = &mut self.slots[index as usize].occupant {
                self.ticks += 1;
                occupant.last_use = self.ticks;
                occupant.is_scan_only = false;
            }
        }
        Ok(claim)
    }

    fn refer_to(&mut self, indices: &[u32]) {
        for &index in indices {
            let slot = &mut self.slots[index as usize];
            self.referenced += usize::from(slot.references == 0);
            slot.references += 1;
        }
    }

    /// Gives a slot to each of `experts` that has none: its hint's, or else an empty one, or else another hint's,
    /// or else a victim's. It evicts enough to leave the spare slots too.
    fn place_misses(&mut self, claim: &mut Claim, experts: &[Expert], is_scan: bool, scores: &impl Scores) {
        let mut misses: Vec<Expert> =
            experts.iter().copied().filter(|&e| self.slot_of(e).is_none()).collect();
        let evictions = (misses.len() + self.spare.total()).saturating_sub(self.unoccupied());
        let evicted = self.residents.evict(evictions, None, &self.slots, scores);
        let last_use = claim.number;
        let occupant = |expert| Occupant { expert, last_use, is_scan_only: is_scan };

        misses.retain(|&expert| {
            let Some(index) = self.use_hint(expert) else { return true };
            self.occupy(index, occupant(expert));
            claim.missed.push(index);
            false
        });
        let mut targets: Vec<u32> = self.empty.drain(..misses.len().min(self.empty.len())).collect();
        // The newest hint is the one that will be wanted last.
        while targets.len() < misses.len()
            && let Some(&newest) = self.hinted.back()
        {
            targets.push(self.take_from_hint(newest));
        }
        for index in evicted {
            let slot = &mut self.slots[index as usize];
            let victim = slot.occupant.take().expect("an evicted slot had an occupant");
            slot.state = State::Free;
            slot.victim = Some(Victim { occupant: victim, claim: claim.number });
            claim.victims.push(victim.expert);
            if targets.len() < misses.len() {
                targets.push(index);
            } else {
                claim.freed.push(index);
                self.empty.push_back(index);
            }
        }
        targets.sort_unstable();
        for (expert, index) in misses.into_iter().zip(targets) {
            self.occupy(index, occupant(expert));
            self.slots[index as usize].reserve();
            claim.missed.push(index);
        }
    }

    fn occupy(&mut self, index: u32, occupant: Occupant) {
        self.slots[index as usize].occupant = Some(occupant);
        self.residents.insert(occupant.expert, index);
    }

    /// Takes a slot from its occupant. It goes back to its victim if it can, and is otherwise the next to be taken.
    fn vacate(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        slot.state = State::Free;
        self.residents.remove(slot.occupant.take().expect("only an occupied slot is vacated").expert);
        if !self.restore_victim(index) {
            self.empty.push_front(index);
        }
    }

    /// Gives a free slot back to its victim, unless the victim has been given another slot since.
    fn restore_victim(&mut self, index: u32) -> bool {
        let Some(Victim { occupant, .. }) = self.slots[index as usize].victim.take() else { return false };
        if self.slot_of(occupant.expert).is_some() {
            return false;
        }
        self.drop_hint(occupant.expert);
        self.occupy(index, occupant);
        self.slots[index as usize].state = State::Ready;
        true
    }

    pub fn state(&self, index: u32) -> State {
        self.slots[index as usize].state
    }

    /// Whether filling the slot would destroy a victim that a failure must leave in place.
    pub fn holds_victim(&self, index: u32) -> bool {
        self.slots[index as usize].victim.is_some()
    }

    /// Hands a reserved slot's memory to a read or an upload, as `state` says.
    pub fn begin_fill(&mut self, index: u32, state: State) -> Planes {
        let slot = &mut self.slots[index as usize];
        assert_eq!(slot.state, State::Reserved, "only a reserved slot is filled");
        slot.state = state;
        slot.victim = None;
        slot.planes.take().and_then(Arc::into_inner).expect("nothing else holds a reserved slot's memory")
    }

    /// Takes the memory back, and says whether the slot is still promised to the expert that it was filled for.
    pub fn end_fill(&mut self, index: u32, planes: Planes, succeeded: bool) -> bool {
        let slot = &mut self.slots[index as usize];
        slot.planes = Some(Arc::new(planes));
        let is_wanted = matches!(slot.state, State::Reading | State::Uploading);
        if is_wanted && succeeded {
            slot.state = State::Ready;
        } else if slot.state != State::Free {
            slot.reserve();
        }
        is_wanted
    }

    /// A ready slot's memory, for a lease.
    pub fn share(&self, index: u32) -> Arc<Planes> {
        let slot = &self.slots[index as usize];
        assert_eq!(slot.state, State::Ready, "only a ready slot is leased");
        slot.planes.clone().expect("a ready slot has its memory")
    }

    /// Makes a claim's evictions final. Its references stay, for the lease.
    pub fn confirm(&mut self, claim: &Claim) {
        for &index in &claim.freed {
            let slot = &mut self.slots[index as usize];
            if slot.holds_victim_of(claim) {
                slot.victim = None;
            }
        }
    }

    /// Drops a claim's references, and restores the victims that are still whole. None of its slots may be
    /// uploading.
    pub fn give_up(&mut self, claim: &Claim) {
        self.release(&claim.slots);
        for &index in &claim.freed {
            let slot = &self.slots[index as usize];
            if slot.state == State::Free && slot.holds_victim_of(claim) {
                self.restore_victim(index);
            }
        }
        if !claim.freed.is_empty() {
            self.empty.retain(|&index| self.slots[index as usize].occupant.is_none());
        }
        // The victims have taken the spare slots back. So the misses that did arrive make way in their turn.
        for &index in &claim.missed {
            let slot = &self.slots[index as usize];
            let is_own_miss = slot.occupant.is_some_and(|occupant| occupant.last_use >= claim.number);
            if self.unoccupied() < self.spare.total() && is_own_miss && slot.references == 0 {
                self.vacate(index);
            }
        }
    }

    /// Drops one reference to each slot.
    pub fn release(&mut self, indices: &[u32]) {
        for &index in indices {
            let slot = &mut self.slots[index as usize];
            slot.references -= 1;
            if slot.references > 0 {
                continue;
            }
            self.referenced -= 1;
            match slot.occupant {
                Some(occupant) if slot.state == State::Ready => {
                    self.residents.forget_order(occupant.expert.bank)
                }
                _ => self.vacate(index),
            }
        }
    }

    /// Notes that a stream may read this leased slot until [`Self::close_fence`] is called.
    pub fn open_fence(&mut self, index: u32) {
        self.slots[index as usize].open_fences += 1;
    }

    pub fn close_fence(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        slot.open_fences -= 1;
        if slot.state == State::Draining {
            slot.reserve();
        }
    }
}
