//! Sizes everything that an engine will allocate, before any of it is.

mod experts;
mod rows;

use std::collections::BTreeSet;

pub(super) use experts::{ExpertPlan, SLOT_ARRAY_ALIGNMENT};
pub(super) use rows::{BatchPlan, RowPlan};

use super::{MemoryPlan, SlotArray};
use crate::actor::{Urgency, Workspace};
use crate::checkpoint::{Checkpoint, ExpertBank, Table};
use crate::config::{Backend, Config, Device, Role};
use crate::device::Accelerator;
use crate::error::Result;
use crate::io::Alignment;
use crate::memory::HostMemory;
use crate::memory::budget::{Ledger, Limit};
use crate::policy::Forecast;

/// What small planes may take when no `memory.host_budget` says how much there is to spend.
const UNBUDGETED_PLANE_BYTES: u64 = 64 << 20;

/// The part of a checkpoint that a configuration serves.
#[derive(Clone, Copy)]
pub(super) struct Served<'a> {
    pub tables: &'a [Table],
    /// The routed banks, then the chunk banks.
    pub banks: &'a [ExpertBank],
    routed: usize,
}

impl<'a> Served<'a> {
    pub fn new(checkpoint: &'a Checkpoint, config: &Config) -> Self {
        Self {
            tables: if config.rows.enabled { checkpoint.tables() } else { &[] },
            banks: if config.experts.is_some() { checkpoint.banks() } else { &[] },
            routed: checkpoint.expert_banks().len(),
        }
    }

    pub fn files(self) -> impl Iterator<Item = usize> {
        let planes = self.tables.iter().flat_map(|table| &table.planes);
        let shards = planes.flat_map(|plane| &plane.shards).map(|(_, extent)| extent);
        let experts = self.banks.iter().flat_map(ExpertBank::planes).flat_map(|plane| plane.extents());
        shards.chain(experts).map(|extent| extent.file)
    }

    pub fn file_on_each_drive(self, checkpoint: &Checkpoint) -> Vec<usize> {
        let mut drives = BTreeSet::new();
        self.files().filter(|&file| drives.insert(checkpoint.files()[file].device())).collect()
    }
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
}

impl Plan {
    pub fn new(
        served: Served<'_>,
        config: &Config,
        alignment: Alignment,
        slot_owner: SlotOwner,
        memory: &dyn HostMemory,
    ) -> Result<Self> {
        let tables = served.tables;
        let mut rows = RowPlan::new(tables, config, alignment)?;
        let experts = match &config.experts {
            Some(experts) if !served.banks.is_empty() => {
                ExpertPlan::new(served.banks, served.routed, experts, alignment)?
            }
            _ => ExpertPlan::default(),
        };

        let mut host = Ledger::default();
        let mut device = Ledger::default();
        let reads = config.pipeline.queues().reads * config.pipeline.replicas(Role::Reader);
        host.add("row staging", rows.batches.iter().map(|batch| batch.staging_bytes).sum());
        host.add("row lists", rows.batches.iter().map(|batch| batch.rows * Workspace::BYTES_PER_ROW).sum());
        host.add("row cache", rows.cache_bytes);
        let keep_alive_bytes = if config.io.keep_alive_ms > 0 { alignment.staging_unit() } else { 0 };
        host.add("reads in flight", reads * rows.sector_buffer_bytes + keep_alive_bytes);
        host.add("expert staging", experts.loads * experts.load_bytes);
        host.add("expert host cache", experts.cached * experts.load_bytes);
        host.add("routing history", experts.forecast.as_deref().map_or(0, Forecast::bytes));
        let slot_bytes = if slot_owner == SlotOwner::Engine { experts.slot_bytes } else { 0 };
        if config.device == Device::Host {
            host.add("expert slots", slot_bytes);
        } else {
            device.add("expert slots", slot_bytes);
            let uploaded = rows.batches.iter().filter(|batch| batch.pool != Urgency::Hint);
            device.add("row staging", uploaded.map(|batch| batch.staging_bytes).sum());
            device.add(
                "decoding tables",
                tables.iter().map(|table| size_of_val(table.codec.value_table())).sum(),
            );
        }

        // What is optional comes last, and gets the room that is left.
        let available = memory.available().map(Limit::share_of);
        let limits = [config.memory.host_budget, available.as_ref().map(|available| available.bytes)];
        let room = |host: &Ledger| {
            limits.into_iter().flatten().min().unwrap_or(u64::MAX).saturating_sub(host.total())
        };
        let mut for_planes = room(&host);
        if config.memory.host_budget.is_none() {
            for_planes = for_planes.min(UNBUDGETED_PLANE_BYTES);
        }
        rows.hold_small_planes(tables, for_planes as usize, alignment);
        let held = if config.backend == Backend::Pinned { "pinned tables" } else { "resident scales" };
        host.add(held, rows.fills(tables).map(|(_, bytes)| bytes).fold(0, usize::saturating_add));
        let scratch = rows.fills(tables).map(|(fill, bytes)| fill.scratch_bytes(bytes, alignment)).max();
        host.add("fill buffers", scratch.unwrap_or(0));
        if config.rows.cache_mib.is_none() && config.backend == Backend::Disk && !tables.is_empty() {
            rows.add_default_cache(room(&host) as usize);
            host.add("row cache", rows.cache_bytes);
        }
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

    pub fn describe(&self, served: Served<'_>, config: &Config) -> MemoryPlan {
        let arrays = self.experts.groups.iter().flat_map(|group| {
            group.array_bytes(served.banks).enumerate().map(|(plane, bytes)| SlotArray {
                layers: group.banks.iter().map(|&bank| served.banks[bank].layer()).collect(),
                chunk_experts: group.banks[0] >= served.routed,
                plane,
                slots: group.slots(),
                bytes,
                address: 0,
            })
        });
        MemoryPlan {
            host: self.host.items().to_vec(),
            device: self.device.items().to_vec(),
            usable_host_bytes: self.available.as_ref().map(|limit| limit.bytes),
            refusal: self.check_limits(config).err(),
            slot_arrays: arrays.collect(),
        }
    }
}
