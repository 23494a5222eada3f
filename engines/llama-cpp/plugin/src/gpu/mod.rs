//! Served experts on llama.cpp's GPUs.
//!
//! A large batch is computed there whole, in [`prompt`]'s waves. The most used experts stay there, in [`hot`] slots, and
//! a small batch computes those there and the others on the CPU. If a GPU cannot do something, the CPU takes that
//! layer over.

mod compute;
mod hot;
mod prompt;
mod slots;
mod worker;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bytesize::{ByteSize, MIB};
use understage::unstable::monitor::Monitor;
use understage::unstable::{Tier, gpu_memory, speeds};
use understage::{Acquire, Engine, ExpertBank, ExpertConfig};

use crate::chain::batch::Batch;
use crate::host::gpu::{Gpu, GpuFailure};
use crate::models::Home;
use crate::{lock, measure, messages};
pub use compute::Request;
use hot::{HotSlots, Promoter};
use prompt::Banks;
use slots::{SlotShape, Slots};
use worker::Worker;

/// Hot slots are allocated after so many tokens. A server loads its projector and its draft model after a shorter warm-up.
const TOKENS_BEFORE_HOT_SLOTS: usize = 8;

/// How many models and contexts llama.cpp is making now. They have the first claim on the GPUs' memory.
static ALLOCATING: AtomicUsize = AtomicUsize::new(0);

/// No hot slots are allocated while `work` runs.
pub fn while_llama_allocates<T>(work: impl FnOnce() -> T) -> T {
    ALLOCATING.fetch_add(1, SeqCst);
    let outcome = work();
    ALLOCATING.fetch_sub(1, SeqCst);
    outcome
}

/// What a context asks of the GPUs.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// The most tokens in one pass.
    pub pass: usize,
    /// What it leaves of the memory figure.
    pub host_room: u64,
}

/// One model's use of the GPUs.
pub struct Gpus {
    engine: Arc<Engine>,
    monitor: Arc<Monitor>,
    /// By layer.
    homes: BTreeMap<u32, Home>,
    settings: ExpertConfig,
    demand: Mutex<Demand>,
    state: Mutex<State>,
}

/// All of it is given up when llama.cpp wants memory.
#[derive(Default)]
struct State {
    layers: BTreeMap<u32, Layer>,
    /// After the layers, so that it finds their slots gone, and ends at once.
    promoter: Option<Promoter>,
    devices: BTreeMap<Gpu, Device>,
    has_warned: bool,
}

/// The type and the shape of each of a chain's weights.
type Form = Vec<(c_int, [i64; 4])>;

struct Device {
    worker: Worker,
    /// The fewest tokens that are computed there whole.
    least_batch: usize,
    /// For each layer, once that has been decided.
    hot_slots: Option<usize>,
    /// Those that have passed their trial, each with whether that was for a large batch.
    proven: BTreeSet<(Form, bool)>,
}

#[derive(Default)]
struct Layer {
    tokens: usize,
    hot: Option<(Tier, Arc<HotSlots>)>,
    has_failed: bool,
}

impl Gpus {
    pub fn new(
        engine: Arc<Engine>,
        monitor: Arc<Monitor>,
        mut homes: BTreeMap<u32, Home>,
        settings: ExpertConfig,
    ) -> Self {
        homes.retain(|_, _| !settings.cpu_only);
        Self { engine, monitor, homes, settings, demand: Mutex::default(), state: Mutex::default() }
    }

    pub fn add_context(&self, demand: Demand) {
        let mut known = lock(&self.demand);
        *known = Demand { pass: known.pass.max(demand.pass), ..demand };
    }

    /// Frees all that it has on the GPUs. The next batches start afresh.
    pub fn give_up(&self) {
        *lock(&self.state) = State::default();
    }

    /// It says whether it has computed the batch. If not, the CPU must.
    ///
    /// # Safety
    ///
    /// As for [`Batch::read`].
    pub unsafe fn compute(&self, request: Request<'_, '_>) -> Result<bool> {
        let (batch, number) = (request.batch, request.batch.chain.layer);
        let Some(&home) = self.homes.get(&number) else { return Ok(false) };
        if batch.chain.sum.is_none() || !batch.pairs_of(Acquire::NONE).is_empty() {
            return Ok(false);
        }
        let state = &mut *lock(&self.state);
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.try_compute(state, home, request) };
        state.devices.values_mut().for_each(|device| device.worker.stream.wait());
        match outcome {
            Err(failure) if failure.is::<GpuFailure>() => {
                state.layers.insert(number, Layer { has_failed: true, ..Layer::default() });
                if !std::mem::replace(&mut state.has_warned, true) {
                    let gpu = home.gpu;
                    messages::say(format_args!(
                        "warning: the CPU takes over some experts from {gpu}, because {failure}"
                    ));
                }
                Ok(false)
            }
            outcome => outcome,
        }
    }

    /// # Safety
    ///
    /// As for [`Batch::read`], and the GPU is idle. The caller waits for it afterwards.
    unsafe fn try_compute(
        &self,
        state: &mut State,
        home: Home,
        mut request: Request<'_, '_>,
    ) -> Result<bool> {
        let batch = request.batch;
        let layer = state.layers.entry(batch.chain.layer).or_default();
        layer.tokens = layer.tokens.saturating_add(batch.tokens());
        let keeps_experts =
            home.has_layer && !home.gpu.is_integrated() && layer.tokens >= TOKENS_BEFORE_HOT_SLOTS;
        let may_be_large =
            batch.tokens() >= self.settings.gpu_min_tokens.unwrap_or(speeds::LEAST_GPU_BATCH as usize);
        if layer.has_failed || !keeps_experts && !may_be_large {
            return Ok(false);
        }
        let bank =
            self.banks().find(|bank| bank.layer() == batch.chain.layer).context("a layer has no experts")?;
        let banks = Banks::new(bank, self.engine.info().slot_arrays.is_empty());
        let device = match state.devices.entry(home.gpu) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.open(home.gpu, bank, batch.top_k())?),
        };
        if keeps_experts && layer.hot.is_none() && ALLOCATING.load(SeqCst) == 0 {
            let count =
                *device.hot_slots.get_or_insert_with(|| self.count_hot_slots(&device.worker, batch, &banks));
            let count = count.min(bank.experts() as usize);
            if count > 0 {
                let slots = Slots::new(home.gpu, &banks.shape, count)?;
                let slots = HotSlots::new(bank.layer(), slots, count, self.monitor.clone());
                layer.hot = Some((Tier::new(bank.experts(), count), Arc::new(slots)));
            }
        }
        let is_whole = batch.tokens() >= device.least_batch;
        if !is_whole && layer.hot.is_none() {
            return Ok(false);
        }
        let form =
            (batch.chain.weights().map(|weights| (weights.element_type, weights.shape)).collect(), is_whole);
        if !device.proven.contains(&form) {
            // SAFETY: the caller's promise.
            unsafe { request.trial(&mut device.worker, &banks, &self.engine) }?;
            device.proven.insert(form);
        }

        let Some((tier, slots)) = &mut layer.hot else {
            // SAFETY: the caller's promise.
            return unsafe { request.all_on_gpu(&mut device.worker, &banks, None) }.map(|()| true);
        };
        let step = tier.step(&batch.ids, batch.top_k(), is_whole);
        // SAFETY: the caller's promise. Both end with the GPU idle, if they succeed.
        unsafe {
            if is_whole {
                request.all_on_gpu(&mut device.worker, &banks, Some((slots, &step.active)))?;
            } else {
                request.on_both(&mut device.worker, slots, &step.active, &self.engine)?;
            }
            if let Some(placed) = step.promotion.filter(|&placed| !slots.promise(placed)) {
                let promoter =
                    state.promoter.take().map_or_else(|| Promoter::start(self.engine.clone()), Ok)?;
                state.promoter.insert(promoter).send(slots, placed);
            }
        }
        Ok(true)
    }

    fn banks(&self) -> impl Iterator<Item = &ExpertBank> {
        self.engine.checkpoint().expert_banks().iter()
    }

    fn open(&self, gpu: Gpu, bank: &ExpertBank, top_k: usize) -> Result<Device> {
        let least_batch = self.settings.gpu_min_tokens.unwrap_or_else(|| {
            // An integrated GPU's copy, if it needs one, is as fast as the CPU's own reading of the weights.
            let uploading = if gpu.is_integrated() { None } else { measure::uploading(gpu) };
            let sparsity = u64::from(bank.experts()) / top_k as u64;
            speeds::least_gpu_batch(sparsity, uploading.and_then(|_| measure::cpu_computing()), uploading)
                as usize
        });
        messages::say_once(format_args!("{gpu} computes the experts of batches from {least_batch} tokens"));
        Ok(Device { worker: Worker::new(gpu)?, least_batch, hot_slots: None, proven: BTreeSet::new() })
    }

    /// For each of the layers on a GPU.
    fn count_hot_slots(&self, worker: &Worker, batch: &Batch<'_>, banks: &Banks) -> usize {
        let (gpu, demand) = (worker.gpu, *lock(&self.demand));
        let bytes = self.settings.gpu_cache_mib.map(|mib| mib * MIB).unwrap_or_else(|| {
            let for_prompts = prompt::working_bytes(batch, demand.pass, banks).saturating_sub(worker.bytes());
            let host_room = gpu.is_software().then_some(demand.host_room);
            gpu_memory::for_hot_experts(gpu.free_bytes(), for_prompts as u64, host_room)
        });
        let is_there = |bank: &&ExpertBank| {
            self.homes.get(&bank.layer()).is_some_and(|home| home.gpu == gpu && home.has_layer)
        };
        let sizes = || {
            self.banks()
                .filter(is_there)
                .map(|bank| (SlotShape::of(bank).bytes as u64, u64::from(bank.experts())))
        };
        let count = bytes / sizes().map(|(bytes, _)| bytes).sum::<u64>();
        let [held, all] = [count, u64::MAX]
            .map(|most| sizes().map(|(bytes, experts)| bytes * experts.min(most)).sum::<u64>());
        if count > 0 {
            let share = 100 * held / all;
            messages::say(format_args!(
                "{gpu} has room for {share}% of its layers' experts ({})",
                ByteSize(held)
            ));
        }
        count as usize
    }
}
