//! DeepSeek V4.1's Engram tables in the published GGUF.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use super::gguf::Gguf;
use super::{RowPlane, Table};
use crate::codec::Codec;
use crate::error::Result;
use crate::hash::constants::running_offsets;
use crate::hash::{Lookback, NgramHash};

pub(super) const ARCHITECTURE: &str = "deepseek41";

// The encoding's name implies these.
const NGRAM: usize = 4;
const HEADS: usize = 24;
const WIDTH: usize = 256;

/// The `engram.*` keys of a file.
struct Keys<'a>(&'a Gguf);

impl Keys<'_> {
    fn name(key: &str) -> String {
        format!("{ARCHITECTURE}.engram.{key}")
    }

    fn integer(&self, key: &str) -> Result<u32> {
        let name = Self::name(key);
        self.0.integer(&name)?.ok_or_else(|| self.0.missing(&name))
    }

    fn array<T: TryFrom<i128>>(&self, key: &str, len: Option<usize>) -> Result<Vec<T>> {
        let values = self.0.integers(&Self::name(key))?;
        let actual = format!("has {} entries", values.len());
        match len {
            Some(len) => self.require(values.len() == len, key, actual, len)?,
            None => self.require(!values.is_empty(), key, actual, "at least 1")?,
        }
        Ok(values)
    }

    fn require(&self, holds: bool, key: &str, actual: impl Display, expected: impl Display) -> Result<()> {
        if holds {
            return Ok(());
        }
        Err(self.0.invalid(format_args!("key {} {actual}, expected {expected}", Self::name(key))))
    }

    fn require_each<T: Display>(
        &self,
        key: &str,
        values: &[T],
        valid: impl Fn(&T) -> bool,
        expected: &str,
    ) -> Result<()> {
        values
            .iter()
            .try_for_each(|value| self.require(valid(value), key, format_args!("holds {value}"), expected))
    }
}

pub(super) fn tables(gguf: &Gguf) -> Result<Vec<Table>> {
    let keys = Keys(gguf);
    let codec = Codec::Fp8Blocks;
    let Some(encoding) = gguf.text(&Keys::name("encoding"))?.filter(|_| gguf.architecture == ARCHITECTURE)
    else {
        return Ok(Vec::new());
    };
    keys.require(encoding == codec.name(), "encoding", format_args!("is {encoding:?}"), codec.name())?;

    let layers: Vec<u32> = keys.array("layer_ids", None)?;
    let distinct = layers.iter().collect::<BTreeSet<_>>().len() == layers.len();
    keys.require(distinct, "layer_ids", format_args!("is {layers:?}"), "distinct layers")?;
    let row_counts: Vec<u32> = keys.array("rows", Some(layers.len()))?;
    let primes: Vec<u32> = keys.array("primes", Some(layers.len() * HEADS))?;
    keys.require_each("primes", &primes, |&prime| prime >= 2, "at least 2")?;

    let compressed = keys.integer("compressed_vocab_size")?;
    let in_range = |size: &u32| (1..=i32::MAX as u32).contains(size);
    keys.require_each("compressed_vocab_size", &[compressed], in_range, "1 to 2^31 - 1")?;
    let pad = keys.integer("pad_id")?;
    let map: Arc<[u32]> = keys.array("token_map", None)?.into();
    for (key, ids) in [("pad_id", &[pad][..]), ("token_map", &map)] {
        keys.require_each(key, ids, |&id| id < compressed, &format!("an id below {compressed}"))?;
    }
    // Within this bound no product wraps.
    let bound = i64::MAX as u64 / u64::from(compressed);
    let multipliers: Vec<u64> = keys.array("multipliers", Some(layers.len() * NGRAM))?;
    let valid = |&multiplier: &u64| multiplier % 2 == 1 && multiplier <= bound;
    keys.require_each("multipliers", &multipliers, valid, &format!("an odd number up to {bound}"))?;

    let table = |(index, &layer): (usize, &u32)| {
        let rows = u64::from(row_counts[index]);
        let head_sizes: Vec<u64> =
            primes[index * HEADS..][..HEADS].iter().map(|&prime| prime.into()).collect();
        let sum: u64 = head_sizes.iter().sum();
        let expected = format_args!("{rows} as in {}", Keys::name("rows"));
        keys.require(sum == rows, "primes", format_args!("sums to {sum} for layer {layer}"), expected)?;

        let tensor = gguf.tensor(&format!("blk.{layer}.engram_embd.weight"))?;
        let dims = [codec.row_bytes(WIDTH) as u64, rows];
        if tensor.kind.name != "I8" || tensor.dims != dims {
            return Err(gguf.mismatch(&tensor, format_args!("I8 {dims:?}")));
        }
        let hash = NgramHash {
            lookback: Lookback::Compressed { map: map.clone(), pad },
            vocab_size: map.len() as u32,
            multipliers: multipliers[index * NGRAM..][..NGRAM].to_vec(),
            head_offsets: running_offsets(&head_sizes),
            head_sizes,
        };
        let planes = vec![RowPlane { bytes: codec.row_bytes(WIDTH), shards: vec![(0, tensor.extent)] }];
        Ok(Table { layer, hash, codec: codec.clone(), width: WIDTH, rows, planes })
    };
    layers.iter().enumerate().map(table).collect()
}
