//! What a backend computes with.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

use anyhow::Result;

use crate::host::{AbortCallback, Cpu};

pub struct Workspace {
    pub cpu: Cpu,
    pub scratch: Scratch,
    /// For each type, width, height and number of pairs that has been tried: whether our use of ggml's dot products
    /// gave the bits of its own product.
    pub dot_verdicts: BTreeMap<(c_int, usize, usize, usize), bool>,
    pub passes: Passes,
    pub layers_since_miss: usize,
    pub abort: Option<(AbortCallback, *mut c_void)>,
}

/// Tells generation from a prompt, by the passes through the model. A prompt's last layer is computed for one token,
/// whereas that of a batch of sequences, or of drafts, is computed for them all.
#[derive(Default)]
pub struct Passes {
    latest_layer: u32,
    /// The tokens of this pass's first layer, and of its latest.
    tokens: [usize; 2],
    /// The tokens of the pass before, if it was generating them.
    generated: usize,
}

impl Passes {
    /// Call it for each layer, in order.
    pub fn is_decode(&mut self, layer: u32, tokens: usize) -> bool {
        /// So few are always taken for generation, and more than the second never are.
        const FEW_TOKENS: usize = 24;
        const MAX_TOKENS: usize = 256;
        let [first, last] = self.tokens;
        if layer < self.latest_layer || first == 0 {
            self.generated = if 2 * last > first { first } else { 0 };
            self.tokens[0] = tokens;
        }
        (self.latest_layer, self.tokens[1]) = (layer, tokens);
        tokens <= (2 * self.generated).clamp(FEW_TOKENS, MAX_TOKENS) && self.generated <= MAX_TOKENS
            || tokens <= FEW_TOKENS
    }
}

/// Memory that is kept from one chain to the next.
#[derive(Default)]
pub struct Scratch {
    /// A copy of each input. ggml may give an input's memory to one of the chain's results.
    pub inputs: Vec<Vec<f32>>,
    /// The rows of the experts that are being computed.
    pub rows: Vec<f32>,
    /// Each pair's last row, until they are added up.
    pub results: Vec<f32>,
}

impl Scratch {
    /// Gives back what only a prompt needed.
    pub fn shrink(&mut self) {
        const KEPT_FLOATS: usize = 1 << 20;
        for floats in self.inputs.iter_mut().chain([&mut self.rows, &mut self.results]) {
            floats.truncate(KEPT_FLOATS);
            floats.shrink_to(KEPT_FLOATS);
        }
    }
}

/// The first `len` of the floats. If there are fewer, their values are lost.
pub fn grow(floats: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if floats.len() < len {
        // Fresh zeros take no memory until they are written.
        *floats = vec![0.0; len];
    }
    &mut floats[..len]
}

/// The error of a computation that the application has stopped.
#[derive(Debug)]
pub struct Aborted;

impl std::fmt::Display for Aborted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("aborted")
    }
}

impl std::error::Error for Aborted {}

impl Workspace {
    pub fn new() -> Result<Self> {
        Ok(Self {
            cpu: Cpu::new()?,
            scratch: Scratch::default(),
            dot_verdicts: BTreeMap::new(),
            passes: Passes::default(),
            layers_since_miss: 0,
            abort: None,
        })
    }

    pub fn check_abort(&self) -> Result<()> {
        // SAFETY: llama.cpp gave the two together.
        let is_aborted = self.abort.is_some_and(|(callback, data)| unsafe { callback(data) });
        if is_aborted { Err(Aborted.into()) } else { Ok(()) }
    }
}
