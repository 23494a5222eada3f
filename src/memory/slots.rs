//! Which expert is in which slot, and which is evicted next.
//!
//! A claim changes the mapping at once, so that victims depend on the sequence of claims and not on the
//! disk's timing. A victim's bytes stay where they are until its slot is filled. If the claim is given up
//! before that, the victim gets its slot back.

use std::collections::HashMap;
use std::sync::Arc;

use super::Buffer;

/// A slot's memory, one buffer for each plane. Leases share it, and an upload needs it alone.
pub(crate) type Planes = Vec<Buffer>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Expert {
    pub bank: usize,
    pub id: u32,
}

/// A slot goes through these from top to bottom. It skips `Draining` unless a stream may be reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    /// It is promised to an expert, but a stream may still be reading the one that was here before.
    Draining,
    /// It is promised to an expert, whose upload may start.
    Reserved,
    /// An upload is writing to it.
    Filling,
    Ready,
}

impl State {
    /// Whether the slot is promised to an expert whose upload has not started.
    pub fn awaits_upload(self) -> bool {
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
    victim: Option<Victim>,
    /// Leases, and acquires on their way to one. A slot that has any is never chosen for eviction.
    references: u32,
    /// Releases on a stream that the stream has not reached. A slot that has any is never filled.
    open_fences: u32,
    /// `None` while an upload has it.
    planes: Option<Arc<Planes>>,
}

impl Slot {
    fn holds_victim_of(&self, claim: &Claim) -> bool {
        self.victim.is_some_and(|victim| victim.claim == claim.number)
    }
}

/// The slots of one layer, or of one pool.
pub(crate) struct SlotTable {
    slots: Vec<Slot>,
    slot_of: HashMap<Expert, u32>,
    /// Slots kept free, so that a miss can be filled before its victim goes.
    spare: usize,
    /// Goes up with every claim and every use, and so numbers them.
    ticks: u64,
}

/// The slots of an acquire's experts. It holds a reference to each.
pub(crate) struct Claim {
    number: u64,
    pub slots: Vec<u32>,
    pub misses: usize,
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

/// The expert with the lowest rank is evicted first. The fields are compared from top to bottom.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EvictionRank {
    is_wanted_beyond_scans: bool,
    score: i32,
    last_use: u64,
    slot: u32,
}

impl SlotTable {
    pub fn new(memory: Vec<Planes>, spare: usize) -> Self {
        let slot = |planes| Slot {
            state: State::Free,
            occupant: None,
            victim: None,
            references: 0,
            open_fences: 0,
            planes: Some(Arc::new(planes)),
        };
        let slot_of = HashMap::with_capacity(memory.len());
        Self { slots: memory.into_iter().map(slot).collect(), slot_of, spare, ticks: 0 }
    }

    pub fn slot_of(&self, expert: Expert) -> Option<u32> {
        self.slot_of.get(&expert).copied()
    }

    /// Takes a reference to a slot for each of `experts`, which are distinct and ascending. If there are too
    /// few slots, it changes nothing.
    ///
    /// A scan is a wave of a prefill, which uses nearly every expert once. Its hits do not count as uses, and
    /// its misses are the next to be evicted, so it does not push out the experts that decode uses.
    pub fn claim(
        &mut self,
        experts: &[Expert],
        is_scan: bool,
        score: impl Fn(Expert) -> f32,
    ) -> Result<Claim, Shortage> {
        let missing: Vec<Expert> = experts.iter().copied().filter(|&e| self.slot_of(e).is_none()).collect();
        self.ticks += 1;
        let mut claim = Claim {
            number: self.ticks,
            slots: Vec::new(),
            misses: missing.len(),
            freed: Vec::new(),
            victims: Vec::new(),
        };
        if !missing.is_empty() {
            let targets = self.make_room(&mut claim, experts, score)?;
            for (&expert, index) in missing.iter().zip(targets) {
                let is_being_read = self.slots[index as usize].open_fences > 0;
                let state = if is_being_read { State::Draining } else { State::Reserved };
                self.occupy(index, Occupant { expert, last_use: claim.number, is_scan_only: is_scan }, state);
            }
        }
        claim.slots = experts.iter().map(|expert| self.slot_of[expert]).collect();
        for &index in &claim.slots {
            let slot = &mut self.slots[index as usize];
            slot.references += 1;
            if !is_scan && let Some(occupant) = &mut slot.occupant {
                self.ticks += 1;
                occupant.last_use = self.ticks;
                occupant.is_scan_only = false;
            }
        }
        Ok(claim)
    }

    /// Returns a slot for each miss, ascending. It takes free slots first, and then evicts experts that are
    /// not among `wanted`.
    fn make_room(
        &mut self,
        claim: &mut Claim,
        wanted: &[Expert],
        score: impl Fn(Expert) -> f32,
    ) -> Result<Vec<u32>, Shortage> {
        let mut targets = Vec::new();
        let mut candidates = Vec::with_capacity(self.slots.len());
        for (slot, index) in self.slots.iter().zip(0u32..).filter(|(slot, _)| slot.references == 0) {
            match slot.occupant {
                None => targets.push(index),
                Some(occupant) if wanted.binary_search(&occupant.expert).is_ok() => {}
                Some(occupant) => candidates.push(EvictionRank {
                    is_wanted_beyond_scans: !occupant.is_scan_only,
                    score: sortable(score(occupant.expert)),
                    last_use: occupant.last_use,
                    slot: index,
                }),
            }
        }
        let missing = claim.misses;
        let evictable = targets.len() + candidates.len();
        if evictable < missing {
            return Err(Shortage { missing, evictable });
        }
        let evictions = (missing + self.spare).saturating_sub(targets.len());
        if evictions < candidates.len() {
            candidates.select_nth_unstable(evictions);
            candidates.truncate(evictions);
        }
        candidates.sort_unstable();
        targets.truncate(missing);
        for EvictionRank { slot: index, .. } in candidates {
            let occupant = self.vacate(index).expect("a candidate for eviction has an occupant");
            claim.victims.push(occupant.expert);
            self.slots[index as usize].victim = Some(Victim { occupant, claim: claim.number });
            if targets.len() < missing { targets.push(index) } else { claim.freed.push(index) }
        }
        targets.sort_unstable();
        Ok(targets)
    }

    fn occupy(&mut self, index: u32, occupant: Occupant, state: State) {
        let slot = &mut self.slots[index as usize];
        slot.occupant = Some(occupant);
        slot.state = state;
        self.slot_of.insert(occupant.expert, index);
    }

    fn vacate(&mut self, index: u32) -> Option<Occupant> {
        let slot = &mut self.slots[index as usize];
        slot.state = State::Free;
        let occupant = slot.occupant.take()?;
        self.slot_of.remove(&occupant.expert);
        Some(occupant)
    }

    /// Gives a free slot back to its victim, unless the victim has been given another slot since.
    fn restore_victim(&mut self, index: u32) {
        if let Some(Victim { occupant, .. }) = self.slots[index as usize].victim.take()
            && self.slot_of(occupant.expert).is_none()
        {
            self.occupy(index, occupant, State::Ready);
        }
    }

    pub fn state(&self, index: u32) -> State {
        self.slots[index as usize].state
    }

    /// Whether filling the slot would destroy a victim that a failure must leave in place.
    pub fn holds_victim(&self, index: u32) -> bool {
        self.slots[index as usize].victim.is_some()
    }

    /// Hands a reserved slot's memory to an upload.
    pub fn begin_fill(&mut self, index: u32) -> Planes {
        let slot = &mut self.slots[index as usize];
        assert_eq!(slot.state, State::Reserved, "only a reserved slot is filled");
        slot.state = State::Filling;
        slot.victim = None;
        slot.planes.take().and_then(Arc::into_inner).expect("nothing else holds a reserved slot's memory")
    }

    pub fn end_fill(&mut self, index: u32, planes: Planes, succeeded: bool) {
        let slot = &mut self.slots[index as usize];
        slot.state = if succeeded { State::Ready } else { State::Reserved };
        slot.planes = Some(Arc::new(planes));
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
    /// filling.
    pub fn give_up(&mut self, claim: &Claim) {
        self.release(&claim.slots);
        for &index in &claim.freed {
            let slot = &self.slots[index as usize];
            if slot.state == State::Free && slot.holds_victim_of(claim) {
                self.restore_victim(index);
            }
        }
    }

    /// Drops one reference to each slot.
    pub fn release(&mut self, indices: &[u32]) {
        for &index in indices {
            let slot = &mut self.slots[index as usize];
            slot.references -= 1;
            if slot.references == 0 && slot.state.awaits_upload() {
                self.vacate(index);
                self.restore_victim(index);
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
        if slot.open_fences == 0 && slot.state == State::Draining {
            slot.state = State::Reserved;
        }
    }
}

/// An integer that sorts as `f32::total_cmp` does.
fn sortable(score: f32) -> i32 {
    let bits = score.to_bits() as i32;
    if bits < 0 { bits ^ i32::MAX } else { bits }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(table: &mut SlotTable, id: u32) -> Claim {
        table.claim(&[Expert { bank: 0, id }], false, |_| 0.0).unwrap()
    }

    /// One slot, whose expert 1 has been released on this many streams.
    fn released_on_streams(streams: usize) -> SlotTable {
        let mut table = SlotTable::new(vec![vec![Buffer::from(vec![0])]], 0);
        claim(&mut table, 1);
        let planes = table.begin_fill(0);
        table.end_fill(0, planes, true);
        for _ in 0..streams {
            table.open_fence(0);
        }
        table.release(&[0]);
        table
    }

    #[test]
    fn a_slot_drains_until_its_last_fence_closes() {
        let mut table = released_on_streams(2);
        assert_eq!(table.state(0), State::Ready);
        claim(&mut table, 2);
        for _ in 0..2 {
            assert_eq!(table.state(0), State::Draining);
            table.close_fence(0);
        }
        assert_eq!(table.state(0), State::Reserved);
    }

    #[test]
    fn a_draining_slot_that_is_given_up_keeps_its_victim_and_its_fence() {
        let mut table = released_on_streams(1);
        let given_up = claim(&mut table, 2);
        table.give_up(&given_up);
        assert_eq!(table.slot_of(Expert { bank: 0, id: 1 }), Some(0));
        assert_eq!(table.state(0), State::Ready);
        claim(&mut table, 3);
        assert_eq!(table.state(0), State::Draining);
    }
}
