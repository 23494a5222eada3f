//! Opens an engine: plans, admits, allocates, and starts the actors.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::plan::{Plan, Served};
use super::stores::Stores;
use super::{Engine, EngineInfo, MemoryPlan, OpenOptions};
use crate::actor::{
    Catalog, Counters, Credits, Decoder, Deduper, Hasher, KeepAlive, LeaseKeeper, MOST_GATES, MOST_HINTS,
    ReadLimits, Reader, Store, Uploader, Urgency, Workspace,
};
use crate::checkpoint::Checkpoint;
use crate::codec::{Dtype, Isa};
use crate::config::{Config, DirectIo, Pin, ReaderKind, Role};
use crate::device::Target;
use crate::error::{ErrorKind, Result, error};
use crate::io::plan::MergeLimits;
use crate::io::{Disk, Files, PreadPool, Ring};
use crate::memory::Buffer;
use crate::profile::Profiler;
use crate::runtime::numa::{Machine, block_device_path, node_of_device};
use crate::runtime::{Capacities, Crew, Router, Shift};
use crate::thread::prepare_thread;

pub(super) fn plan(checkpoint: &Checkpoint, config: &Config) -> Result<MemoryPlan> {
    config.validate()?;
    let served = Served::new(checkpoint, config);
    // The files on one drive share an alignment.
    let drives = served.file_on_each_drive(checkpoint);
    let open = |mode| Files::open(checkpoint, drives.iter().copied(), mode, &mut Vec::new());
    // What a model would need is worth knowing also where it cannot be served.
    let files = match open(config.io.direct) {
        Err(error) if error.kind() == ErrorKind::DirectIo => open(DirectIo::Off),
        opened => opened,
    };
    Ok(Plan::new(served, config, files?.widened_to(config.io.min_read as usize).alignment(), true)?
        .describe(served, config))
}

pub(super) fn open(checkpoint: &Checkpoint, config: &Config, mut options: OpenOptions<'_>) -> Result<Engine> {
    config.validate()?;
    let isa = Isa::select(config.rows.decoder)?;
    let served = Served::new(checkpoint, config);
    let mut warnings = Vec::new();
    let files = Files::open(checkpoint, served.files(), config.io.direct, &mut warnings)?
        .widened_to(config.io.min_read as usize);
    let plan = Plan::new(served, config, files.alignment(), options.slot_memory.is_none())?;
    plan.admit(config)?;
    let target = Target::open(config.device, options.cuda_context)?;
    if let Some(gpu) = target.gpu() {
        plan.admit_on(gpu)?;
    }

    let drive = served.files().next().map(|file| block_device_path(checkpoint.files()[file].device()));
    let nearest = target.sysfs_path().into_iter().chain(drive).find_map(|path| node_of_device(&path));
    let placement = Machine::detect().place(config.memory.numa_node, nearest)?;

    // Tables smaller than the cache are toys, which should not cost its memory.
    let table_bytes: u64 =
        served.tables.iter().map(|table| table.rows() * table.row_bytes(Dtype::Raw) as u64).sum();
    let populates = table_bytes > plan.rows.cache_bytes as u64;
    let mut stores = Stores { config, target: &target, placement: &placement, populates, warnings };
    let mut slot_arrays = plan.describe(served, config).slot_arrays;
    let store = stores.slots(served, &plan.experts, &mut slot_arrays, options.slot_memory.take())?;
    let resident = stores.resident(served.tables, &plan.rows, &files, &mut options)?;
    let catalog = Arc::new(Catalog {
        checkpoint: checkpoint.clone(),
        files,
        resident,
        counters: Counters::default(),
        profiler: Profiler::new(),
    });

    let capacities =
        Capacities { batches: plan.rows.batches.len(), loads: plan.experts.loads + plan.experts.cached };
    let router = Arc::new(Router::new(&config.pipeline, capacities)?);
    let mut workshop = Workshop { stores, catalog: &catalog, reader: config.io.reader };
    let actors = workshop.actors(served, &plan, store, &router, isa)?;
    let Workshop { reader, stores: Stores { mut warnings, .. }, .. } = workshop;
    let crew = Crew::start(&config.pipeline, actors, router, &placement, &mut warnings)?;

    warnings.extend(target.take_warnings());
    warnings.dedup();
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let info = EngineInfo {
        pipeline: config.pipeline.name().to_owned(),
        device: config.device,
        backend: config.backend,
        reader,
        direct_io: catalog.files.all_direct(),
        alignment: catalog.files.alignment().0,
        decoder: isa.kind(),
        numa_node: placement.node,
        host_bytes: plan.host.total(),
        device_bytes: plan.device.total(),
        cache_bytes: plan.rows.cache_bytes as u64,
        slot_arrays,
        warnings,
    };
    Ok(Engine {
        crew,
        catalog,
        config: config.clone(),
        experts: plan.experts,
        all_heads: OnceLock::new(),
        hints: Credits::new(MOST_HINTS),
        gates: Credits::new(MOST_GATES),
        info,
        target,
    })
}

/// Builds the actors.
struct Workshop<'a> {
    stores: Stores<'a>,
    catalog: &'a Arc<Catalog>,
    /// `Auto` until the first reader has settled it.
    reader: ReaderKind,
}

impl Workshop<'_> {
    fn actors(
        &mut self,
        served: Served<'_>,
        plan: &Plan,
        store: Store,
        router: &Router,
        isa: Isa,
    ) -> Result<Shift> {
        let (catalog, target, mut shift) = (self.catalog, self.stores.target, Shift::default());
        let mut workspaces = Vec::new();
        for batch in &plan.rows.batches {
            // A hint's rows go no further than the cache.
            let (staging, mirror) = match batch.class {
                Urgency::Hint => (Buffer::from_pages(self.stores.pages(batch.staging_bytes)?, None), None),
                _ => (
                    target.staging(self.stores.row_pages(batch.staging_bytes)?),
                    target.allocate_on_gpu(batch.staging_bytes)?,
                ),
            };
            workspaces.push(Workspace::new(batch.class, batch.tokens, batch.rows, staging, mirror));
        }
        shift.add(Role::Hasher, Hasher::new(catalog.clone(), workspaces), &router.hasher.replicas[0]);
        let cache = self.stores.row_cache(plan.rows.cache_bytes)?;
        let deduper = Deduper::new(catalog.clone(), cache, self.stores.config.rows.decode_tokens);
        shift.add(Role::Deduper, deduper, &router.deduper.replicas[0]);
        let keeper = LeaseKeeper::new(catalog.clone(), store, self.stores.shelf(&plan.experts)?);
        shift.add(Role::LeaseKeeper, keeper, &router.lease_keeper.replicas[0]);

        let mut keep_alive = self.keep_alive(served)?;
        for inbox in &router.reader.replicas {
            shift.add(Role::Reader, self.reader(plan.rows.sector_buffer_bytes, keep_alive.take())?, inbox);
        }
        for inbox in &router.decoder.replicas {
            shift.add(Role::Decoder, Decoder::new(catalog.clone(), isa), inbox);
        }
        let transfers = plan.rows.batches.len() + plan.experts.loads;
        let uploader = Uploader::new(catalog.clone(), target, transfers, served.tables)?;
        shift.add(Role::Uploader, uploader, &router.uploader.replicas[0]);
        Ok(shift)
    }

    fn keep_alive(&mut self, served: Served<'_>) -> Result<Option<KeepAlive>> {
        let interval = Duration::from_millis(self.stores.config.io.keep_alive_ms);
        if interval.is_zero() {
            return Ok(None);
        }
        let buffer = Buffer::from_pages(self.stores.pages(self.catalog.files.staging_unit())?, None);
        let checkpoint = &self.catalog.checkpoint;
        let drives = served
            .file_on_each_drive(checkpoint)
            .into_iter()
            .map(|file| (file, checkpoint.files()[file].size()));
        Ok(Some(KeepAlive::new(interval, drives.collect(), buffer)))
    }

    fn reader(&mut self, sector_buffer_bytes: usize, keep_alive: Option<KeepAlive>) -> Result<Reader> {
        let Config { io, pipeline, .. } = self.stores.config;
        let depth = pipeline.queues().reads;
        let mut memory = Buffer::from_pages(self.stores.row_pages(depth * sector_buffer_bytes)?, None);
        let sector_buffers = (0..depth).map(|_| memory.split_to(sector_buffer_bytes)).collect();
        let limits = ReadLimits {
            depth,
            merge: MergeLimits { max_read: io.max_row_read as usize, max_gap: io.max_row_gap as usize },
            expert_read: (io.expert_read as usize).next_multiple_of(self.catalog.files.staging_unit()),
            expert_window: (io.expert_window as usize).div_ceil(pipeline.replicas(Role::Reader)),
        };
        Ok(Reader::new(self.catalog.clone(), self.disk(depth)?, limits, sector_buffers, keep_alive))
    }

    fn disk(&mut self, depth: usize) -> Result<Box<dyn Disk>> {
        #[cfg(test)]
        if crate::sim::is_active() {
            return Ok(Box::new(crate::io::simulated::SimulatedDisk { depth, reads: Vec::new() }));
        }
        let io = &self.stores.config.io;
        if self.reader != ReaderKind::Pread {
            match Ring::new(depth) {
                Ok(ring) => {
                    self.reader = ReaderKind::IoUring;
                    return Ok(Box::new(ring));
                }
                Err(cause) if io.reader == ReaderKind::IoUring => {
                    return Err(error!(
                        Config,
                        "io.reader is \"io_uring\", which is missing or denied here: {cause}; use \"auto\" or \"pread\""
                    ));
                }
                Err(cause) => self.stores.warnings.push(format!(
                    "io_uring is missing or denied: {cause}; reading with pread threads instead"
                )),
            }
        }
        self.reader = ReaderKind::Pread;
        let placement = self.stores.placement.clone();
        let pin = move || {
            prepare_thread();
            if let Err(cause) = placement.pin_current_thread(Pin::Node, 0) {
                tracing::warn!("a pread thread is not pinned: {cause}");
            }
        };
        Ok(Box::new(PreadPool::new(depth, io.pread_threads, pin)?))
    }
}
