//! Adds up what rows and experts need, and divides between them the memory that the settings leave open.

use super::budget::Need;
use super::shares::{self, DEFAULT_ROW_CACHE_BYTES, DEFAULT_SCALE_BYTES};
use super::{DiskCachePlan, ExpertPlan, RowPlan, Served, SlotGroup, SlotOwner};
use crate::actor::{Urgency, Workspace};
use crate::config::{Backend, Config, Device, Role};
use crate::error::Result;
use crate::io::Alignment;
use crate::memory::budget::{Ledger, Limit};
use crate::memory::row_cache::RowCache;
use crate::policy::Forecast;

/// What a plan is made for.
pub(super) struct Planner<'a> {
    pub served: &'a Served<'a>,
    pub config: &'a Config,
    pub alignment: Alignment,
    pub drives: usize,
    pub slot_owner: SlotOwner,
}

/// The most that a plan may take. Where the settings give no figure, the defaults are such limits too.
struct Limits {
    total: u64,
    host: u64,
    device: u64,
    scales: u64,
    row_cache: u64,
}

impl Limits {
    fn new(served: &Served<'_>, config: &Config) -> Self {
        let memory = &config.memory;
        // A cache that is larger than the tables would never fill.
        let whole_tables = served.table_bytes().clamp(RowCache::MIN_BYTES as u64, RowCache::MAX_BYTES);
        Self {
            total: memory.total.unwrap_or(u64::MAX),
            host: memory.host_budget.unwrap_or(u64::MAX),
            device: memory.device_budget.unwrap_or(u64::MAX),
            scales: memory.total.or(memory.host_budget).unwrap_or(DEFAULT_SCALE_BYTES),
            row_cache: if memory.total.is_some() { whole_tables } else { DEFAULT_ROW_CACHE_BYTES },
        }
    }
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
        let reads = config.pipeline.queues().reads * config.pipeline.replicas(Role::Reader) * self.drives;
        host.add("row staging", rows.batches.iter().map(|batch| batch.staging_bytes).sum());
        host.add("row lists", rows.batches.iter().map(|batch| batch.rows * Workspace::BYTES_PER_ROW).sum());
        host.add("row cache", rows.cache_bytes);
        host.add("disk cache index", rows.disk_cache.as_ref().map_or(0, DiskCachePlan::host_bytes));
        let keep_alive_bytes = if config.io.keep_alive_ms > 0 { alignment.staging_unit() } else { 0 };
        host.add("reads in flight", reads * rows.sector_buffer_bytes + keep_alive_bytes);
        host.add("expert staging", experts.staging_bytes());
        host.add("expert host cache", experts.cached * experts.load_bytes);
        host.add("routing history", experts.forecast.as_deref().map_or(0, Forecast::bytes));
        host.add("slot bookkeeping", experts.groups.iter().map(SlotGroup::bookkeeping_bytes).sum());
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

    /// Grows the smallest plan into the memory that the settings leave open: first the experts, then the tables'
    /// scales, then the row cache. It refuses a `memory.total` that the smallest plan does not fit.
    pub fn grow(
        &self,
        rows: &mut RowPlan,
        experts: &mut ExpertPlan,
        available: Option<&Limit>,
    ) -> Result<Need> {
        let limits = Limits::new(self.served, self.config);
        let smallest = self.ledgers(rows, experts);
        let parts = [&smallest.host, &smallest.device].map(Ledger::describe).concat();
        let need = Need::new(self.served, smallest.total(), parts);
        let row_cache_limit = if self.chooses_row_cache() { limits.row_cache } else { 0 };

        let for_experts = limits.total - shares::for_rows(need.left_of(limits.total)?).min(row_cache_limit);
        // The slots do not depend on who allocates them, so that an application can size its own from a plan.
        let as_owner = Planner { slot_owner: SlotOwner::Engine, ..*self };
        let fits = |experts: &ExpertPlan| {
            let ledgers = as_owner.ledgers(rows, experts);
            ledgers.total() <= for_experts
                && ledgers.host.total() <= limits.host
                && ledgers.device.total() <= limits.device
        };
        self.served.experts.iter().for_each(|config| experts.grow(config, self.served.banks, fits));

        let host_limit = available.map_or(limits.host, |available| available.bytes.min(limits.host));
        let room = |rows: &RowPlan| {
            let ledgers = self.ledgers(rows, experts);
            host_limit.saturating_sub(ledgers.host.total()).min(limits.total.saturating_sub(ledgers.total()))
        };
        rows.hold_small_planes(self.served.tables, room(rows).min(limits.scales) as usize, self.alignment);
        let for_cache = room(rows).min(row_cache_limit) as usize;
        if for_cache >= RowCache::MIN_BYTES {
            rows.cache_bytes = for_cache;
        }
        Ok(need)
    }
}
