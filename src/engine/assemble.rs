//! Opens an engine: plans its memory, checks that the plan fits, allocates it, and starts the actors.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

use bytesize::ByteSize;
use crossbeam::queue::ArrayQueue;

use super::actor_builder::ActorBuilder;
use super::allocator::Allocator;
use super::disk_cache::{self, OpenedCache, UnstartedWriter};
use super::elastic::{Member, Membership};
use super::plan::{ExpertPlan, Plan, Served, SlotOwner};
use super::recorder::Recorder;
use super::resizer::Resizer;
use super::slots::{self, Slots};
use super::{Engine, EngineInfo, MemoryPlan, OpenOptions, Platform};
use crate::actor::{
    Counters, Credits, MAX_DIRECT_READS, MAX_GATES, MAX_HINTS, SharedState, SlotAccess, SlotSizes, SlotStore,
};
use crate::checkpoint::Checkpoint;
use crate::codec::Isa;
use crate::config::{Config, Device};
use crate::device::{DeviceContext, DeviceOptions};
use crate::download::refuse_unfinished;
use crate::error::{Result, ensure};
use crate::io::{ChangeCheck, Comparison, Files, find_mirrors};
use crate::memory::Buffer;
use crate::memory::populator::{Populator, Region};
use crate::profile::Profiler;
use crate::runtime::{ActorSet, Capacities, Executor, ExecutorOptions, Placement, Router};
use crate::sys::topology::{block_device_path, node_of_device};

pub(crate) fn plan(checkpoint: &Checkpoint, config: &Config, platform: &Platform) -> Result<MemoryPlan> {
    let (served, plan) = Plan::without_opening(checkpoint, config, platform)?;
    Ok(plan.describe(&served, config))
}

/// The slots that an engine would have, with no memory behind them.
#[allow(dead_code, reason = "only the tooling calls it")]
pub(crate) fn empty_slots(
    checkpoint: &Checkpoint,
    config: &Config,
    platform: &Platform,
) -> Result<SlotStore> {
    let (_, plan) = Plan::without_opening(checkpoint, config, platform)?;
    Ok(slots::store(&plan.experts, |group| {
        ((0..group.slots()).map(|_| Vec::new()).collect(), SlotAccess::Staged)
    }))
}

/// An engine that has all its memory and its actors, and is not running yet.
pub(crate) struct Assembly<'a> {
    slot_memory: Vec<Buffer>,
    untouched: Vec<Region>,
    /// What the slots start with, if they can be resized.
    first_slot_bytes: Option<u64>,
    recorder: Option<Recorder>,
    cache_writer: Option<UnstartedWriter>,
    // The actors unwind first, and the device is released last.
    pub actors: ActorSet,
    router: Arc<Router>,
    shared: Arc<SharedState>,
    experts: ExpertPlan,
    info: EngineInfo,
    placement: Placement,
    config: &'a Config,
    platform: &'a Platform,
    device: DeviceContext,
}

impl<'a> Assembly<'a> {
    pub fn new(
        checkpoint: &Checkpoint,
        config: &'a Config,
        mut options: OpenOptions<'_>,
        platform: &'a Platform,
    ) -> Result<Self> {
        config.validate()?;
        let isa = Isa::select(config.rows.decoder)?;
        let served = &Served::new(checkpoint, config)?;
        let mut warnings = checkpoint.warnings().to_vec();
        if config.io.check_download {
            for whole in refuse_unfinished(checkpoint, served.extents(), options.cancel)? {
                warnings.retain(|warning| !warning.starts_with(&whole.invalid("").to_string()));
            }
        }
        let Platform { storage, .. } = platform;
        let mirrors = find_mirrors(checkpoint, served.files(), config, &mut warnings)?;
        let mut files = Files::open(
            &**storage,
            checkpoint,
            served.files(),
            &mirrors,
            config.io.direct,
            storage.file_events(),
            &mut warnings,
        )?
        .widened_to(config.io.min_read as usize);
        let slot_owner =
            if options.slot_memory.is_some() { SlotOwner::Application } else { SlotOwner::Engine };
        let plan_for = |config| Plan::new(served, config, &files, slot_owner, &*platform.memory);
        let mut plan = plan_for(config)?;
        let can_resize = slot_owner == SlotOwner::Engine && config.device == Device::Host;
        let first_slot_bytes = can_resize.then_some(plan.experts.slot_bytes() as u64);
        let is_elastic = config.memory.elastic == Some(true);
        ensure!(
            can_resize || !is_elastic,
            Config,
            "memory.elastic is set, but only slots in the engine's own host memory can be resized"
        );
        let mut grown = config.clone();
        if let Some(ceiling) = config.memory.ceiling.filter(|_| is_elastic) {
            // Slots that are not in use take only addresses.
            grown.memory.total = Some(ceiling.most_bytes).max(config.memory.total);
            plan.experts.groups = plan_for(&grown)?.experts.groups;
        }
        plan.check_limits(config)?;
        let comparison = Comparison {
            checkpoint,
            files: &files,
            records: storage.mirror_records(),
            memory: &*platform.memory,
            // It ends before anything else is allocated.
            scratch_bytes: plan.host.total() as usize,
        };
        comparison.run(&mirrors, &mut |done, total| options.report_comparison(done, total), &mut warnings)?;
        let mut device = open_device(config, &options, platform)?;
        if let Some(accelerator) = device.accelerator() {
            plan.check_fits_on(&**accelerator)?;
        }
        let nearest = nearest_node(checkpoint, served, &device);
        let placement =
            Placement::choose(&platform.scheduler.cpus_by_node(), config.memory.numa_node, nearest)?;

        // Tables that are smaller than the cache would never fill it, so its pages are left untouched.
        let mut allocator = Allocator {
            config,
            memory: &*platform.memory,
            device: &mut device,
            placement: &placement,
            populates: served.table_bytes() > plan.rows.cache_bytes as u64,
            warnings: &mut warnings,
        };
        let MemoryPlan { mut slot_arrays, slot_pools, .. } = plan.describe(served, config);
        let supplied = options.slot_memory.take();
        let slots = Slots::new(
            &mut allocator,
            served.banks,
            &plan.experts,
            files.alignment(),
            &mut slot_arrays,
            supplied,
        )?;
        let resident = allocator.resident(served.tables, &plan.rows, &files, &mut options)?;
        let cache_plan = plan.rows.disk_cache.as_ref();
        let (cache_records, cache_index, cache_writer) =
            match disk_cache::open(cache_plan, checkpoint, &mut files, &mut allocator, platform)? {
                Some(OpenedCache { records, index, writer }) => (Some(records), Some(index), Some(writer)),
                None => (None, None, None),
            };
        let shared = Arc::new(SharedState {
            checkpoint: checkpoint.clone(),
            files,
            change_check: ChangeCheck::new(platform.clock.now()),
            resident,
            disk_cache: cache_records,
            slot_sizes: SlotSizes {
                wanted: ArrayQueue::new(1),
                in_use: plan.experts.groups.iter().map(|group| group.slots().into()).collect(),
                stripes: slots.stripes,
                memory: platform.memory.clone(),
            },
            counters: Counters::new(checkpoint.banks()),
            profiler: Profiler::new(platform.clock.clone()),
        });

        let capacities = Capacities {
            batches: plan.rows.batches.len(),
            loads: plan.experts.loads + plan.experts.cached + MAX_DIRECT_READS,
        };
        let router = Arc::new(Router::new(&config.pipeline, capacities, &*platform.scheduler)?);
        let mut builder = ActorBuilder {
            allocator,
            platform,
            shared: &shared,
            served,
            plan: &plan,
            reader: config.io.reader,
        };
        let actors = builder.build(slots.store, cache_index, &router, isa)?;
        let reader = builder.reader;
        let info = EngineInfo {
            pipeline: config.pipeline.name().to_owned(),
            device: config.device,
            backend: config.backend,
            reader,
            direct_io: shared.files.all_direct(),
            alignment: shared.files.alignment().0,
            decoder: isa.kind(),
            numa_node: placement.node,
            host_bytes: plan.host.total(),
            device_bytes: plan.device.total(),
            cache_bytes: plan.rows.cache_bytes as u64,
            slot_arrays,
            slot_pools,
            mirrors: Vec::new(),
            warnings,
        };
        // The adapter says how a whole process is divided.
        if config.memory.total.is_some() && config.memory.ceiling.is_none() {
            tracing::info!("{}", describe_choice(&info));
        }
        Ok(Self {
            slot_memory: slots.windows,
            untouched: slots.untouched,
            first_slot_bytes,
            recorder: recorder(served)?,
            cache_writer,
            actors,
            router,
            shared,
            experts: plan.experts,
            info,
            placement,
            config,
            platform,
            device,
        })
    }

    pub fn start(mut self) -> Result<Engine> {
        let options = ExecutorOptions {
            scheduler: self.platform.scheduler.clone(),
            clock: self.platform.clock.clone(),
            placement: self.placement,
            timeout: self.platform.timeouts.workers,
            // The caller's thread may be capturing a graph, which the uploader's calls to the driver would spoil.
            lends_actors: self.device.accelerator().is_none(),
        };
        let cache_thread = self.cache_writer.map(|writer| writer.start(self.platform)).transpose()?;
        let resizer = Arc::new(Resizer::new(self.experts.clone(), self.router.clone(), self.shared.clone()));
        let warnings = &mut self.info.warnings;
        let executor = Executor::start(&self.config.pipeline, self.actors, self.router, options, warnings)?;
        let mut seen = HashSet::new();
        warnings.retain(|warning| seen.insert(warning.clone()));
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        let memory = &self.config.memory;
        let is_elastic = memory.elastic == Some(true);
        let mut join = |first_bytes| {
            let windows = self.slot_memory.iter_mut().map(|window| window.split_to(0)).collect();
            Membership::new(Member::new(resizer.clone(), windows, memory.ceiling, is_elastic), first_bytes)
        };
        let is_governed = is_elastic || memory.ceiling.is_some();
        let membership = self.first_slot_bytes.filter(|_| is_governed).map(&mut join).transpose()?;
        executor.advance();
        // An inline pipeline has no threads.
        let populates = !executor.is_inline() && membership.is_none();
        let populator = if populates { Populator::start(self.untouched) } else { None };
        Ok(Engine {
            populator: Mutex::new(populator),
            membership: Mutex::new(membership),
            resizer,
            can_resize: self.first_slot_bytes.is_some(),
            recorder: self.recorder,
            slot_memory: self.slot_memory,
            executor,
            cache_thread,
            shared: self.shared,
            config: self.config.clone(),
            experts: self.experts,
            all_heads: OnceLock::new(),
            hints: Credits::new(MAX_HINTS),
            gates: Credits::new(MAX_GATES),
            info: self.info,
            memory: self.platform.memory.clone(),
            device: self.device,
        })
    }
}

fn recorder(served: &Served<'_>) -> Result<Option<Recorder>> {
    let path = served.experts.as_ref().and_then(|experts| experts.record.as_deref());
    let appends = served.experts.as_ref().is_some_and(|experts| experts.appends_to_record);
    let last_bank = served.bank_indices().filter(|&bank| bank < served.routed).last().unwrap_or(0);
    path.map(|path| Recorder::create(path, appends, &served.banks[..served.routed], last_bank)).transpose()
}

fn describe_choice(info: &EngineInfo) -> String {
    let slots: usize = info.slot_pools.iter().map(|pool| pool.slots).sum();
    let layers: usize = info.slot_pools.iter().map(|pool| pool.layers.len()).sum();
    let layout = info.slot_pools.first().map_or(String::new(), |pool| format!(" {}", pool.layout));
    format!(
        "using {}: {slots}{layout} slots for the experts of {layers} layers, and a row cache of {}",
        ByteSize(info.host_bytes + info.device_bytes),
        ByteSize(info.cache_bytes)
    )
}

fn open_device(config: &Config, options: &OpenOptions<'_>, platform: &Platform) -> Result<DeviceContext> {
    let device = config.device;
    let options =
        DeviceOptions { device, context: options.driver_context, timeout: platform.timeouts.device };
    Ok(DeviceContext::new(device, (platform.open_accelerator)(options)?))
}

/// The NUMA node of the accelerator or, failing that, of the first served file's drive.
fn nearest_node(checkpoint: &Checkpoint, served: &Served<'_>, device: &DeviceContext) -> Option<usize> {
    let drive = served.files().next().map(|file| block_device_path(checkpoint.files()[file].device()));
    device.sysfs_path().into_iter().chain(drive).find_map(|path| node_of_device(&path))
}
