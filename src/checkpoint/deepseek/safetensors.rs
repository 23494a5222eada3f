//! Engram tables in DeepSeek's own checkpoint, which stores no hash constants.

use safetensors::Dtype;

use super::{Compression, are_distinct, tokenizer};
use crate::checkpoint::folder::{Folder, Module, json};
use crate::checkpoint::{
    Contents, MAX_HEAD_ROWS, MAX_HEADS_PER_ORDER, MAX_TABLES, MAX_WIDTH, RowPlane, Table,
};
use crate::codec::Codec;
use crate::error::{Result, ensure};
use crate::hash::MAX_NGRAM;
use crate::hash::constants::{engram_multipliers, primes_from};
use crate::hash::token_map::compress;

const MODEL_TYPE: &str = "deepseek_v41";
const MODULE: &str = ".engram.embed.";
/// The values of a row that share a scale.
const BLOCK: u64 = 32;

pub(in crate::checkpoint) fn add_tables(folder: &Folder<'_>, contents: &mut Contents) -> Result<()> {
    let config = &folder.config;
    let layers: Vec<u32> = config.get("engram_layer_ids")?.unwrap_or_default();
    if layers.len() > MAX_TABLES || !are_distinct(&layers) {
        return Err(config.invalid(format_args!(
            "engram_layer_ids is {layers:?}, expected at most {MAX_TABLES} distinct layers"
        )));
    }
    let modules = folder.modules(MODULE)?;
    for (layer, module) in &modules {
        if !layers.contains(layer)
            && let Some(&id) = module.members.values().next()
        {
            let fault = format_args!("is a table on layer {layer}, but engram_layer_ids is {layers:?}");
            return Err(folder.unexpected(id, fault));
        }
    }
    contents.requires_direct_io = !layers.is_empty() || contents.family.starts_with(MODEL_TYPE);
    if layers.is_empty() {
        return Ok(());
    }

    let ngram = config.bounded("engram_max_ngram_size", None, 2..=MAX_NGRAM as u64)? as usize;
    let heads = (ngram - 1) * config.bounded("engram_n_heads", None, 1..=MAX_HEADS_PER_ORDER)? as usize;
    config.check_heads(layers.len(), heads)?;
    let width = config.bounded("engram_head_dim", None, BLOCK..=MAX_WIDTH)?;
    if !width.is_multiple_of(BLOCK) {
        return Err(
            config.invalid(format_args!("engram_head_dim is {width}, expected a multiple of {BLOCK}"))
        );
    }
    // Each layer's primes start after the previous layer's last.
    let mut primes = primes_from(config.bounded("engram_vocab_size", None, 1..=MAX_HEAD_ROWS)?);
    let primes: Vec<Vec<u64>> = layers.iter().map(|_| primes.by_ref().take(heads).collect()).collect();
    let sums: Vec<u64> = primes.iter().map(|primes| primes.iter().sum()).collect();
    if let Some(stated) = config.get::<Vec<u64>>("engram_num_embeddings")?.filter(|stated| *stated != sums) {
        return Err(config.invalid(format_args!(
            "engram_num_embeddings is {stated:?}, expected {sums:?}, the sums of the primes from engram_vocab_size"
        )));
    }

    let compressed = config.require("engram_compressed_vocab_size")?;
    let compression = compression(folder, compressed)?;
    for ((layer, primes), rows) in layers.into_iter().zip(primes).zip(sums) {
        let Some(module) = modules.get(&layer) else {
            return Err(folder.refuse(format_args!(
                "the table is absent: engram_layer_ids names layer {layer}, so expected tensor *layers.{layer}{MODULE}weight"
            )));
        };
        let planes = vec![
            plane(folder, module, "weight", Dtype::F8_E4M3, [rows, width])?,
            plane(folder, module, "scale", Dtype::F8_E8M0, [rows, width / BLOCK])?,
        ];
        let hash = compression.hash(engram_multipliers(layer, ngram, compressed), primes);
        contents.add_table(Table {
            layer,
            hash,
            codec: Codec::Fp8Blocks,
            width: width as usize,
            rows,
            planes,
        });
    }
    Ok(())
}

fn plane(
    folder: &Folder<'_>,
    module: &Module<'_>,
    member: &str,
    dtype: Dtype,
    shape: [u64; 2],
) -> Result<RowPlane> {
    let tensor = module.tensor(member)?;
    if tensor.dtype != dtype || *tensor.shape != shape {
        return Err(folder.mismatch(&tensor, format_args!("{dtype} {shape:?}")));
    }
    Ok(RowPlane::joined(shape[1] as usize, [tensor.extent()]))
}

fn compression(folder: &Folder<'_>, expected: u32) -> Result<Compression> {
    let path = folder.path.join("tokenizer.json");
    let (map, compressed) = compress(&tokenizer::tokens(&path, &json::read(&path)?)?);
    ensure!(
        compressed == expected,
        Checkpoint,
        "{}: its tokens compress to {compressed} ids, expected {expected} as engram_compressed_vocab_size says",
        path.display()
    );
    // The reference code's own config.json calls the key `engram_pad_id`. Under either name it is a
    // token id, not yet compressed.
    let config = &folder.config;
    let fallback = config.get::<u64>("engram_pad_id")?;
    let pad = config.bounded("engram_pad_token_id", fallback, 0..=map.len() as u64 - 1)?;
    Ok(Compression { pad: map[pad as usize], map: map.into() })
}
