//! The expert slots of a plan, for people and as JSON.

use std::fmt;

use bytesize::ByteSize;
use serde::Serialize;
use understage::{Checkpoint, SlotPool};

#[derive(Default, Serialize)]
pub struct Slots {
    /// The mean for each routed layer, rounded down, without the spare ones.
    pub slots: usize,
    /// In all layers, with the spare ones.
    total_slots: usize,
    /// The share of the served experts that can be resident at once.
    pub resident_share: f64,
    pub slot_bytes: u64,
    /// How many sets of slots there are. It is the number of layers if they share none.
    pools: usize,
    layout: Option<String>,
}

impl Slots {
    pub fn new(checkpoint: &Checkpoint, pools: &[SlotPool]) -> Self {
        let routed = || pools.iter().filter(|pool| !pool.chunk_experts);
        let capacity: usize = routed().map(|pool| pool.slots - pool.spare_slots).sum();
        let banks = checkpoint.expert_banks().iter();
        let served: Vec<_> =
            banks.filter(|bank| routed().any(|pool| pool.layers.contains(&bank.layer()))).collect();
        let experts: usize = served.iter().map(|bank| bank.experts() as usize).sum();
        Self {
            slots: capacity / served.len().max(1),
            total_slots: pools.iter().map(|pool| pool.slots).sum(),
            resident_share: capacity as f64 / experts.max(1) as f64,
            slot_bytes: pools.iter().map(|pool| pool.slots as u64 * pool.slot_bytes as u64).sum(),
            pools: pools.len(),
            layout: pools.first().map(|pool| pool.layout.to_string()),
        }
    }

    /// It is rounded down, so that 100 means all.
    pub fn percent(&self) -> u32 {
        (100.0 * self.resident_share) as u32
    }

    pub fn is_empty(&self) -> bool {
        self.pools == 0
    }
}

impl fmt::Display for Slots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}% of the experts are in memory ({})", self.percent(), ByteSize(self.slot_bytes))
    }
}
