//! Which of a layer's experts stay in a GPU's memory, above the host's slots.
//!
//! A GPU rounds differently from a CPU, so this depends only on the sequence of batches, and never on what the host
//! holds or on how long anything takes.
//!
//! An expert that leaves the tier is not copied back, and must be read from the disk if it is wanted again. So the
//! tier goes by long-term use, and replaces an expert only for one that is used far more.

use super::rates::Rates;

/// An expert takes another's slot if its recent uses are this many times the other's, and this many more.
const REPLACEMENT_FACTOR: f32 = 3.0;
const REPLACEMENT_MARGIN: f32 = 3.0;
/// An expert that is uploaded in the background is used from so many batches later, so that no token waits for it.
const UPLOAD_BATCHES: u64 = 3;

/// An expert, and its slot in a [`Tier`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placed {
    /// The expert's id.
    pub expert: u32,
    /// An index below the tier's number of slots.
    pub slot: usize,
}

/// What a batch is to do with a [`Tier`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct TierStep {
    /// The experts that are computed from its slots, by ascending id, whether or not this batch uses them. The caller
    /// uploads any that the batch needs and that is not there yet.
    pub active: Vec<Placed>,
    /// One to upload in the background. The CPU computes it until it is active.
    pub promotion: Option<Placed>,
}

#[derive(Clone, Copy)]
struct Entry {
    slot: usize,
    /// The number of the first batch for which it is active.
    since: u64,
}

/// The policy for one layer's slots on a GPU.
pub struct Tier {
    slots: usize,
    /// For each expert.
    entries: Box<[Option<Entry>]>,
    used_slots: usize,
    rates: Rates,
    batches: u64,
}

impl Tier {
    /// An empty one, for a layer of so many experts.
    pub fn new(experts: u32, slots: usize) -> Self {
        let experts = experts as usize;
        Self {
            slots,
            entries: vec![None; experts].into(),
            used_slots: 0,
            rates: Rates::new(experts),
            batches: 0,
        }
    }

    /// Takes a batch's ids, `top_k` for each token. `is_uploaded` says that the GPU computes all of this batch, so
    /// that its experts can be kept at no cost.
    pub fn step(&mut self, ids: &[u32], top_k: usize, is_uploaded: bool) -> TierStep {
        self.batches += 1;
        self.rates.observe_prefill(ids, top_k);
        let mut is_wanted = vec![false; self.entries.len()];
        for &id in ids.iter().filter(|&&id| (id as usize) < self.entries.len()) {
            is_wanted[id as usize] = true;
        }
        let mut candidates: Vec<usize> =
            (0..self.entries.len()).filter(|&id| is_wanted[id] && self.entries[id].is_none()).collect();
        candidates.sort_by(|&a, &b| self.rates.recent_uses(b).total_cmp(&self.rates.recent_uses(a)));
        let mut promotion = None;
        if is_uploaded {
            for id in candidates {
                if self.admit(id, self.batches).is_none() {
                    break;
                }
            }
        } else if let Some(&id) = candidates.first() {
            promotion = self.admit(id, self.batches + UPLOAD_BATCHES);
        }
        TierStep { active: self.active().collect(), promotion }
    }

    fn active(&self) -> impl Iterator<Item = Placed> {
        (0..).zip(&self.entries).filter_map(|(expert, entry)| {
            entry
                .filter(|entry| entry.since <= self.batches)
                .map(|Entry { slot, .. }| Placed { expert, slot })
        })
    }

    /// Gives an expert a free slot, or that of the least used expert if it is worth that.
    fn admit(&mut self, id: usize, since: u64) -> Option<Placed> {
        let slot = if self.used_slots < self.slots {
            self.used_slots += 1;
            self.used_slots - 1
        } else {
            let uses = |placed: &Placed| self.rates.recent_uses(placed.expert as usize);
            let victim = self.active().min_by(|a, b| uses(a).total_cmp(&uses(b)))?;
            if self.rates.recent_uses(id) < REPLACEMENT_FACTOR * uses(&victim) + REPLACEMENT_MARGIN {
                return None;
            }
            self.entries[victim.expert as usize] = None;
            victim.slot
        };
        self.entries[id] = Some(Entry { slot, since });
        Some(Placed { expert: id as u32, slot })
    }
}
