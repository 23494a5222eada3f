//! Which expert is in which slot of one layer, and who is evicted next.

use std::sync::Arc;

use super::Buffer;

/// A slot's memory, one buffer for each plane. Leases share it, and a load needs it alone.
pub(crate) type Planes = Vec<Buffer>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    /// Promised to an expert whose read waits for staging.
    Queued,
    Loading,
    Ready,
}

struct Slot {
    state: State,
    expert: u32,
    /// Leases, and acquires on their way to one. A pinned slot is never a victim.
    pins: u32,
    last_use: u64,
    /// `None` while a load has it.
    planes: Option<Arc<Planes>>,
}

pub(crate) struct SlotTable {
    slots: Vec<Slot>,
    slot_of: Vec<Option<u32>>,
    clock: u64,
}

/// The slots of an acquire's experts, all pinned.
pub(crate) struct Claim {
    pub slots: Vec<u32>,
    pub misses: usize,
}

/// More experts are missing than there are slots to put them in.
#[derive(Debug)]
pub(crate) struct Shortage {
    pub missing: usize,
    pub evictable: usize,
}

impl SlotTable {
    pub fn new(experts: u32, memory: Vec<Planes>) -> Self {
        let slot = |planes| Slot {
            state: State::Free,
            expert: 0,
            pins: 0,
            last_use: 0,
            planes: Some(Arc::new(planes)),
        };
        Self {
            slots: memory.into_iter().map(slot).collect(),
            slot_of: vec![None; experts as usize],
            clock: 0,
        }
    }

    /// Pins a slot for each of `experts`, which are distinct and ascending, or changes nothing.
    pub fn claim(&mut self, experts: &[u32]) -> Result<Claim, Shortage> {
        let missing: Vec<u32> =
            experts.iter().copied().filter(|&id| self.slot_of[id as usize].is_none()).collect();
        for (&expert, index) in missing.iter().zip(self.victims(missing.len(), experts)?) {
            self.vacate(index);
            let slot = &mut self.slots[index as usize];
            (slot.state, slot.expert) = (State::Queued, expert);
            self.slot_of[expert as usize] = Some(index);
        }
        let slots: Vec<u32> = experts.iter().filter_map(|&id| self.slot_of[id as usize]).collect();
        for &index in &slots {
            self.clock += 1;
            let slot = &mut self.slots[index as usize];
            slot.pins += 1;
            slot.last_use = self.clock;
        }
        Ok(Claim { slots, misses: missing.len() })
    }

    /// Free slots first, then the least recently used; returned in ascending order.
    fn victims(&self, missing: usize, spared: &[u32]) -> Result<Vec<u32>, Shortage> {
        if missing == 0 {
            return Ok(Vec::new());
        }
        let mut candidates: Vec<(u64, u32)> = (self.slots.iter().zip(0..))
            .filter(|(slot, _)| slot.pins == 0)
            .filter_map(|(slot, index)| match slot.state {
                State::Free => Some((0, index)),
                State::Ready if spared.binary_search(&slot.expert).is_err() => Some((slot.last_use, index)),
                _ => None,
            })
            .collect();
        if candidates.len() < missing {
            return Err(Shortage { missing, evictable: candidates.len() });
        }
        candidates.select_nth_unstable(missing - 1);
        let mut victims: Vec<u32> = candidates[..missing].iter().map(|&(_, index)| index).collect();
        victims.sort_unstable();
        Ok(victims)
    }

    fn vacate(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        if std::mem::replace(&mut slot.state, State::Free) != State::Free {
            self.slot_of[slot.expert as usize] = None;
        }
    }

    pub fn state(&self, index: u32) -> State {
        self.slots[index as usize].state
    }

    /// Hands a queued slot's expert and memory to a load.
    pub fn begin_load(&mut self, index: u32) -> (u32, Planes) {
        let slot = &mut self.slots[index as usize];
        slot.state = State::Loading;
        (slot.expert, slot.planes.take().and_then(Arc::into_inner).expect("no lease holds a queued slot"))
    }

    pub fn end_load(&mut self, index: u32, planes: Planes, landed: bool) {
        let slot = &mut self.slots[index as usize];
        (slot.state, slot.planes) = (State::Ready, Some(Arc::new(planes)));
        if !landed {
            self.vacate(index);
        }
    }

    /// A ready slot's memory, for a lease.
    pub fn share(&self, index: u32) -> Arc<Planes> {
        let slot = &self.slots[index as usize];
        slot.planes.clone().filter(|_| slot.state == State::Ready).expect("only ready slots are leased")
    }

    pub fn unpin(&mut self, indices: &[u32]) {
        for &index in indices {
            let slot = &mut self.slots[index as usize];
            slot.pins -= 1;
            if slot.pins == 0 && slot.state == State::Queued {
                self.vacate(index);
            }
        }
    }
}
