//! Adds up what rows and experts need, and divides between them the memory that the settings leave open.

use bytesize::{ByteSize, GIB, MIB};

use super::{DiskCachePlan, ExpertPlan, RowPlan, Served, SlotGroup, SlotOwner};
use crate::actor::{Urgency, Workspace};
use crate::config::{Backend, Config, Device, Role};
use crate::error::{Result, ensure};
use crate::io::Alignment;
use crate::memory::budget::{Ledger, Limit};
use crate::memory::row_cache::RowCache;
use crate::policy::Forecast;

/// What small planes may take when no budget says how much there is to spend.
const UNBUDGETED_PLANE_BYTES: u64 = 64 << 20;
const DEFAULT_ROW_CACHE_BYTES: u64 = 256 << 20;
/// Beside experts that could use it too, the row cache gets one byte in this many, up to its default size. A
/// token's rows are a few small reads, whereas its experts are hundreds of megabytes.
const ROW_CACHE_SHARE: u64 = 32;

/// What a plan is made for.
pub(super) struct Planner<'a> {
    pub served: &'a Served<'a>,
    pub config: &'a Config,
    pub alignment: Alignment,
    pub slot_owner: SlotOwner,
}

/// A plan's memory by purpose.
pub(super) struct Ledgers {
    pub host: Ledger,
    pub device: Ledger,
    /// The slots that the application allocates.
    supplied: u64,
}

impl Ledgers {
    /// What counts against `memory.total`.
    fn total(&self) -> u64 {
        self.host.total().saturating_add(self.device.total()).saturating_add(self.supplied)
    }
}

impl Planner<'_> {
    pub fn ledgers(&self, rows: &RowPlan, experts: &ExpertPlan) -> Ledgers {
        let Self { config, alignment, .. } = *self;
        let tables = self.served.tables;
        let mut host = Ledger::default();
        let mut device = Ledger::default();
        let reads = config.pipeline.queues().reads * config.pipeline.replicas(Role::Reader);
        host.add("row staging", rows.batches.iter().map(|batch| batch.staging_bytes).sum());
        host.add("row lists", rows.batches.iter().map(|batch| batch.rows * Workspace::BYTES_PER_ROW).sum());
        host.add("row cache", rows.cache_bytes);
        host.add("disk cache index", rows.disk_cache.as_ref().map_or(0, DiskCachePlan::host_bytes));
        let keep_alive_bytes = if config.io.keep_alive_ms > 0 { alignment.staging_unit() } else { 0 };
        host.add("reads in flight", reads * rows.sector_buffer_bytes + keep_alive_bytes);
        host.add("expert staging", experts.staging_bytes());
        host.add("expert host cache", experts.cached * experts.load_bytes);
        host.add("routing history", experts.forecast.as_deref().map_or(0, Forecast::bytes));
        if config.memory.total.is_some() {
            host.add("slot bookkeeping", experts.groups.iter().map(SlotGroup::bookkeeping_bytes).sum());
        }
        let supplied = if self.slot_owner == SlotOwner::Engine { 0 } else { experts.slot_bytes() };
        if config.device == Device::Host {
            host.add("expert slots", experts.slot_bytes() - supplied);
        } else {
            device.add("expert slots", experts.slot_bytes() - supplied);
            let uploaded = rows.batches.iter().filter(|batch| batch.pool != Urgency::Hint);
            device.add("row staging", uploaded.map(|batch| batch.staging_bytes).sum());
            device.add(
                "decoding tables",
                tables.iter().map(|table| size_of_val(table.codec.value_table())).sum(),
            );
        }
        let held = if config.backend == Backend::Pinned { "pinned tables" } else { "resident scales" };
        host.add(held, rows.fills(tables).map(|(_, bytes)| bytes).fold(0, usize::saturating_add));
        let scratch = rows.fills(tables).map(|(fill, bytes)| fill.scratch_bytes(bytes, alignment)).max();
        host.add("fill buffers", scratch.unwrap_or(0));
        Ledgers { host, device, supplied: supplied as u64 }
    }

    fn chooses_row_cache(&self) -> bool {
        let config = self.config;
        config.rows.cache_mib.is_none() && config.backend == Backend::Disk && !self.served.tables.is_empty()
    }

    /// A cache that is larger than the tables would never fill.
    fn max_row_cache_bytes(&self) -> u64 {
        match self.config.memory.total {
            Some(_) => self.served.table_bytes().clamp(RowCache::MIN_BYTES as u64, RowCache::MAX_BYTES),
            None => DEFAULT_ROW_CACHE_BYTES,
        }
    }

    /// Refuses a `memory.total` that the smallest plan does not fit, and otherwise gives the experts their share.
    pub fn grow_experts(&self, rows: &RowPlan, experts: &mut ExpertPlan) -> Result<()> {
        let memory = &self.config.memory;
        let Some(total) = memory.total else {
            self.served.experts.iter().for_each(|config| experts.grow(config, |_| true));
            return Ok(());
        };
        let smallest = self.ledgers(rows, experts);
        ensure!(
            smallest.total() <= total,
            Capacity,
            "memory is {}, expected at least {} for this model with these settings ({})",
            ByteSize(total),
            rounded_up(smallest.total()),
            [&smallest.host, &smallest.device].map(Ledger::describe).concat().join(", ")
        );
        let share = ((total - smallest.total()) / ROW_CACHE_SHARE).min(DEFAULT_ROW_CACHE_BYTES);
        let for_rows = if self.chooses_row_cache() { share.min(self.max_row_cache_bytes()) } else { 0 };
        // The slots do not depend on who allocates them, so that an application can size its own from a plan.
        let planner = Planner { slot_owner: SlotOwner::Engine, ..*self };
        let fits = |experts: &ExpertPlan| {
            let ledgers = planner.ledgers(rows, experts);
            ledgers.total() <= total - for_rows
                && memory.host_budget.is_none_or(|budget| ledgers.host.total() <= budget)
                && memory.device_budget.is_none_or(|budget| ledgers.device.total() <= budget)
        };
        self.served.experts.iter().for_each(|config| experts.grow(config, fits));
        Ok(())
    }

    /// Gives what is left of the host's memory to the small planes, and then to the row cache.
    pub fn grow_rows(&self, rows: &mut RowPlan, experts: &ExpertPlan, available: Option<&Limit>) {
        let memory = &self.config.memory;
        let room = |rows: &RowPlan| {
            let ledgers = self.ledgers(rows, experts);
            let host_limits = [memory.host_budget, available.map(|limit| limit.bytes)].into_iter().flatten();
            let on_host = host_limits.map(|limit| limit.saturating_sub(ledgers.host.total()));
            on_host
                .chain(memory.total.map(|total| total.saturating_sub(ledgers.total())))
                .min()
                .unwrap_or(u64::MAX)
        };
        let mut for_planes = room(rows);
        if memory.host_budget.is_none() && memory.total.is_none() {
            for_planes = for_planes.min(UNBUDGETED_PLANE_BYTES);
        }
        rows.hold_small_planes(self.served.tables, for_planes as usize, self.alignment);
        let for_cache = room(rows).min(self.max_row_cache_bytes()) as usize;
        if self.chooses_row_cache() && for_cache >= RowCache::MIN_BYTES {
            rows.cache_bytes = for_cache;
        }
    }
}

/// A size that is enough for `bytes`, as a person would type it.
fn rounded_up(bytes: u64) -> String {
    if bytes <= 10 * GIB {
        format!("{} MiB", bytes.div_ceil(MIB))
    } else {
        format!("{:.1} GiB", (bytes as f64 / GIB as f64 * 10.0).ceil() / 10.0)
    }
}
