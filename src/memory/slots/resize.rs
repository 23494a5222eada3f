//! Takes slots out of use, and puts them back.
//!
//! The slots in use are the first ones. The last are *retired*, and a valuable expert in one moves to the slot of
//! the least valuable. Retiring scattered slots would free little, because they share huge pages with their neighbours.

use std::sync::Arc;

use super::{Planes, Scores, SlotTable, Spare, State, cut_into_planes};

/// How many of a table's slots are to be in use.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Size {
    /// With the spare ones.
    pub slots: usize,
    pub spare: Spare,
}

/// What becomes of the expert in a slot that is retired.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Retiring {
    /// It is copied to another slot, unless it is the least valuable.
    Careful,
    /// It is evicted. That frees memory many times faster.
    Urgent,
}

impl SlotTable {
    /// Grows at once. To shrink, call [`Self::retire_below`] until it has nothing to do.
    pub fn resize(&mut self, Size { slots, spare }: Size) {
        self.limit = slots;
        self.spare = spare;
        self.revive(slots.saturating_sub(self.in_use()));
    }

    /// How many slots are not retired.
    pub fn in_use(&self) -> usize {
        self.slots.len() - self.retired.len()
    }

    /// Whether exactly the slots beyond the limit are retired.
    pub fn is_settled(&self) -> bool {
        self.in_use() == self.limit && self.retired.first().is_none_or(|&first| first as usize == self.limit)
    }

    pub fn is_retired(&self, index: u32) -> bool {
        self.retired.contains(&index)
    }

    pub(super) fn revive(&mut self, count: usize) {
        self.empty.extend(std::iter::from_fn(|| self.retired.pop_first()).take(count));
    }

    /// Retires the last idle slot before `end`, if one has to go, and returns it. It counts evictions in `evicted`.
    ///
    /// A busy slot is passed over, and an earlier one goes in its place. Once it is idle, the two change places.
    pub fn retire_below(
        &mut self,
        end: u32,
        how: Retiring,
        is_padded: bool,
        scores: &impl Scores,
        evicted: &mut u64,
    ) -> Option<u32> {
        let index = (0..end).rev().find(|&index| self.is_idle(index))?;
        if self.in_use() <= self.limit {
            if (index as usize) < self.limit {
                return None;
            }
            self.revive(1);
        }
        if self.hint_in(index).is_some() {
            self.take_from_hint(index);
        } else if let Some(occupant) = self.slots[index as usize].occupant {
            let target = match how {
                Retiring::Careful => self.make_room(scores, evicted),
                Retiring::Urgent => None,
            };
            *evicted += u64::from(target.is_none());
            self.residents.remove(occupant.expert);
            if let Some(target) = target.filter(|&target| target != index) {
                self.copy_planes(index, target, is_padded);
                self.occupy(target, occupant);
                self.slots[target as usize].state = State::Ready;
            }
        } else {
            let position = self.empty.iter().rposition(|&empty| empty == index);
            self.empty.remove(position.expect("a slot with no occupant and no hint is listed"));
        }
        self.clear(index);
        self.retired.insert(index);
        Some(index)
    }

    /// Whether nothing but the table has its memory.
    fn is_idle(&self, index: u32) -> bool {
        let slot = &self.slots[index as usize];
        slot.references == 0 && slot.open_fences == 0 && slot.planes.is_some() && !self.is_retired(index)
    }

    fn clear(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        slot.state = State::Free;
        slot.occupant = None;
        slot.victim = None;
    }

    /// Takes an empty slot that is not needed as a spare one, or else the least valuable expert's.
    fn make_room(&mut self, scores: &impl Scores, evicted: &mut u64) -> Option<u32> {
        let stays = |&index: &u32| (index as usize) < self.limit && self.is_idle(index);
        let position = self.empty.iter().position(stays).filter(|_| self.unoccupied() > self.spare.total());
        let index = match position {
            Some(position) => self.empty.remove(position)?,
            None => {
                let index = self.residents.evict(1, None, &self.slots, scores).pop()?;
                *evicted += 1;
                index
            }
        };
        self.clear(index);
        Some(index)
    }

    fn copy_planes(&mut self, from: u32, to: u32, is_padded: bool) {
        let source = self.slots[from as usize].planes.clone().expect("an idle slot has its memory");
        let target = self.slots[to as usize].planes.as_mut().and_then(Arc::get_mut);
        let target: &mut Planes = target.expect("nothing else holds an idle slot's memory");
        if is_padded {
            let places: Vec<_> =
                source.iter().map(|plane| (plane.offset_in_allocation(), plane.len())).collect();
            *target = cut_into_planes(super::whole_slot(std::mem::take(target)), &places);
        }
        for (target, source) in target.iter_mut().zip(source.iter()) {
            target.host_mut().copy_from_slice(source.host());
        }
    }
}
