//! The experts that have a slot, and the order in which they are evicted.
//!
//! An expert's rank changes only when its own bank is acquired. So each bank keeps its own order, and choosing
//! a victim in a pool compares one expert from each bank.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use nohash_hasher::IntMap;

use super::{Expert, ResidentBits, Slot};

/// What the eviction policy thinks of the experts. The lowest product of the two is evicted first.
pub(crate) trait Scores {
    /// It is not negative, and changes only before a claim from the expert's bank, or with notice.
    fn score(&self, expert: Expert) -> f32;
    /// It is not negative, and may change at any time.
    fn weight(&self, bank: usize) -> f32;
}

/// The expert with the lowest rank is evicted first. The fields are compared from top to bottom.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_wanted_beyond_scans: bool,
    /// The bits of a float that is not negative sort as the float does.
    score_bits: u32,
    last_use: u64,
    slot: u32,
}

#[derive(Default)]
struct Bank {
    slot_of: IntMap<u32, u32>,
    /// Its experts that nothing refers to, if `is_ranked`.
    evictable: BinaryHeap<Reverse<Rank>>,
    is_ranked: bool,
    published: Option<ResidentBits>,
}

impl Bank {
    fn place(&mut self, id: u32, slot: Option<u32>) {
        match slot {
            Some(slot) => self.slot_of.insert(id, slot),
            None => self.slot_of.remove(&id),
        };
        if let Some(bits) = &self.published {
            bits.set(id, slot.is_some());
        }
    }

    fn rank(&mut self, slots: &[Slot], scores: &impl Scores) {
        let mut ranks = std::mem::take(&mut self.evictable).into_vec();
        ranks.clear();
        for &index in self.slot_of.values() {
            let slot = &slots[index as usize];
            if let Some(occupant) = slot.occupant
                && slot.references == 0
            {
                ranks.push(Reverse(Rank {
                    is_wanted_beyond_scans: !occupant.is_scan_only,
                    score_bits: scores.score(occupant.expert).to_bits(),
                    last_use: occupant.last_use,
                    slot: index,
                }));
            }
        }
        self.evictable = ranks.into();
        self.is_ranked = true;
    }

    /// The rank of its next victim among other banks' experts.
    fn lowest(&self, weight: f32) -> Option<Rank> {
        let &Reverse(rank) = self.evictable.peek()?;
        Some(Rank { score_bits: (f32::from_bits(rank.score_bits) * weight).to_bits(), ..rank })
    }
}

#[derive(Default)]
pub(super) struct Residents(BTreeMap<usize, Bank>);

impl Residents {
    pub fn slot_of(&self, expert: Expert) -> Option<u32> {
        self.0.get(&expert.bank)?.slot_of.get(&expert.id).copied()
    }

    pub fn publish(&mut self, bank: usize, bits: ResidentBits) {
        self.0.entry(bank).or_default().published = Some(bits);
    }

    /// Call this whenever a score, a use or a reference changes in the bank.
    pub fn forget_order(&mut self, bank: usize) {
        self.0.entry(bank).or_default().is_ranked = false;
    }

    pub fn insert(&mut self, expert: Expert, slot: u32) {
        self.0.entry(expert.bank).or_default().place(expert.id, Some(slot));
        self.forget_order(expert.bank);
    }

    pub fn remove(&mut self, expert: Expert) {
        self.0.entry(expert.bank).or_default().place(expert.id, None);
        self.forget_order(expert.bank);
    }

    /// Removes up to `count` experts that nothing refers to, and returns their slots, the lowest rank first.
    pub fn evict(
        &mut self,
        count: usize,
        kept_bank: Option<usize>,
        slots: &[Slot],
        scores: &impl Scores,
    ) -> Vec<u32> {
        if count == 0 {
            return Vec::new();
        }
        let mut lowest = BinaryHeap::new();
        for (&index, bank) in self.0.iter_mut().filter(|(index, _)| Some(**index) != kept_bank) {
            if !bank.is_ranked {
                bank.rank(slots, scores);
            }
            lowest.extend(bank.lowest(scores.weight(index)).map(|rank| Reverse((rank, index))));
        }
        let mut evicted = Vec::new();
        while evicted.len() < count
            && let Some(Reverse((rank, index))) = lowest.pop()
        {
            let bank = self.0.get_mut(&index).expect("it was ranked above");
            let occupant = slots[rank.slot as usize].occupant.expect("a ranked slot has an occupant");
            bank.evictable.pop();
            bank.place(occupant.expert.id, None);
            lowest.extend(bank.lowest(scores.weight(index)).map(|rank| Reverse((rank, index))));
            evicted.push(rank.slot);
        }
        evicted
    }
}
