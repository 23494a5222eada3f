//! Opens an engine: plans, admits, allocates, and starts the actors.

use std::sync::Arc;

use super::plan::{ExpertPlan, Plan, SLOT_ARRAY_ALIGNMENT, Served};
use super::{Engine, EngineInfo};
use crate::actor::{Catalog, Counters, Decoder, Deduper, Hasher, LeaseKeeper, Reader, Uploader, Workspace};
use crate::checkpoint::{Checkpoint, ExpertBank};
use crate::codec::Isa;
use crate::config::{Config, Pin, ReaderKind, Role};
use crate::device::Target;
use crate::error::{Result, error};
use crate::io::plan::MergeLimits;
use crate::io::{Disk, Files, PreadPool, Ring};
use crate::memory::budget::available_host_bytes;
use crate::memory::slots::{Planes, SlotTable};
use crate::memory::{Buffer, Pages};
use crate::runtime::numa::{Machine, Placement, block_device_path, node_of_device};
use crate::runtime::{Capacities, Crew, Router, Shift};

pub(super) fn open(checkpoint: &Checkpoint, config: &Config) -> Result<Engine> {
    config.validate()?;
    let isa = Isa::select(config.rows.decoder)?;
    let served = Served::new(checkpoint, config);
    let mut warnings = Vec::new();
    let files = Files::open(checkpoint, served.files(), config.io.direct, &mut warnings)?;
    let plan = Plan::new(served, config, &files)?;
    plan.host.admit("host", "memory.host_budget", config.memory.host_budget)?;
    plan.host.admit("host", "the available memory", available_host_bytes())?;
    plan.device.admit("device", "memory.device_budget", config.memory.device_budget)?;
    let target = Target::open(config.device)?;
    plan.device.admit("device", "the GPU's free memory", target.free_device_bytes()?)?;

    let drive = served.files().next().map(|file| block_device_path(checkpoint.files()[file].device()));
    let nearest = target.sysfs_path().into_iter().chain(drive).find_map(|path| node_of_device(&path));
    let placement = Machine::detect().place(config.memory.numa_node, nearest)?;

    let capacities = Capacities { batches: plan.batches.len(), loads: plan.experts.loads };
    let router = Arc::new(Router::new(&config.pipeline, capacities)?);
    let catalog = Arc::new(Catalog { checkpoint: checkpoint.clone(), files, counters: Counters::default() });
    let mut workshop = Workshop {
        config,
        catalog: &catalog,
        target: &target,
        placement: &placement,
        reader: config.io.reader,
        warnings,
    };
    let actors = workshop.actors(served, &plan, &router, isa)?;
    let Workshop { reader, mut warnings, .. } = workshop;
    let crew = Crew::start(&config.pipeline, actors, router, &placement, &mut warnings)?;

    warnings.dedup();
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let info = EngineInfo {
        pipeline: config.pipeline.name().to_owned(),
        device: config.device,
        reader,
        direct_io: catalog.files.all_direct(),
        alignment: catalog.files.alignment(),
        decoder: isa.kind(),
        numa_node: placement.node,
        host_bytes: plan.host.total(),
        device_bytes: plan.device.total(),
        warnings,
    };
    Ok(Engine { crew, catalog, config: config.clone(), slots: plan.experts.slots, info, target })
}

/// Builds the actors and the memory that they own.
struct Workshop<'a> {
    config: &'a Config,
    catalog: &'a Arc<Catalog>,
    target: &'a Target,
    placement: &'a Placement,
    /// `Auto` until the first reader has settled it.
    reader: ReaderKind,
    warnings: Vec<String>,
}

impl Workshop<'_> {
    fn actors(&mut self, served: Served<'_>, plan: &Plan, router: &Router, isa: Isa) -> Result<Shift> {
        let (catalog, mut shift) = (self.catalog, Shift::default());
        let mut workspaces = Vec::new();
        for batch in &plan.batches {
            let (staging, mirror) =
                (self.staging(batch.staging_bytes)?, self.target.allocate_on_gpu(batch.staging_bytes)?);
            workspaces.push(Workspace::new(batch.class, batch.tokens, batch.rows, staging, mirror));
        }
        shift.add(Role::Hasher, Hasher::new(catalog.clone(), workspaces), &router.hasher.replicas[0]);
        shift.add(Role::Deduper, Deduper::new(catalog.clone()), &router.deduper.replicas[0]);

        let slots = self.slot_tables(served.banks, &plan.experts)?;
        let staging =
            (0..plan.experts.loads).map(|_| self.staging(plan.experts.load_bytes)).collect::<Result<_>>()?;
        shift.add(
            Role::LeaseKeeper,
            LeaseKeeper::new(catalog.clone(), slots, staging),
            &router.lease_keeper.replicas[0],
        );

        for inbox in &router.reader.replicas {
            shift.add(Role::Reader, self.reader(plan.sector_buffer_bytes)?, inbox);
        }
        for inbox in &router.decoder.replicas {
            shift.add(Role::Decoder, Decoder::new(catalog.clone(), isa), inbox);
        }
        let transfers = plan.batches.len() + plan.experts.loads;
        let uploader = Uploader::new(catalog.clone(), self.target, transfers, served.tables)?;
        shift.add(Role::Uploader, uploader, &router.uploader.replicas[0]);
        Ok(shift)
    }

    fn pages(&mut self, len: usize) -> Result<Pages> {
        let (pages, node) = (Pages::new(len)?, self.placement.node);
        if self.placement.binds_memory
            && let Err(cause) = pages.prefer_node(node)
        {
            self.warnings.push(format!("memory is not bound to NUMA node {node}: {cause}"));
        }
        Ok(pages)
    }

    fn staging(&mut self, len: usize) -> Result<Buffer> {
        self.target.staging(self.pages(len)?)
    }

    /// Each plane of a layer gets one array, with slot `s` at `s` times the plane's bytes.
    fn slot_tables(&mut self, banks: &[ExpertBank], plan: &ExpertPlan) -> Result<Vec<SlotTable>> {
        if banks.is_empty() {
            return Ok(Vec::new());
        }
        let mut memory = match self.target.allocate_on_gpu(plan.slot_bytes)? {
            Some(memory) => memory,
            None => Buffer::from_pages(self.pages(plan.slot_bytes)?, None),
        };
        let tables = banks.iter().zip(&plan.slots).map(|(bank, &count)| {
            let mut slots: Vec<Planes> = (0..count).map(|_| Vec::new()).collect();
            for plane in bank.planes() {
                let mut array =
                    memory.split_to((count * plane.bytes()).next_multiple_of(SLOT_ARRAY_ALIGNMENT));
                slots.iter_mut().for_each(|slot| slot.push(array.split_to(plane.bytes())));
            }
            SlotTable::new(bank.experts(), slots)
        });
        Ok(tables.collect())
    }

    fn reader(&mut self, sector_buffer_bytes: usize) -> Result<Reader> {
        let (io, depth) = (&self.config.io, self.config.pipeline.queues().reads);
        let mut memory = Buffer::from_pages(self.pages(depth * sector_buffer_bytes)?, None);
        let sector_buffers = (0..depth).map(|_| memory.split_to(sector_buffer_bytes)).collect();
        let limits = MergeLimits { max_read: io.max_row_read as usize, max_gap: io.max_row_gap as usize };
        let expert_read = (io.expert_read as usize).next_multiple_of(self.catalog.files.staging_unit());
        Ok(Reader::new(self.catalog.clone(), self.disk(depth)?, depth, limits, expert_read, sector_buffers))
    }

    fn disk(&mut self, depth: usize) -> Result<Box<dyn Disk>> {
        if self.reader != ReaderKind::Pread {
            match Ring::new(depth) {
                Ok(ring) => {
                    self.reader = ReaderKind::IoUring;
                    return Ok(Box::new(ring));
                }
                Err(cause) if self.config.io.reader == ReaderKind::IoUring => {
                    return Err(error!(
                        Config,
                        "io.reader is \"io_uring\", which is missing or denied here: {cause}; use \"auto\" or \"pread\""
                    ));
                }
                Err(cause) => self.warnings.push(format!(
                    "io_uring is missing or denied: {cause}; reading with pread threads instead"
                )),
            }
        }
        self.reader = ReaderKind::Pread;
        let placement = self.placement.clone();
        let pin = move || {
            if let Err(cause) = placement.pin_current_thread(Pin::Node, 0) {
                tracing::warn!("a pread thread is not pinned: {cause}");
            }
        };
        Ok(Box::new(PreadPool::new(depth, self.config.io.pread_threads, pin)?))
    }
}
