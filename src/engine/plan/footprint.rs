//! What an application takes of a memory figure, beside its engines.

use bytesize::MIB;

use super::shares::{self, *};
use crate::checkpoint::{Checkpoint, ContextShape, WholeModel};

/// llama.cpp's least context, and the tokens that it takes in one pass unless it is told otherwise.
const LEAST_CONTEXT: u64 = 4096;
const DEFAULT_PASS: u64 = 512;

/// What the memory figure is for.
#[derive(Debug, Clone, Copy)]
pub enum Application {
    /// Understage alone, as a library in someone else's program. With no figure, each engine has its defaults.
    Library,
    /// The same, in a server whose own cache takes what is left. With no figure, the experts get a share of
    /// these spare bytes.
    Server(u64),
    /// The whole process that runs a model. With no figure, it may have what is free.
    Process(Footprint),
}

/// What a process has beside its engines, as its adapter measures it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Footprint {
    /// What is resident now.
    pub held_bytes: u64,
    /// The dense weights that are not among those yet.
    pub dense_bytes: u64,
    /// What else it has allocated, or is known to allocate later, and has not written to yet.
    pub working_bytes: u64,
    /// Whether its context is allocated as it grows, and so is in none of these.
    pub has_growing_context: bool,
    /// How much more it could take now, if that is known.
    pub free_bytes: Option<u64>,
    /// The most that it could ever hold, if it is to be measured while it runs. Its slots are then elastic, and have
    /// the working bytes until those are written.
    pub capacity_bytes: Option<u64>,
}

impl Application {
    /// What would run this checkpoint, for a plan that is made beforehand: llama.cpp with a context of 4,096
    /// tokens, or transformers. A checkpoint that lacks the dense weights is only for the library.
    pub fn typical(checkpoint: &Checkpoint) -> Self {
        Self::with_context(checkpoint, None)
    }

    /// The same, once a context of `tokens` is full. With none, the context is empty, and so the slots have its room.
    pub fn with_context(checkpoint: &Checkpoint, tokens: Option<u64>) -> Self {
        // What llama-server holds before its context. The other programs hold less.
        const LLAMA_CPP_BYTES: u64 = 88 * MIB;
        const TORCH_BYTES: u64 = 768 * MIB;
        let dense = Footprint {
            dense_bytes: checkpoint.dense_bytes(),
            capacity_bytes: Some(u64::MAX),
            ..Footprint::default()
        };
        match checkpoint.whole_model() {
            None => Self::Library,
            Some(WholeModel::Gguf(context)) => {
                let length = tokens.unwrap_or(LEAST_CONTEXT);
                let batch = context.working_bytes(DEFAULT_PASS.min(length), length);
                let cache = context.cache_bytes(length);
                let (filled, empty) = if tokens.is_some() { (cache, 0) } else { (0, cache) };
                let working_bytes = empty.saturating_add(batch);
                Self::Process(Footprint {
                    held_bytes: LLAMA_CPP_BYTES.saturating_add(filled),
                    working_bytes,
                    ..dense
                })
            }
            Some(WholeModel::Folder) => Self::Process(Footprint { held_bytes: TORCH_BYTES, ..dense }),
        }
    }

    /// What llama.cpp allocates to run this checkpoint, if it is a whole model in a GGUF.
    pub fn context_of(checkpoint: &Checkpoint) -> Option<ContextShape> {
        match checkpoint.whole_model()? {
            WholeModel::Gguf(context) => Some(context),
            WholeModel::Folder => None,
        }
    }
}

impl Footprint {
    /// What it leaves of the figure, or of what is free. It is `None` if it does not fit.
    pub fn room(&self, figure: Option<u64>) -> Option<Room> {
        let total = self.total(figure)?;
        total.checked_sub(self.kept(total)).map(Room)
    }

    /// The figure to plan with.
    pub(super) fn total(&self, given: Option<u64>) -> Option<u64> {
        given.filter(|&given| self.has_room_for(given)).or(self.usable_total())
    }

    fn taken(&self) -> u64 {
        self.held_bytes.saturating_add(self.dense_bytes).saturating_add(self.working_bytes)
    }

    /// The figure that gives as many slots as this process settles at with none, if it starts on a machine that has
    /// `free` of its `capacity` bytes.
    pub fn figure_for_free(&self, free: u64, capacity: u64) -> u64 {
        let resident = Self { working_bytes: 0, ..*self }.taken();
        let slots = beside_neighbours(free.saturating_sub(resident).saturating_sub(margin(capacity)));
        least_figure(resident.saturating_add(slots)).min(free)
    }

    /// The figure that stands for "what is free".
    fn usable_total(&self) -> Option<u64> {
        self.free_bytes.map(|free| self.held_bytes + shares::usable(free))
    }

    /// Whether the machine has the memory that a figure plans with.
    fn has_room_for(&self, total: u64) -> bool {
        self.free_bytes.is_none_or(|free| total.saturating_sub(margin(total)) <= self.held_bytes + free)
    }

    /// All of `total` that is not for the engines.
    pub(super) fn kept(&self, total: u64) -> u64 {
        let left = total.saturating_sub(self.taken());
        let context = if self.has_growing_context { left / GROWING_CONTEXT_SHARE } else { 0 };
        self.taken().saturating_add(context + margin(total))
    }

    /// The least figure that leaves the engines so much.
    pub(super) fn total_for(&self, engine_bytes: u64) -> u64 {
        let needed = engine_bytes.saturating_add(self.held_bytes / VARIATION_SHARE);
        let mut total = 0;
        // What is kept grows with the figure, but far more slowly, so this ends after a few rounds.
        while total < needed.saturating_add(self.kept(total)) {
            total = needed.saturating_add(self.kept(total));
        }
        total
    }
}

/// The bytes of a figure that nothing has a claim on yet. An adapter sizes its engine's defaults by them.
#[derive(Debug, Clone, Copy)]
pub struct Room(pub u64);

impl Room {
    /// The most for a context's cache.
    pub fn for_context(self) -> u64 {
        self.0 / 4 * CONTEXT_QUARTERS
    }

    /// What is left for batches and saved states, beside a context's cache of `cache_bytes`.
    pub fn beside_context(self, cache_bytes: u64) -> Self {
        Self(self.0.saturating_sub(cache_bytes).saturating_sub(self.0 / LEAST_SLOTS_SHARE))
    }

    /// The most tokens of a prompt for one pass, up to about `wanted`, if a pass takes `working_bytes(tokens)`.
    pub fn for_pass(self, wanted: u64, working_bytes: impl Fn(u64) -> u64) -> u64 {
        let most_steps = wanted.div_ceil(DEFAULT_PASS);
        let mut larger = (2..=most_steps).rev().map(|steps| steps * DEFAULT_PASS);
        larger.find(|&tokens| working_bytes(tokens) <= self.0).unwrap_or(DEFAULT_PASS)
    }

    /// The most for a server's cache of prompts, and again for its checkpoints.
    pub fn for_saved_states(self) -> u64 {
        self.0 / SAVED_STATE_SHARE
    }
}
