//! What a served model gets in place of llama.cpp's defaults, which assume that memory is plentiful or that reading
//! a weight again costs nothing. The user's own options always win.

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
        self.shape.working_bytes(pass, context).saturating_add(scores.saturating_mul(pass * context))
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
        let bytes = self.room.for_batch(self.cache_bytes(context));
        let halvings = std::iter::successors(Some(WANTED_PASS), |tokens| Some(tokens / 2));
        let mut larger = halvings.take_while(|&tokens| tokens > DEFAULT_PASS.into());
        let fitting =
            larger.find(|&tokens| tokens < 2 * context && self.working_bytes(tokens, context) <= bytes);
        fitting.map_or(DEFAULT_PASS, |tokens| tokens as u32)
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
pub fn variables(settings: &std::sync::Arc<Settings>, options: &Options) -> Vec<(&'static str, String)> {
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
        let sizing = Sizing { shape: &shape, options, room: room(settings, dense) };
        let context = options.number(&CONTEXT).filter(|&tokens| tokens > 0).unwrap_or(sizing.contexts()[0]);
        let (cache, share) = (sizing.cache_bytes(context), sizing.room.for_prompt_cache());
        let left = sizing.room.0.saturating_sub(cache + sizing.working_bytes(DEFAULT_PASS.into(), context));
        // One whole context is the least that is of use to an agent.
        wanted.push((
            PROMPT_CACHE,
            (share.max(cache).min(left) / MIB).min(DEFAULT_PROMPT_CACHE_MIB).to_string(),
        ));
        let sequences = options.number(&SEQUENCES).unwrap_or(DEFAULT_SEQUENCES).max(1);
        let checkpoints = if outline.is_some() { share / sequences / shape.state_bytes.max(1) } else { 2 };
        if checkpoints < DEFAULT_CHECKPOINTS {
            wanted.push((CHECKPOINTS, checkpoints.max(1).to_string()));
        }
    }
    wanted
        .into_iter()
        .filter(|(option, _)| !options.has(option))
        .map(|(option, value)| (option.variable, value))
        .collect()
}
