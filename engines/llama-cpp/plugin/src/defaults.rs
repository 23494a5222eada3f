//! What a served model gets in place of llama.cpp's defaults, which assume that memory is plentiful or that reading
//! a weight again costs nothing. The user's own options always win.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::MIB;
use understage::unstable::speeds::{self, LEAST_WANTED_PASS, MOST_WANTED_PASS};
use understage::unstable::{ContextShape, Footprint, GgufOutline, Room};

use crate::host::gpu::Gpu;
use crate::host::options::*;
use crate::measure;
use crate::placement::{Placement, Sizes};
use crate::settings::Settings;

/// Enough for a coding agent's first requests.
pub const WANTED_CONTEXT: u64 = 32768;

/// The tokens of an agent's first request, which a cache of prompts must hold to be of any use.
const AGENT_PROMPT: u64 = 8192;
/// About what a program takes between its start and its first context.
const STARTING_BYTES: u64 = 64 * MIB;

/// What is kept from a pass for the server's cache of prompts and its checkpoints: at least, and at their limits.
static SAVED_STATE_BYTES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// What the figure leaves beside `dense_bytes` that are not resident yet.
pub fn room(settings: &Settings, dense_bytes: u64) -> Room {
    Footprint { dense_bytes, ..Footprint::measure() }.room(settings.config.memory.total).unwrap_or(Room(0))
}

pub struct Sizing<'a> {
    pub shape: &'a ContextShape,
    pub options: &'a Options,
    pub room: Room,
}

impl Sizing<'_> {
    pub fn cache_bytes(&self, tokens: u64) -> u64 {
        self.options.cache_bytes(self.shape.cache_bytes(tokens))
    }

    pub fn working_bytes(&self, pass: u64, context: u64) -> u64 {
        // Without flash attention, each head scores every pair of tokens at once.
        let scores = if self.options.is_off(&FLASH_ATTENTION) { 4 * self.shape.heads } else { 0 };
        self.shape
            .working_bytes(pass, context)
            .saturating_add(scores.saturating_mul(pass.saturating_mul(context)))
    }

    /// The contexts to try, from the largest that is sensible for a cache in `room` to the least.
    pub fn contexts(&self, room: Room) -> Vec<u64> {
        let given_sequences = self.options.number(&SEQUENCES).filter(|_| !self.options.is_on(&UNIFIED_CACHE));
        let sequences = given_sequences.unwrap_or(1).clamp(1, 256);
        let longest = Some(self.shape.trained_tokens).filter(|&tokens| tokens > 0).unwrap_or(WANTED_CONTEXT);
        let least =
            self.options.number(&LEAST_CONTEXT).unwrap_or(DEFAULT_LEAST_CONTEXT).min(longest * sequences);
        let halvings =
            std::iter::successors(Some(WANTED_CONTEXT.min(longest) * sequences), |tokens| Some(tokens / 2));
        let larger = halvings.take_while(|&tokens| tokens > least);
        larger.filter(|&tokens| self.cache_bytes(tokens) <= room.for_context()).chain([least]).collect()
    }

    /// The most tokens for one pass, beside a context of so many. `wanted` is asked only if there is room for more
    /// than it gives at least. Such a pass takes nothing from the cache of prompts.
    pub fn pass(&self, context: u64, wanted: impl FnOnce() -> u64) -> u32 {
        let left = self.room.beside_context(self.cache_bytes(context)).0;
        let most = |wanted: u64, saved: &AtomicU64| {
            let room = Room(left.saturating_sub(saved.load(Relaxed)));
            room.for_pass(wanted.min(context), |tokens| self.working_bytes(tokens, context))
        };
        let [least_saved, all_saved] = &SAVED_STATE_BYTES;
        let (usual, largest) = (most(LEAST_WANTED_PASS, least_saved), most(MOST_WANTED_PASS, all_saved));
        (if largest > LEAST_WANTED_PASS { largest.min(wanted()) } else { usual }) as u32
    }

    /// A server's limits: the MiB for its cache of prompts, and the checkpoints for each sequence.
    fn saved_states(&self) -> (u64, u64) {
        let context =
            self.options.number(&CONTEXT).filter(|&tokens| tokens > 0).unwrap_or(self.contexts(self.room)[0]);
        let sequences = self.options.number(&SEQUENCES).unwrap_or(DEFAULT_SEQUENCES).max(1);
        let states = self.shape.state_bytes.saturating_mul(sequences);
        let left = self.room.beside_context(self.cache_bytes(context).saturating_add(states));
        if *self.shape == ContextShape::default() {
            // The model has yet to be downloaded.
            return ((left.for_saved_states() / 2 / MIB).min(DEFAULT_PROMPT_CACHE_MIB), 2);
        }
        let checkpoints = (left.for_saved_states() / states.max(1)).clamp(1, DEFAULT_CHECKPOINTS);
        let for_checkpoints = states.saturating_mul(self.options.number(&CHECKPOINTS).unwrap_or(checkpoints));
        let least_cache = self.cache_bytes(AGENT_PROMPT).min(left.for_saved_states());
        let given_cache = self.options.number(&PROMPT_CACHE).map(|mib| mib.saturating_mul(MIB));
        let with_cache = |cache| for_checkpoints.saturating_add(given_cache.unwrap_or(cache));
        SAVED_STATE_BYTES[0].store(with_cache(least_cache), Relaxed);
        let pass = self.options.number(&PASS).unwrap_or(self.pass(context, || LEAST_WANTED_PASS).into());
        let rest = left.0.saturating_sub(for_checkpoints.saturating_add(self.working_bytes(pass, context)));
        let cache =
            rest.min(self.room.for_saved_states()).max(least_cache).min(DEFAULT_PROMPT_CACHE_MIB * MIB);
        SAVED_STATE_BYTES[1].store(with_cache(cache), Relaxed);
        (cache / MIB, checkpoints)
    }
}

/// The tokens for which a pass computes as long as it reads, on this machine. ggml's layouts must be known.
pub fn wanted_pass(outline: &GgufOutline, gpu: Option<Gpu>) -> u64 {
    let reading = outline.files().last().and_then(|(_, file)| speeds::reading(file));
    let computing = reading.and_then(|_| gpu.map_or_else(measure::cpu_computing, measure::gpu_computing));
    speeds::wanted_pass(outline.context.sparsity, computing, reading)
}

/// The variables to set before the program reads its options. That is too early to ask the GPUs, or to know a model
/// that has yet to be downloaded, so they are set for any model that the host's memory is not known to hold.
pub fn variables(settings: &Arc<Settings>, options: &Options) -> Vec<(&'static str, String)> {
    let outline = options.path(&MODEL).and_then(|path| GgufOutline::read(&[path]).ok());
    let takes = match &outline {
        Some(outline) => Placement::new(outline, settings.clone(), options, false, Vec::new).takes,
        None if DOWNLOADS.iter().any(|option| options.has(option)) => Placement::everything().takes,
        // A router's children decide for themselves.
        None => return Vec::new(),
    };
    let mut wanted = Vec::new();
    if takes.table {
        // A lazy table is never offered to a plug-in.
        wanted.push((LAZY_MODE, "off".into()));
    }
    if takes.any() && options.program == Program::Conversation {
        let shape = outline.as_ref().map(|outline| outline.context).unwrap_or_default();
        let dense = outline.as_ref().map_or(0, |outline| Sizes::of(outline, settings).dense);
        let sizing = Sizing { shape: &shape, options, room: room(settings, dense + STARTING_BYTES) };
        let (cache_mib, checkpoints) = sizing.saved_states();
        wanted.push((PROMPT_CACHE, cache_mib.to_string()));
        if checkpoints < DEFAULT_CHECKPOINTS {
            wanted.push((CHECKPOINTS, checkpoints.to_string()));
        }
    }
    wanted
        .into_iter()
        .filter(|(option, _)| !options.has(option))
        .map(|(option, value)| (option.variable, value))
        .collect()
}
