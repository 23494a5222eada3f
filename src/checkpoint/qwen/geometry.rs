//! The hashes and sizes that Qwen's config.json implies.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::checkpoint::folder::ModelConfig;
use crate::checkpoint::{MAX_HEAD_ROWS, MAX_HEADS_PER_ORDER, MAX_TABLES, MAX_WIDTH};
use crate::error::Result;
use crate::hash::constants::{primes_from, qwen_multipliers, running_offsets};
use crate::hash::{Lookback, MAX_NGRAM, NgramHash};

/// One PLE layer as the configuration describes it.
pub(crate) struct Geometry {
    pub layer: u32,
    pub hash: NgramHash,
    pub width: usize,
    row_multiple: u64,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum EosTokens {
    One(u32),
    Several(Vec<u32>),
}

impl Geometry {
    /// Every PLE layer, ascending.
    pub fn derive(config: &ModelConfig) -> Result<Vec<Self>> {
        let layer_ids: BTreeSet<u32> = config.get("ple_layer_ids")?.unwrap_or_default();
        if layer_ids.is_empty() {
            return Ok(Vec::new());
        }
        if layer_ids.contains(&0) || layer_ids.len() > MAX_TABLES {
            return Err(config.invalid(format_args!(
                "ple_layer_ids is {layer_ids:?}, expected at most {MAX_TABLES} layers, counted from 1"
            )));
        }

        let setting = |key, default, range| config.bounded(key, Some(default), range);
        let ngram = setting("ngram_size", 3, 2..=MAX_NGRAM as u64)? as usize;
        let heads = (ngram - 1) * setting("heads_per_ngram", 8, 1..=MAX_HEADS_PER_ORDER)? as usize;
        config.check_heads(layer_ids.len(), heads)?;
        let hidden = config.get("hidden_size")?.unwrap_or(2048);
        let joined_width = setting("ple_embed_dim", hidden, 1..=MAX_WIDTH)? as usize;
        let base = setting("ngram_vocab_size_base", 20_000_000, 1..=MAX_HEAD_ROWS)?;
        let row_multiple = setting("make_ngram_vocab_size_divisible_by", 128, 1..=MAX_HEAD_ROWS)?;
        let vocab_size = setting("vocab_size", 248_320, 1..=u32::MAX.into())? as u32;
        let seed = config.get::<i128>("seed")?.unwrap_or(1234) as u64;
        if !joined_width.is_multiple_of(heads) {
            return Err(config.invalid(format_args!(
                "ple_embed_dim is {joined_width}, expected a multiple of the {heads} heads"
            )));
        }
        let eos = match config.get("eos_token_id")? {
            Some(EosTokens::One(eos)) => eos,
            Some(EosTokens::Several(list)) if !list.is_empty() => list[0],
            _ => return Err(config.missing("eos_token_id")),
        };

        // Each layer's primes start after the previous layer's last.
        let mut primes = primes_from(base);
        let layers = layer_ids.into_iter().enumerate().map(|(table, id)| {
            let head_sizes: Vec<u64> = primes.by_ref().take(heads).collect();
            let hash = NgramHash {
                lookback: Lookback::Boundary { eos },
                vocab_size,
                multipliers: qwen_multipliers(seed, table, ngram, vocab_size),
                head_offsets: running_offsets(&head_sizes),
                head_sizes,
            };
            Self { layer: id - 1, hash, width: joined_width / heads, row_multiple }
        });
        Ok(layers.collect())
    }

    pub fn padded_rows(&self) -> u64 {
        self.hash.addressed_rows().div_ceil(self.row_multiple).saturating_mul(self.row_multiple)
    }
}
