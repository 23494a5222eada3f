//! DeepSeek V4.1's Engram tables.

pub(super) mod gguf;
pub(super) mod safetensors;
mod tokenizer;

use std::sync::Arc;

use crate::hash::constants::running_offsets;
use crate::hash::{Lookback, NgramHash};

/// The token compression, which all layers' hashes share.
struct Compression {
    /// The compressed id of each token.
    map: Arc<[u32]>,
    /// The compressed id of the padding token.
    pad: u32,
}

impl Compression {
    fn hash(&self, multipliers: Vec<u64>, primes: Vec<u64>) -> NgramHash {
        NgramHash {
            lookback: Lookback::Compressed { map: self.map.clone(), pad: self.pad },
            vocab_size: self.map.len() as u32,
            multipliers,
            head_offsets: running_offsets(&primes),
            head_sizes: primes,
        }
    }
}

fn are_distinct(layers: &[u32]) -> bool {
    layers.iter().enumerate().all(|(index, layer)| !layers[..index].contains(layer))
}
