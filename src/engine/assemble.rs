//! Opens an engine: plans, admits, allocates, and starts the actors.

use std::sync::Arc;

use super::plan::{Plan, Served};
use super::stores::Stores;
use super::{Engine, EngineInfo, MemoryPlan, OpenOptions};
use crate::actor::{
    Catalog, Counters, Decoder, Deduper, Hasher, HintCredits, LeaseKeeper, ReadLimits, Reader, Store,
    Uploader, Workspace,
};
use crate::checkpoint::Checkpoint;
use crate::codec::Isa;
use crate::config::{Config, DirectIo, Pin, ReaderKind, Role};
use crate::device::Target;
use crate::error::{ErrorKind, Result, error};
use crate::io::plan::MergeLimits;
use crate::io::{Disk, Files, PreadPool, Ring};
use crate::memory::Buffer;
use crate::memory::budget::Limit;
use crate::runtime::numa::{Machine, block_device_path, node_of_device};
use crate::runtime::{Capacities, Crew, Router, Shift};

pub(super) fn plan(checkpoint: &Checkpoint, config: &Config) -> Result<MemoryPlan> {
    config.validate()?;
    let served = Served::new(checkpoint, config);
    let open = |mode| Files::open(checkpoint, served.files(), mode, &mut Vec::new());
    // What a model would need is worth knowing also where it cannot be served.
    let files = match open(config.io.direct) {
        Err(error) if error.kind() == ErrorKind::DirectIo => open(DirectIo::Off),
        opened => opened,
    };
    Ok(Plan::new(served, config, files?.alignment(), true)?.describe(served, config))
}

pub(super) fn open(checkpoint: &Checkpoint, config: &Config, mut options: OpenOptions<'_>) -> Result<Engine> {
    config.validate()?;
    let isa = Isa::select(config.rows.decoder)?;
    let served = Served::new(checkpoint, config);
    let mut warnings = Vec::new();
    let files = Files::open(checkpoint, served.files(), config.io.direct, &mut warnings)?;
    let plan = Plan::new(served, config, files.alignment(), options.slot_memory.is_none())?;
    plan.admit(config)?;
    let target = Target::open(config.device)?;
    plan.device
        .admit("device", Limit::named("the GPU's free memory", target.free_device_bytes()?).as_ref())?;

    let drive = served.files().next().map(|file| block_device_path(checkpoint.files()[file].device()));
    let nearest = target.sysfs_path().into_iter().chain(drive).find_map(|path| node_of_device(&path));
    let placement = Machine::detect().place(config.memory.numa_node, nearest)?;

    let mut stores = Stores { config, target: &target, placement: &placement, warnings };
    let mut slot_arrays = plan.describe(served, config).slot_arrays;
    let store = stores.slots(served, &plan.experts, &mut slot_arrays, options.slot_memory.take())?;
    let resident = stores.resident(served.tables, &plan.rows, &files, &mut options)?;
    let catalog =
        Arc::new(Catalog { checkpoint: checkpoint.clone(), files, resident, counters: Counters::default() });

    let capacities =
        Capacities { batches: plan.rows.batches.len(), loads: plan.experts.loads + plan.experts.cached };
    let router = Arc::new(Router::new(&config.pipeline, capacities)?);
    let mut workshop = Workshop { stores, catalog: &catalog, reader: config.io.reader };
    let actors = workshop.actors(served, &plan, store, &router, isa)?;
    let Workshop { reader, stores: Stores { mut warnings, .. }, .. } = workshop;
    let crew = Crew::start(&config.pipeline, actors, router, &placement, &mut warnings)?;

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
        slot_arrays,
        warnings,
    };
    let hints = HintCredits::new();
    Ok(Engine { crew, catalog, config: config.clone(), experts: plan.experts, hints, info, target })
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
            let (staging, mirror) =
                (self.stores.staging(batch.staging_bytes)?, target.allocate_on_gpu(batch.staging_bytes)?);
            workspaces.push(Workspace::new(batch.class, batch.tokens, batch.rows, staging, mirror));
        }
        shift.add(Role::Hasher, Hasher::new(catalog.clone(), workspaces), &router.hasher.replicas[0]);
        shift.add(Role::Deduper, Deduper::new(catalog.clone()), &router.deduper.replicas[0]);
        let keeper = LeaseKeeper::new(catalog.clone(), store, self.stores.shelf(&plan.experts)?);
        shift.add(Role::LeaseKeeper, keeper, &router.lease_keeper.replicas[0]);

        for inbox in &router.reader.replicas {
            shift.add(Role::Reader, self.reader(plan.rows.sector_buffer_bytes)?, inbox);
        }
        for inbox in &router.decoder.replicas {
            shift.add(Role::Decoder, Decoder::new(catalog.clone(), isa), inbox);
        }
        let transfers = plan.rows.batches.len() + plan.experts.loads;
        let uploader = Uploader::new(catalog.clone(), target, transfers, served.tables)?;
        shift.add(Role::Uploader, uploader, &router.uploader.replicas[0]);
        Ok(shift)
    }

    fn reader(&mut self, sector_buffer_bytes: usize) -> Result<Reader> {
        let Config { io, pipeline, .. } = self.stores.config;
        let depth = pipeline.queues().reads;
        let mut memory = Buffer::from_pages(self.stores.pages(depth * sector_buffer_bytes)?, None);
        let sector_buffers = (0..depth).map(|_| memory.split_to(sector_buffer_bytes)).collect();
        let limits = ReadLimits {
            depth,
            merge: MergeLimits { max_read: io.max_row_read as usize, max_gap: io.max_row_gap as usize },
            expert_read: (io.expert_read as usize).next_multiple_of(self.catalog.files.staging_unit()),
            expert_window: (io.expert_window as usize).div_ceil(pipeline.replicas(Role::Reader)),
        };
        Ok(Reader::new(self.catalog.clone(), self.disk(depth)?, limits, sector_buffers))
    }

    fn disk(&mut self, depth: usize) -> Result<Box<dyn Disk>> {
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
            if let Err(cause) = placement.pin_current_thread(Pin::Node, 0) {
                tracing::warn!("a pread thread is not pinned: {cause}");
            }
        };
        Ok(Box::new(PreadPool::new(depth, io.pread_threads, pin)?))
    }
}
