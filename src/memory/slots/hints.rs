//! Hinted experts in spare slots.
//!
//! A slot that holds a hint still counts as spare. So hints change which slot a miss gets, but never which
//! experts are evicted.

use super::{Expert, Scores, SlotTable, State};

/// What became of the hints whose read had started.
#[derive(Default)]
pub(crate) struct HintCounts {
    pub used: u64,
    pub wasted: u64,
}

impl SlotTable {
    /// Promises a spare slot to an expert that has none, and returns it. It leaves enough empty ones for a
    /// token's misses. If there are no more than that and `may_replace`, the oldest hint makes way.
    pub fn hint(&mut self, expert: Expert, may_replace: bool) -> Option<u32> {
        if self.slot_of(expert).is_some() || self.hinted_slot_of.contains_key(&expert) {
            return None;
        }
        let has_room = self.empty.len() > self.spare.for_misses && !self.holds_victim(self.empty[0]);
        let index = if has_room {
            self.empty.pop_front()?
        } else if may_replace {
            self.take_from_hint(*self.hinted.front()?)
        } else {
            return None;
        };
        self.hinted.push_back(index);
        self.hinted_slot_of.insert(expert, index);
        let slot = &mut self.slots[index as usize];
        slot.hint = Some(expert);
        slot.reserve();
        Some(index)
    }

    pub fn hints(&self) -> usize {
        self.hinted.len()
    }

    /// The expert that a spare slot is promised to.
    pub fn hint_in(&self, index: u32) -> Option<Expert> {
        self.slots[index as usize].hint
    }

    pub fn drop_hint(&mut self, expert: Expert) {
        if let Some(&index) = self.hinted_slot_of.get(&expert) {
            self.take_from_hint(index);
            self.empty.push_back(index);
        }
    }

    /// Evicts other banks' experts until there is room for `hints` hints, as far as that goes. It returns how many.
    pub fn evict_for_hints(&mut self, bank: usize, hints: usize, scores: &impl Scores) -> usize {
        let shortfall = (hints + self.spare.for_misses).saturating_sub(self.unoccupied());
        let evicted = self.residents.evict(shortfall, Some(bank), &self.slots, scores);
        for &index in &evicted {
            let slot = &mut self.slots[index as usize];
            slot.occupant = None;
            slot.state = State::Free;
            self.empty.push_front(index);
        }
        evicted.len()
    }

    /// Takes the slot that is promised to a hinted expert, with whatever has been read into it.
    pub(super) fn use_hint(&mut self, expert: Expert) -> Option<u32> {
        let index = *self.hinted_slot_of.get(&expert)?;
        self.hint_counts.used += u64::from(self.end_hint(index));
        Some(index)
    }

    /// Takes a slot away from its hint.
    pub(super) fn take_from_hint(&mut self, index: u32) -> u32 {
        self.hint_counts.wasted += u64::from(self.end_hint(index));
        self.slots[index as usize].state = State::Free;
        index
    }

    /// Says whether the hint's read had started.
    fn end_hint(&mut self, index: u32) -> bool {
        let slot = &mut self.slots[index as usize];
        self.hinted_slot_of.remove(&slot.hint.take().expect("the slot holds a hint"));
        let position = match self.hinted.back() {
            Some(&newest) if newest == index => Some(self.hinted.len() - 1),
            _ => self.hinted.iter().position(|&hinted| hinted == index),
        };
        self.hinted.remove(position.expect("every hinted slot is listed"));
        !slot.state.awaits_fill()
    }
}
