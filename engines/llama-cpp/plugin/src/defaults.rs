//! What a served model gets in place of llama.cpp's defaults, which assume that memory is plentiful or that reading
//! a weight again costs nothing. The user's own options always win.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::MIB;
use understage::unstable::{ContextShape, Footprint, GgufOutline, Room};

use crate::host::llama::ContextSizes;
use crate::host::options::*;
use crate::placement::{Placement, Sizes};
use crate::settings::Settings;

/// Enough for a coding agent's first requests.
const WANTED_CONTEXT: u64 = 32768;
/// Each pass through the model reads nearly every expert, however few tokens it has.
const WANTED_PASS: u64 = 4096;

/// The tokens of an agent's first request, which a cache of prompts must hold to be of any use.
const AGENT_PROMPT: u64 = 8192;
/// About what a program takes between its start and its first context.
const STARTING_BYTES: u64 = 64 * MIB;

/// What is kept from the batch for the server's cache of prompts and its checkpoints.
static SAVED_STATE_BYTES: AtomicU64 = AtomicU64::new(0);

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

    /// The contexts to try, from the largest that is sensible to the least.
    pub fn contexts(&self) -> Vec<u64> {
        let given_sequences = self.options.number(&SEQUENCES).filter(|_| !self.options.is_on(&UNIFIED_CACHE));
        let sequences = given_sequences.unwrap_or(1).clamp(1, 256);
        let longest = Some(self.shape.trained_tokens).filter(|&tokens| tokens > 0).unwrap_or(WANTED_CONTEXT);
        let least =
            self.options.number(&LEAST_CONTEXT).unwrap_or(DEFAULT_LEAST_CONTEXT).min(longest * sequences);
        let halvings =
            std::iter::successors(Some(WANTED_CONTEXT.min(longest) * sequences), |tokens| Some(tokens / 2));
        let larger = halvings.take_while(|&tokens| tokens > least);
        larger.filter(|&tokens| self.cache_bytes(tokens) <= self.room.for_context()).chain([least]).collect()
    }

    /// The most tokens for one pass, beside a context of so many.
    pub fn pass(&self, context: u64) -> u32 {
        let left = self.room.beside_context(self.cache_bytes(context)).0;
        let bytes = left.saturating_sub(SAVED_STATE_BYTES.load(Relaxed));
        let step = u64::from(DEFAULT_PASS);
        let mut larger = (2..=WANTED_PASS.min(context + step - 1) / step).rev().map(|steps| steps * step);
        larger
            .find(|&tokens| self.working_bytes(tokens, context) <= bytes)
            .map_or(DEFAULT_PASS, |tokens| tokens as u32)
    }

    /// A server's limits: the MiB for its cache of prompts, and the checkpoints for each sequence.
    fn saved_states(&self) -> (u64, u64) {
        let context =
            self.options.number(&CONTEXT).filter(|&tokens| tokens > 0).unwrap_or(self.contexts()[0]);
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
        SAVED_STATE_BYTES.store(for_checkpoints.saturating_add(given_cache.unwrap_or(least_cache)), Relaxed);
        let pass = self.options.number(&PASS).unwrap_or(self.pass(context).into());
        let rest = left.0.saturating_sub(for_checkpoints.saturating_add(self.working_bytes(pass, context)));
        let cache = rest.min(self.room.for_saved_states()).max(least_cache);
        ((cache / MIB).min(DEFAULT_PROMPT_CACHE_MIB), checkpoints)
    }

    /// `given` with a larger pass, if the program has asked for none in particular.
    pub fn with_large_pass(&self, given: ContextSizes) -> ContextSizes {
        // The other programs print numbers that depend on it, if only in their last digits.
        let is_for_prompts = matches!(self.options.program, Program::Conversation | Program::Bench);
        if !is_for_prompts || self.options.has(&PASS) || given.pass != DEFAULT_PASS {
            return given;
        }
        let pass =
            self.pass(if given.context == 0 { self.shape.trained_tokens } else { given.context.into() });
        let batch = if self.options.has(&BATCH) { given.batch } else { given.batch.max(pass) };
        ContextSizes { batch, pass: pass.min(batch.max(given.pass)), ..given }
    }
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
