//! Builds the six actors, each with the memory that the plan gives it.

use std::sync::Arc;
use std::time::Duration;

use super::Platform;
use super::allocator::Allocator;
use super::plan::{BatchPlan, Plan, Served};
use crate::actor::{
    CacheIndex, Decoder, Deduper, Hasher, KeepAlive, LeaseKeeper, ReadLimits, Reader, SharedState, SlotStore,
    Uploader, Urgency, Workspace,
};
use crate::codec::Isa;
use crate::config::{Config, ReaderKind, Role};
use crate::error::Result;
use crate::io::plan::MergeLimits;
use crate::io::{Disk, DiskOptions, OpenedDisk};
use crate::memory::Buffer;
use crate::runtime::{ActorSet, Router};

pub(super) struct ActorBuilder<'a> {
    pub allocator: Allocator<'a>,
    pub platform: &'a Platform,
    pub shared: &'a Arc<SharedState>,
    pub served: &'a Served<'a>,
    pub plan: &'a Plan,
    /// The configured kind at first, and then the kind that the readers got.
    pub reader: ReaderKind,
}

impl ActorBuilder<'_> {
    /// The actors are added in the direction of the flow, so that one pass over them takes work furthest.
    pub fn build(
        &mut self,
        slots: SlotStore,
        cache_index: Option<CacheIndex>,
        router: &Router,
        isa: Isa,
    ) -> Result<ActorSet> {
        let Self { shared, plan, .. } = *self;
        let mut actors = ActorSet::default();

        let workspaces = plan.rows.batches.iter().map(|batch| self.workspace(batch));
        let hasher = Hasher::new(shared.clone(), workspaces.collect::<Result<Vec<_>>>()?);
        actors.add(Role::Hasher, hasher, &router.hasher.replicas[0]);

        let cache = self.allocator.row_cache(plan.rows.cache_bytes)?;
        let deduper =
            Deduper::new(shared.clone(), cache, cache_index, self.allocator.config.rows.decode_tokens);
        actors.add(Role::Deduper, deduper, &router.deduper.replicas[0]);

        let keeper = LeaseKeeper::new(shared.clone(), slots, self.allocator.expert_staging(&plan.experts)?);
        actors.add(Role::LeaseKeeper, keeper, &router.lease_keeper.replicas[0]);

        // Only the first reader keeps the drives awake.
        let mut keep_alive = self.keep_alive()?;
        for inbox in &router.reader.replicas {
            actors.add(Role::Reader, self.reader(keep_alive.take())?, inbox);
        }

        for inbox in &router.decoder.replicas {
            actors.add(Role::Decoder, Decoder::new(shared.clone(), isa), inbox);
        }

        let transfers = plan.rows.batches.len() + plan.experts.loads;
        let copy_queue =
            self.allocator.device.copy_queue(transfers, self.served.tables, self.allocator.warnings)?;
        actors.add(Role::Uploader, Uploader::new(shared.clone(), copy_queue), &router.uploader.replicas[0]);
        Ok(actors)
    }

    fn workspace(&mut self, batch: &BatchPlan) -> Result<Box<Workspace>> {
        let BatchPlan { pool, tokens, rows, staging_bytes } = *batch;
        let allocator = &mut self.allocator;
        if pool == Urgency::Hint {
            // A hint's rows go no further than the cache, so the device needs no access to them.
            let staging = Buffer::from_pages(allocator.pages(staging_bytes)?, None);
            return Ok(Workspace::new(pool, tokens, rows, staging, None));
        }
        let pages = allocator.row_pages(staging_bytes)?;
        let staging = allocator.device.staging(pages, allocator.warnings);
        let device_staging = allocator.device.allocate_on_accelerator(staging_bytes)?;
        Ok(Workspace::new(pool, tokens, rows, staging, device_staging))
    }

    fn keep_alive(&mut self) -> Result<Option<KeepAlive>> {
        let interval = Duration::from_millis(self.allocator.config.io.keep_alive_ms);
        if interval.is_zero() {
            return Ok(None);
        }
        let buffer = Buffer::from_pages(self.allocator.pages(self.shared.files.staging_unit())?, None);
        let files = &self.shared.files;
        let mut drives: Vec<usize> = files.indices().chain(files.mirror_indices()).collect();
        drives.sort_by_key(|&file| files.get(file).drive);
        drives.dedup_by_key(|file| files.get(*file).drive);
        Ok(Some(KeepAlive::new(interval, drives, buffer, self.platform.clock.clone())))
    }

    fn reader(&mut self, keep_alive: Option<KeepAlive>) -> Result<Reader> {
        let Config { io, pipeline, .. } = self.allocator.config;
        let depth = pipeline.queues().reads;
        let buffer_bytes = self.plan.rows.sector_buffer_bytes;
        let reads = depth * self.shared.files.drives();
        let mut memory = Buffer::from_pages(self.allocator.row_pages(reads * buffer_bytes)?, None);
        let sector_buffers = (0..reads).map(|_| memory.split_to(buffer_bytes)).collect();
        let limits = ReadLimits {
            depth,
            merge: MergeLimits { max_read: io.max_row_read as usize, max_gap: io.max_row_gap as usize },
            expert_read: (io.expert_read as usize).next_multiple_of(self.shared.files.staging_unit()),
            expert_window: (io.expert_window as usize).div_ceil(pipeline.replicas(Role::Reader)),
        };
        let clock = self.platform.clock.clone();
        Ok(Reader::new(self.shared.clone(), self.disk(depth)?, limits, sector_buffers, keep_alive, clock))
    }

    fn disk(&mut self, depth: usize) -> Result<Box<dyn Disk>> {
        let io = &self.allocator.config.io;
        let options = DiskOptions {
            // Once one reader has fallen back to pread, the others do not try io_uring again.
            kind: if self.reader == ReaderKind::Pread { ReaderKind::Pread } else { io.reader },
            drives: self.shared.files.drives(),
            depth,
            pread_threads: io.pread_threads,
            affinity: self.allocator.placement.whole_node(),
            timeout: self.platform.timeouts.disk,
            clock: self.platform.clock.clone(),
        };
        let OpenedDisk { disk, kind, warning } = self.platform.storage.open_disk(&options)?;
        self.reader = kind;
        self.allocator.warnings.extend(warning);
        Ok(disk)
    }
}
