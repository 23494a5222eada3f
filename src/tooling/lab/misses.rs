//! Counts the misses of some routing, with the engine's own plan and policy but no memory for the slots.

use crate::actor::{AcquireKind, SlotStore, Urgency};
use crate::engine::Platform;
use crate::engine::assemble::empty_slots;
use crate::error::{Result, error};
use crate::memory::slots::{Expert, Shortage, State};
use crate::{Checkpoint, Config};

/// Which experts are in the slots.
pub struct MissCounter(SlotStore);

impl MissCounter {
    /// The plan need not fit this machine.
    pub fn new(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        empty_slots(checkpoint, config, &Platform::system()).map(Self)
    }

    /// The distinct experts and the misses of a decode acquire, which is released at once. `bank` is an index into
    /// the routed banks. It must be served, and have these ids.
    pub fn acquire(&mut self, bank: usize, ids: &[u32]) -> Result<(usize, usize)> {
        let mut experts: Vec<Expert> = ids.iter().map(|&id| Expert { bank, id }).collect();
        experts.sort_unstable();
        experts.dedup();
        self.0.observe(bank, ids, Urgency::Decode);
        let claim = self.0.claim(bank, &experts, AcquireKind::Whole, Urgency::Decode).map_err(
            |Shortage { missing, evictable }| {
                error!(
                    Capacity,
                    "a step must load {missing} experts into one layer, but has {evictable} slots for them"
                )
            },
        )?;
        let table = self.0.table_mut(bank);
        for &slot in &claim.missed {
            let planes = table.begin_fill(slot, State::Reading);
            table.end_fill(slot, planes, true);
        }
        table.confirm(&claim);
        table.release(&claim.slots);
        Ok((experts.len(), claim.missed.len()))
    }
}
