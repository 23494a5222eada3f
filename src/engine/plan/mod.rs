//! Sizes everything that an engine will allocate, before any of it is.

mod allowance;
mod budget;
mod disk_cache;
mod experts;
mod footprint;
mod planner;
mod rows;
mod served;
mod shares;
mod slot_group;

pub(super) use allowance::{Allowance, Reading, share_of};
pub use budget::Budget;
use budget::Need;
pub(super) use budget::rounded_up;
pub(super) use disk_cache::DiskCachePlan;
pub(super) use experts::{ExpertPlan, shape_of};
pub use footprint::{Application, Footprint, Room};
use planner::{Ledgers, Planner};
pub(super) use rows::{BatchPlan, RowPlan};
pub(super) use served::Served;
pub(super) use shares::least_figure;
pub(super) use slot_group::{SLOT_ARRAY_ALIGNMENT, SlotGroup};

use super::{MemoryPlan, Platform, SlotArray, SlotPool};
use crate::checkpoint::Checkpoint;
use crate::config::{Config, DirectIo, SlotLayout};
use crate::device::Accelerator;
use crate::error::{ErrorKind, Result};
use crate::io::{Files, find_mirrors};
use crate::memory::HostMemory;
use crate::memory::budget::{Ledger, Limit};
use crate::sys::available::{Available, available_host_memory};

/// The most host bytes that an engine may take on this machine now, if that can be found. It is 88% of what the
/// machine, or the process's cgroup, has available.
pub fn usable_host_bytes() -> Option<u64> {
    available_host_memory().map(|available| shares::usable(available.bytes))
}

fn usable_part(Available { bytes, source }: Available) -> Limit {
    let name = format!("{}% of the {bytes} bytes available ({source})", shares::USABLE_PERCENT);
    Limit { bytes: shares::usable(bytes), name }
}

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
    need: Need,
}

impl Plan {
    pub fn new(
        served: &Served<'_>,
        config: &Config,
        files: &Files,
        slot_owner: SlotOwner,
        memory: &dyn HostMemory,
    ) -> Result<Self> {
        let alignment = files.alignment();
        let mut rows = RowPlan::new(served.tables, config, alignment)?;
        let mut experts = match &served.experts {
            Some(experts) => ExpertPlan::smallest(served, experts, config.device, alignment)?,
            None => ExpertPlan::default(),
        };
        let planner = Planner { served, config, alignment, drives: files.drives(), slot_owner };
        // The planner has checked a measured process against the machine, and its slots take only what there is.
        let available = memory.available().filter(|_| config.memory.ceiling.is_none()).map(usable_part);
        let need = planner.grow(&mut rows, &mut experts, available.as_ref())?;
        let Ledgers { host, device, .. } = planner.ledgers(&rows, &experts);
        Ok(Self { rows, experts, host, device, available, need })
    }

    /// The plan that an engine would make. It keeps no file open, and opens no device.
    pub fn without_opening<'a>(
        checkpoint: &'a Checkpoint,
        config: &Config,
        platform: &Platform,
    ) -> Result<(Served<'a>, Self)> {
        config.validate()?;
        let served = Served::new(checkpoint, config)?;
        // The files on one drive share an alignment.
        let mut mirrors = find_mirrors(checkpoint, served.files(), config, &mut Vec::new())?;
        mirrors.sort_by_key(|mirror| mirror.drive);
        mirrors.dedup_by_key(|mirror| mirror.drive);
        let mut wanted = served.file_on_each_drive(checkpoint);
        wanted.extend(mirrors.iter().map(|mirror| mirror.original));
        let open = |mode| {
            Files::open(
                &*platform.storage,
                checkpoint,
                wanted.iter().copied(),
                &mirrors,
                mode,
                None,
                &mut Vec::new(),
            )
        };
        // What a model would need is worth knowing also where it cannot be served.
        let files = match open(config.io.direct) {
            Err(error) if error.kind() == ErrorKind::DirectIo => open(DirectIo::Off)?,
            opened => opened?,
        };
        let files = files.widened_to(config.io.min_read as usize);
        let plan = Self::new(&served, config, &files, SlotOwner::Engine, &*platform.memory)?;
        Ok((served, plan))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_may_take_88_percent_and_no_byte_more() {
        let limit = usable_part(Available { bytes: 1_000_000, source: "MemAvailable".into() });
        let mut plan = Ledger::default();
        plan.add("pinned tables", 880_000);
        assert!(plan.check("host", Some(&limit)).is_ok());
        plan.add("row lists", 1);
        assert_eq!(
            plan.check("host", Some(&limit)).unwrap_err().to_string(),
            "the plan needs 880001 bytes of host memory (pinned tables 859.4 KiB, row lists 1 B), \
             but 88% of the 1000000 bytes available (MemAvailable) is 880000 bytes"
        );
        assert!(plan.check("host", None).is_ok());
    }
}
