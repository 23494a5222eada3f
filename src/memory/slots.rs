//! Which expert is in which slot, and who is evicted next.
//!
//! A claim changes the mapping at once, so that victims follow from the order of claims and not from
//! the disk's timing. A victim's bytes stay where they are until its slot is filled, and it gets its
//! place back if the claim is given up before that.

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    /// Promised to an expert whose bytes are still to come.
    Awaiting,
    Filling,
    Ready,
}

#[derive(Clone, Copy)]
struct Tenant {
    expert: Expert,
    last_use: u64,
    /// Only a wave of a prefill has wanted it, so it goes before any other.
    passing: bool,
}

struct Slot {
    state: State,
    tenant: Option<Tenant>,
    /// A victim whose bytes are still whole, and the claim that displaced it.
    displaced: Option<(Tenant, u64)>,
    /// Leases, and acquires on their way to one. A pinned slot is never a victim.
    pins: u32,
    /// `None` while an upload has it.
    planes: Option<Arc<Planes>>,
}

/// The slots of one layer, or of one pool.
pub(crate) struct SlotTable {
    slots: Vec<Slot>,
    slot_of: HashMap<Expert, u32>,
    /// Slots kept free, so that a miss can be filled before its victim goes.
    spare: usize,
    clock: u64,
}

/// The slots of an acquire's experts, all pinned.
pub(crate) struct Claim {
    number: u64,
    pub slots: Vec<u32>,
    pub misses: usize,
    /// Slots whose experts made way to replace the spare slots that this took.
    retired: Vec<u32>,
    pub victims: Vec<Expert>,
}

/// More experts are missing than there are slots to put them in.
#[derive(Debug)]
pub(crate) struct Shortage {
    pub missing: usize,
    pub evictable: usize,
}

impl SlotTable {
    pub fn new(memory: Vec<Planes>, spare: usize) -> Self {
        let slot = |planes| Slot {
            state: State::Free,
            tenant: None,
            displaced: None,
            pins: 0,
            planes: Some(Arc::new(planes)),
        };
        let slot_of = HashMap::with_capacity(memory.len());
        Self { slots: memory.into_iter().map(slot).collect(), slot_of, spare, clock: 0 }
    }

    pub fn slot_of(&self, expert: Expert) -> Option<u32> {
        self.slot_of.get(&expert).copied()
    }

    /// Pins a slot for each of `experts`, which are distinct and ascending, or changes nothing.
    /// A `passing` claim leaves the order of eviction as it was, with its own misses first.
    pub fn claim(
        &mut self,
        experts: &[Expert],
        passing: bool,
        worth: impl Fn(Expert) -> f32,
    ) -> Result<Claim, Shortage> {
        let missing: Vec<Expert> = experts.iter().copied().filter(|&e| self.slot_of(e).is_none()).collect();
        self.clock += 1;
        let mut claim = Claim {
            number: self.clock,
            slots: Vec::new(),
            misses: missing.len(),
            retired: Vec::new(),
            victims: Vec::new(),
        };
        if !missing.is_empty() {
            let targets = self.make_room(&mut claim, experts, worth)?;
            for (&expert, index) in missing.iter().zip(targets) {
                self.admit(index, Tenant { expert, last_use: claim.number, passing }, State::Awaiting);
            }
        }
        claim.slots = experts.iter().map(|expert| self.slot_of[expert]).collect();
        for &index in &claim.slots {
            let slot = &mut self.slots[index as usize];
            slot.pins += 1;
            if let Some(tenant) = slot.tenant.as_mut().filter(|_| !passing) {
                self.clock += 1;
                (tenant.last_use, tenant.passing) = (self.clock, false);
            }
        }
        Ok(claim)
    }

    /// A slot for each miss, ascending: free ones first, then those of the least worth.
    fn make_room(
        &mut self,
        claim: &mut Claim,
        spared: &[Expert],
        worth: impl Fn(Expert) -> f32,
    ) -> Result<Vec<u32>, Shortage> {
        let (mut targets, mut candidates) = (Vec::new(), Vec::with_capacity(self.slots.len()));
        for (slot, index) in self.slots.iter().zip(0u32..).filter(|(slot, _)| slot.pins == 0) {
            match slot.tenant {
                None => targets.push(index),
                Some(Tenant { expert, last_use, passing }) if spared.binary_search(&expert).is_err() => {
                    candidates.push(((!passing, sortable(worth(expert)), last_use), index));
                }
                Some(_) => {}
            }
        }
        let (missing, evictable) = (claim.misses, targets.len() + candidates.len());
        if evictable < missing {
            return Err(Shortage { missing, evictable });
        }
        let victims = (missing + self.spare).saturating_sub(targets.len());
        if victims < candidates.len() {
            candidates.select_nth_unstable(victims);
            candidates.truncate(victims);
        }
        candidates.sort_unstable();
        targets.truncate(missing);
        for (_, index) in candidates {
            let victim = self.vacate(index);
            claim.victims.extend(victim.map(|tenant| tenant.expert));
            self.slots[index as usize].displaced = victim.map(|tenant| (tenant, claim.number));
            if targets.len() < missing { targets.push(index) } else { claim.retired.push(index) }
        }
        targets.sort_unstable();
        Ok(targets)
    }

    fn admit(&mut self, index: u32, tenant: Tenant, state: State) {
        let slot = &mut self.slots[index as usize];
        (slot.tenant, slot.state) = (Some(tenant), state);
        self.slot_of.insert(tenant.expert, index);
    }

    fn vacate(&mut self, index: u32) -> Option<Tenant> {
        let slot = &mut self.slots[index as usize];
        slot.state = State::Free;
        slot.tenant.take().inspect(|tenant| _ = self.slot_of.remove(&tenant.expert))
    }

    /// Gives a free slot back to its victim, unless that has found another since.
    fn reinstate(&mut self, index: u32) {
        if let Some((tenant, _)) = self.slots[index as usize].displaced.take()
            && self.slot_of(tenant.expert).is_none()
        {
            self.admit(index, tenant, State::Ready);
        }
    }

    pub fn state(&self, index: u32) -> State {
        self.slots[index as usize].state
    }

    /// Whether filling the slot would destroy a victim that a failure must leave in place.
    pub fn holds_victim(&self, index: u32) -> bool {
        self.slots[index as usize].displaced.is_some()
    }

    /// Hands an awaiting slot's memory to an upload.
    pub fn begin_fill(&mut self, index: u32) -> Planes {
        let slot = &mut self.slots[index as usize];
        (slot.state, slot.displaced) = (State::Filling, None);
        slot.planes.take().and_then(Arc::into_inner).expect("no lease holds an awaiting slot")
    }

    pub fn end_fill(&mut self, index: u32, planes: Planes, landed: bool) {
        let slot = &mut self.slots[index as usize];
        slot.state = if landed { State::Ready } else { State::Awaiting };
        slot.planes = Some(Arc::new(planes));
    }

    /// A ready slot's memory, for a lease.
    pub fn share(&self, index: u32) -> Arc<Planes> {
        let slot = &self.slots[index as usize];
        slot.planes.clone().filter(|_| slot.state == State::Ready).expect("only ready slots are leased")
    }

    /// Makes a claim's evictions final. Its pins stay, for the lease.
    pub fn confirm(&mut self, claim: &Claim) {
        for &index in &claim.retired {
            self.slots[index as usize].displaced.take_if(|(_, number)| *number == claim.number);
        }
    }

    /// Undoes what can be undone of a claim, none of whose slots is filling.
    pub fn give_up(&mut self, claim: &Claim) {
        self.unpin(&claim.slots);
        for &index in &claim.retired {
            let slot = &self.slots[index as usize];
            if slot.state == State::Free && slot.displaced.is_some_and(|(_, number)| number == claim.number) {
                self.reinstate(index);
            }
        }
    }

    pub fn unpin(&mut self, indices: &[u32]) {
        for &index in indices {
            let slot = &mut self.slots[index as usize];
            slot.pins -= 1;
            if slot.pins == 0 && slot.state == State::Awaiting {
                self.vacate(index);
                self.reinstate(index);
            }
        }
    }
}

/// An integer with the order of `f32::total_cmp`.
fn sortable(worth: f32) -> i32 {
    let bits = worth.to_bits() as i32;
    if bits < 0 { bits ^ i32::MAX } else { bits }
}
