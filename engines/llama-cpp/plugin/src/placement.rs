//! Decides whether a model's experts, and its table, are served or left to llama.cpp.
//!
//! Each is left if it fits. With no GPU that is known before the load. With one, it may depend on what llama.cpp puts
//! there, which shows only as it offers each weight to the devices.

use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;
use understage::unstable::sys::process::is_confined;
use understage::unstable::{Footprint, GgufOutline};

use crate::host::gpu::Gpu;
use crate::host::options::{
    CONTEXT, DEFAULT_LEAST_CONTEXT, DEFAULT_PASS, LEAST_CONTEXT, Options, PASS, Program,
};
use crate::models::Name;
use crate::settings::Settings;

/// About what a GPU needs for its working buffers. If that makes a model seem too large, the load will show otherwise.
const GPU_WORKING_BYTES: u64 = 512 << 20;

/// Something for each of the two kinds of weight that can be served.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Kinds<T> {
    pub experts: T,
    pub table: T,
}

impl<T> Kinds<T> {
    pub fn of(&mut self, name: &Name) -> &mut T {
        if matches!(name, Name::Table) { &mut self.table } else { &mut self.experts }
    }
}

impl Kinds<bool> {
    pub fn any(self) -> bool {
        self.experts || self.table
    }
}

/// The bytes of a model's weights.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sizes {
    pub servable: Kinds<u64>,
    pub dense: u64,
    layers: u64,
}

impl Sizes {
    pub fn of(outline: &GgufOutline, settings: &Settings) -> Self {
        let mut sizes = Self::default();
        for (name, (_, place)) in &outline.tensors {
            let servable = Name::parse(name).filter(|name| settings.serves(name.layer()));
            *servable.map_or(&mut sizes.dense, |name| sizes.servable.of(&name)) += place.end - place.start;
            let layer =
                name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
            sizes.layers = sizes.layers.max(layer.map_or(0, |layer| u64::from(layer) + 1));
        }
        sizes
    }

    pub fn total(&self) -> u64 {
        self.dense + self.servable.experts + self.servable.table
    }
}

#[derive(Clone, Default)]
pub struct Placement {
    pub settings: Arc<Settings>,
    pub sizes: Sizes,
    /// What is taken when the loader offers it.
    pub takes: Kinds<bool>,
    /// Whether a GPU is kept from taking the experts, because it would run out, or has a better use for the room.
    pub keeps_experts_off_gpu: bool,
    /// Whether what is taken goes back if it fits after all.
    is_provisional: bool,
    /// What llama.cpp alone would take for its context, and for a batch.
    context_bytes: u64,
}

impl Placement {
    pub fn everything() -> Self {
        Self { takes: Kinds { experts: true, table: true }, ..Self::default() }
    }

    /// `gpus` gives the free memory of each, and whether that is its own. It is asked only if the host's is not enough.
    pub fn new(
        outline: &GgufOutline,
        settings: Arc<Settings>,
        options: &Options,
        is_forced: bool,
        gpus: impl FnOnce() -> Vec<(u64, bool)>,
    ) -> Self {
        let sizes = Sizes::of(outline, &settings);
        let is_forced = is_forced || settings.is_forced();
        // llama.cpp fits its context to the whole machine, or to the GPUs. It knows of no figure, and of no cgroup.
        let is_machine_the_limit = settings.config.memory.total.is_none() && !is_confined();
        let mut own = Self { settings, sizes, ..Self::default() };
        own.context_bytes = context_bytes(outline, options, is_machine_the_limit);
        own.takes = own.too_large(sizes, is_forced, 0);
        let layers_share =
            options.gpu_layers().map_or(1.0, |layers| (layers as f64 / sizes.layers.max(1) as f64).min(1.0));
        let gpus = if own.takes.any() && layers_share > 0.0 { gpus() } else { Vec::new() };
        if gpus.is_empty() {
            return own;
        }

        own.context_bytes = context_bytes(outline, options, true);
        let usable =
            |&(free, _): &(u64, bool)| free.saturating_sub(options.fit_margin_bytes() + GPU_WORKING_BYTES);
        if options.fits_layers() {
            own.takes =
                own.too_large(sizes, is_forced, gpus.iter().filter(|(_, is_own)| *is_own).map(usable).sum());
        }
        let wanted = (sizes.dense + sizes.servable.experts) as f64 * layers_share;
        // An integrated GPU would hold them in the very memory that they do not fit.
        let would_overflow =
            !gpus[0].1 || !options.fits_layers() && wanted > gpus.iter().map(|&(free, _)| free as f64).sum();
        // `--fit` would fill the GPUs with whole layers. The most used experts of all layers serve far more tokens there.
        let prefers_hot_experts = options.fits_layers()
            && !options.mentions_fit()
            && !own.settings.is_cpu_only()
            && own.too_large(sizes, false, gpus.iter().map(|&(free, _)| free).sum()).experts
            && Gpu::all().is_some();
        own.keeps_experts_off_gpu = own.takes.experts
            && !options.places_experts()
            && (is_forced && !options.splits_tensors() || would_overflow || prefers_hot_experts);
        own.is_provisional = !is_forced;
        own
    }

    /// Which kinds do not fit, with `gpu_bytes` of the model and its context elsewhere.
    fn too_large(&self, sizes: Sizes, is_forced: bool, gpu_bytes: u64) -> Kinds<bool> {
        let is_too_much = |weights: u64| {
            let dense_bytes = weights.saturating_add(self.context_bytes).saturating_sub(gpu_bytes);
            is_forced
                || Footprint { dense_bytes, ..Footprint::measure() }
                    .room(self.settings.config.memory.total)
                    .is_none()
        };
        let Kinds { experts, table } = sizes.servable;
        Kinds {
            experts: experts > 0 && is_too_much(sizes.dense + experts),
            table: table > 0 && is_too_much(sizes.total()),
        }
    }

    /// What is served, now that we have `taken` so many bytes and GPUs with memory of their own have `gpu_bytes`.
    pub fn verdict(&self, taken: Kinds<u64>, gpu_bytes: u64) -> Kinds<bool> {
        if !self.is_provisional {
            return Kinds { experts: taken.experts > 0, table: taken.table > 0 };
        }
        let others = self.sizes.total().saturating_sub(taken.experts + taken.table + gpu_bytes);
        let on_host = Sizes { servable: taken, dense: others, ..self.sizes };
        self.too_large(on_host, false, if gpu_bytes > 0 { self.context_bytes } else { 0 })
    }
}

/// Why a model is left to llama.cpp.
impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sizes.servable {
            Kinds { experts: 0, table: 0 } => f.write_str("this model has no experts or table to serve")?,
            _ => write!(f, "this model's {} fit in memory with its context", ByteSize(self.sizes.total()))?,
        }
        f.write_str(", so llama.cpp runs it alone")
    }
}

/// `may_shrink` says whether llama.cpp would notice that the model's longest context does not fit.
fn context_bytes(outline: &GgufOutline, options: &Options, may_shrink: bool) -> u64 {
    let shape = &outline.context;
    let least = options.number(&LEAST_CONTEXT).unwrap_or(DEFAULT_LEAST_CONTEXT).min(shape.trained_tokens);
    let tokens = match options.number(&CONTEXT) {
        Some(0) => shape.trained_tokens,
        Some(tokens) => tokens,
        None if options.program != Program::Conversation || may_shrink && options.fits_context() => least,
        None => shape.trained_tokens,
    };
    let pass = options.number(&PASS).unwrap_or(DEFAULT_PASS.into()).min(tokens);
    options.cache_bytes(shape.cache_bytes(tokens)).saturating_add(shape.working_bytes(pass, 0))
}
