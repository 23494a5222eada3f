//! Sizes everything that an engine will allocate, before any of it is.

mod disk_cache;
mod experts;
mod planner;
mod rows;
mod served;
mod slot_group;

pub(super) use disk_cache::DiskCachePlan;
pub(super) use experts::{ExpertPlan, shape_of};
use planner::{Ledgers, Planner};
pub(super) use rows::{BatchPlan, RowPlan};
pub(super) use served::Served;
pub(super) use slot_group::{SLOT_ARRAY_ALIGNMENT, SlotGroup};

use super::{MemoryPlan, SlotArray, SlotPool};
use crate::config::{Config, SlotLayout};
use crate::device::Accelerator;
use crate::error::Result;
use crate::io::Alignment;
use crate::memory::HostMemory;
use crate::memory::budget::{Ledger, Limit};

/// Who allocates the expert slots. The application's memory is in neither of a plan's ledgers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SlotOwner {
    Engine,
    Application,
}

pub(super) struct Plan {
    pub rows: RowPlan,
    pub experts: ExpertPlan,
    pub host: Ledger,
    pub device: Ledger,
    /// The share of the machine's memory that may be used, if it is known.
    available: Option<Limit>,
}

impl Plan {
    pub fn new(
        served: &Served<'_>,
        config: &Config,
        alignment: Alignment,
        slot_owner: SlotOwner,
        memory: &dyn HostMemory,
    ) -> Result<Self> {
        let mut rows = RowPlan::new(served.tables, config, alignment)?;
        let mut experts = match &served.experts {
            Some(experts) => ExpertPlan::smallest(served, experts, config.device, alignment)?,
            None => ExpertPlan::default(),
        };
        let planner = Planner { served, config, alignment, slot_owner };
        let available = memory.available().map(Limit::share_of);
        planner.grow_experts(&rows, &mut experts)?;
        planner.grow_rows(&mut rows, &experts, available.as_ref());
        let Ledgers { host, device, .. } = planner.ledgers(&rows, &experts);
        Ok(Self { rows, experts, host, device, available })
    }

    /// Checks every limit but the accelerator's free memory, which is known only once that has been opened.
    pub fn check_limits(&self, config: &Config) -> Result<()> {
        let host_budget = Limit::named("memory.host_budget", config.memory.host_budget);
        let device_budget = Limit::named("memory.device_budget", config.memory.device_budget);
        self.host.check("host", host_budget.as_ref())?;
        self.host.check("host", self.available.as_ref())?;
        self.device.check("device", device_budget.as_ref())
    }

    pub fn check_fits_on(&self, accelerator: &dyn Accelerator) -> Result<()> {
        if !accelerator.is_integrated()? {
            let free = Limit::named("the GPU's free memory", Some(accelerator.free_bytes()?));
            return self.device.check("device", free.as_ref());
        }
        // Its memory comes out of host memory, but cgroups do not see that. The driver's own figure is no
        // use either, because it does not count the page cache as free.
        let mut both = self.host.clone();
        both.add("device memory", self.device.total() as usize);
        both.check("unified", self.available.as_ref())
    }

    pub fn describe(&self, served: &Served<'_>, config: &Config) -> MemoryPlan {
        let mut slot_pools = Vec::new();
        let mut slot_arrays = Vec::new();
        for group in &self.experts.groups {
            let layers: Vec<u32> = group.banks.iter().map(|&bank| served.banks[bank].layer()).collect();
            let chunk_experts = group.banks[0] >= served.routed;
            slot_arrays.extend(group.arrays.iter().map(|array| SlotArray {
                layers: layers.clone(),
                chunk_experts,
                plane: array.plane,
                joined_plane: array.joined_plane,
                slots: group.slots(),
                bytes: group.array_bytes(array),
                address: 0,
            }));
            slot_pools.push(SlotPool {
                layers,
                chunk_experts,
                slots: group.slots(),
                spare_slots: group.spare.total(),
                slot_bytes: group.slot_bytes,
                layout: if self.experts.is_padded { SlotLayout::Padded } else { SlotLayout::Packed },
            });
        }
        MemoryPlan {
            host: self.host.items().to_vec(),
            device: self.device.items().to_vec(),
            usable_host_bytes: self.available.as_ref().map(|limit| limit.bytes),
            refusal: self.check_limits(config).err(),
            slot_arrays,
            slot_pools,
        }
    }
}
