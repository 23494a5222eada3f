//! Engram tables in GGUF, in each converter's dialect.

use std::sync::Arc;

use super::{Compression, are_distinct};
use crate::checkpoint::gguf::{Gguf, JOINED, JOINED_STEM, Keys};
use crate::checkpoint::{Contents, MAX_HEAD_ROWS, MAX_HEADS_PER_ORDER, MAX_TABLES, RowPlane, Table, decimal};
use crate::codec::Codec;
use crate::error::{Error, Result};
use crate::hash::constants::running_offsets;
use crate::hash::{MAX_NGRAM, NgramHash};

const ARCHITECTURE: &str = "deepseek41";
const MAX_TOKENS: usize = 1 << 24;

// The published encoding's name implies these.
const ENCODING: &str = "e4m3_e8m0_32_row264";
const NGRAM: u64 = 4;
const HEADS_PER_ORDER: u64 = 8;
const WIDTH: usize = 256;

/// What a dialect calls its keys.
struct Dialect {
    layers: &'static str,
    /// The keys for the longest n-gram and for the heads of each order, unless the dialect fixes those.
    sizes: Option<[&'static str; 2]>,
    primes: &'static str,
    multipliers: &'static str,
    pad: &'static str,
    /// Whether the pad key holds a compressed id, rather than a token id.
    pad_is_mapped: bool,
}

/// Dialect A: FP8 rows with their scales, as bytes.
const PUBLISHED: Dialect = Dialect {
    layers: "engram.layer_ids",
    sizes: None,
    primes: "engram.primes",
    multipliers: "engram.multipliers",
    pad: "engram.pad_id",
    pad_is_mapped: true,
};
/// Dialect B: a quantised tensor for each layer.
const PER_LAYER: Dialect =
    Dialect { sizes: Some(["engram.max_ngram_size", "engram.head_count"]), ..PUBLISHED };
/// Dialect C: one quantised tensor for all layers.
const SHARED: Dialect = Dialect {
    layers: "ple.layers",
    sizes: Some(["ple.ngram_size", "ple.heads_per_ngram"]),
    primes: "ple.head_vocab_sizes",
    multipliers: "ple.layer_multipliers",
    pad: "engram.pad_token_id",
    pad_is_mapped: false,
};

pub(in crate::checkpoint) fn add_tables(gguf: &Gguf, contents: &mut Contents) -> Result<()> {
    if gguf.architecture != ARCHITECTURE {
        return Ok(());
    }
    contents.requires_direct_io = true;
    let keys = gguf.keys(ARCHITECTURE);
    if keys.contains("engram.encoding") {
        add_published(gguf, &keys, contents)
    } else if keys.contains(SHARED.layers) {
        add_shared(gguf, &keys, contents)
    } else if keys.contains("engram.key_length") && !keeps_constants_in_tensors(gguf, &keys) {
        add_per_layer(gguf, &keys, contents)
    } else {
        Ok(())
    }
}

/// Recognises one fork's variant. It is not served, but it is not damaged, so it is not refused.
fn keeps_constants_in_tensors(gguf: &Gguf, keys: &Keys<'_>) -> bool {
    gguf.contains("engram_primes.weight") && !keys.contains(PER_LAYER.primes)
}

fn add_published(gguf: &Gguf, keys: &Keys<'_>, contents: &mut Contents) -> Result<()> {
    let encoding = keys.text("engram.encoding")?.unwrap_or_default();
    keys.require(encoding == ENCODING, "engram.encoding", format_args!("is {encoding:?}"), ENCODING)
        .map_err(Error::unserved_form)?;
    let hashes = PUBLISHED.hashes(gguf, keys)?;
    let row_counts: Vec<u32> = keys.array("engram.rows", hashes.len()..=hashes.len())?;
    for ((layer, hash), rows) in hashes.into_iter().zip(row_counts.into_iter().map(u64::from)) {
        let sum = hash.addressed_rows();
        let expected = format_args!("{rows} as in {}", keys.name("engram.rows"));
        keys.require(
            sum == rows,
            PUBLISHED.primes,
            format_args!("sums to {sum} for layer {layer}"),
            expected,
        )?;

        let tensor = gguf.tensor(&layer_tensor(layer))?;
        gguf.refuse_siblings(&layer_stem(layer), None)?;
        let codec = Codec::Fp8Blocks;
        let row_bytes = codec.row_bytes(WIDTH);
        let dims = [row_bytes as u64, rows];
        if tensor.kind.name != "I8" || tensor.dims != dims {
            return Err(gguf.mismatch(&tensor, format_args!("I8 {dims:?}")));
        }
        let planes = vec![RowPlane::joined(row_bytes, [tensor.extent])];
        contents.add_table(Table { layer, hash, codec, width: WIDTH, rows, planes });
    }
    Ok(())
}

fn add_per_layer(gguf: &Gguf, keys: &Keys<'_>, contents: &mut Contents) -> Result<()> {
    let hashes = PER_LAYER.hashes(gguf, keys)?;
    if keys.contains("engram.offsets") {
        let sums: Vec<u64> = hashes.iter().flat_map(|(_, hash)| &hash.head_offsets).copied().collect();
        keys.require_offsets(
            "engram.offsets",
            &keys.array("engram.offsets", sums.len()..=sums.len())?,
            &sums,
        )?;
    }
    let width = keys.optional("engram.key_length")?;
    for (layer, hash) in hashes {
        let stored = gguf.row_tensor(&layer_tensor(layer), width, hash.addressed_rows())?;
        let planes = vec![RowPlane::joined(stored.row_bytes(), [stored.tensor.extent])];
        contents.add_table(Table {
            layer,
            hash,
            codec: gguf.with_scale(&layer_stem(layer), &stored.codec)?,
            width: stored.width,
            rows: stored.rows,
            planes,
        });
    }
    Ok(())
}

fn add_shared(gguf: &Gguf, keys: &Keys<'_>, contents: &mut Contents) -> Result<()> {
    let hashes = SHARED.hashes(gguf, keys)?;
    let layers: Vec<u32> = hashes.iter().map(|&(layer, _)| layer).collect();
    keys.require(layers.is_sorted(), SHARED.layers, format_args!("is {layers:?}"), "ascending layers")?;
    // The stored offsets continue from one layer into the next. Our row ids still count from the start
    // of each layer's table, as in the other dialects.
    let primes: Vec<u64> = hashes.iter().flat_map(|(_, hash)| &hash.head_sizes).copied().collect();
    let offsets = keys.array("ple.head_offsets", primes.len()..=primes.len())?;
    keys.require_offsets("ple.head_offsets", &offsets, &running_offsets(&primes))?;

    let stored =
        gguf.row_tensor(JOINED, keys.optional("embedding_length_per_layer_input")?, primes.iter().sum())?;
    let codec = gguf.with_scale(JOINED_STEM, &stored.codec)?;
    let mut first_row = 0;
    for (layer, hash) in hashes {
        let rows = hash.addressed_rows();
        let planes = vec![RowPlane::joined(stored.row_bytes(), [stored.slice(first_row, rows)])];
        contents.tables.push(Table { layer, hash, codec: codec.clone(), width: stored.width, rows, planes });
        first_row += rows;
    }
    contents.table_tensors.push(stored.tensor.extent);
    Ok(())
}

fn layer_tensor(layer: u32) -> String {
    format!("{}.weight", layer_stem(layer))
}

fn layer_stem(layer: u32) -> String {
    format!("blk.{layer}.engram_embd")
}

impl Dialect {
    /// Each layer's number and hash, in the order listed.
    fn hashes(&self, gguf: &Gguf, keys: &Keys<'_>) -> Result<Vec<(u32, NgramHash)>> {
        let layers: Vec<u32> = keys.array(self.layers, 1..=MAX_TABLES)?;
        keys.require(are_distinct(&layers), self.layers, format_args!("is {layers:?}"), "distinct layers")?;
        let table_layer =
            |name: &str| decimal(name.strip_prefix("blk.")?.strip_suffix(".engram_embd.weight")?);
        if let Some(stray) = gguf.names().filter_map(table_layer).find(|layer| !layers.contains(layer)) {
            let tensor = layer_tensor(stray);
            let key = keys.name(self.layers);
            return Err(gguf.invalid(format_args!(
                "tensor {tensor} is a table on layer {stray}, but {key} is {layers:?}"
            )));
        }

        let (ngram, heads_per_order) = match self.sizes {
            None => (NGRAM, HEADS_PER_ORDER),
            Some([ngram, heads]) => {
                (keys.bounded(ngram, 2..=MAX_NGRAM as u64)?, keys.bounded(heads, 1..=MAX_HEADS_PER_ORDER)?)
            }
        };
        let ngram = ngram as usize;
        let heads = (ngram - 1) * heads_per_order as usize;
        let primes = keys.bounded_array(self.primes, layers.len() * heads, 2..=MAX_HEAD_ROWS)?;
        let (compression, compressed) = self.compression(keys)?;
        // Up to this bound, a multiplier times a compressed id fits in an `i64`.
        let bound = i64::MAX as u64 / compressed;
        let count = layers.len() * ngram;
        let multipliers: Vec<u64> = keys.array(self.multipliers, count..=count)?;
        let valid = |&multiplier: &u64| multiplier % 2 == 1 && multiplier <= bound;
        keys.require_each(
            self.multipliers,
            &multipliers,
            valid,
            format_args!("an odd number up to {bound}"),
        )?;

        if !gguf.names().any(|name| name == JOINED || name.contains("engram_emb")) {
            let name = if self.layers == SHARED.layers { JOINED.to_owned() } else { layer_tensor(layers[0]) };
            return Err(gguf.absent_table(&name));
        }

        let constants = multipliers.chunks(ngram).zip(primes.chunks(heads));
        let hashes =
            constants.map(|(multipliers, primes)| compression.hash(multipliers.into(), primes.into()));
        Ok(layers.into_iter().zip(hashes).collect())
    }

    /// The token map and the pad id, and the number of compressed ids.
    fn compression(&self, keys: &Keys<'_>) -> Result<(Compression, u64)> {
        const MAP: &str = "engram.token_map";
        const SIZE: &str = "engram.compressed_vocab_size";
        let map: Arc<[u32]> = keys.array(MAP, 1..=MAX_TOKENS)?.into();
        let compressed = if keys.contains(SIZE) {
            keys.bounded(SIZE, 1..=i32::MAX as u64)?
        } else {
            map.iter().max().map_or(1, |&largest| u64::from(largest) + 1)
        };
        keys.require_each(
            MAP,
            &map,
            |&id| u64::from(id) < compressed,
            format_args!("an id below {compressed}"),
        )?;
        let pad = if self.pad_is_mapped {
            keys.bounded(self.pad, 0..=compressed - 1)? as u32
        } else {
            map[keys.bounded(self.pad, 0..=map.len() as u64 - 1)? as usize]
        };
        Ok((Compression { map, pad }, compressed))
    }
}
