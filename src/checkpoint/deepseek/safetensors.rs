//! Engram tables in DeepSeek's own checkpoint, which stores no hash constants.

use safetensors::Dtype;

use super::{Compression, are_distinct, tokenizer};
use crate::checkpoint::folder::{Folder, Module, Tensor, is_input_scale, json};
use crate::checkpoint::{
    Contents, MAX_HEAD_ROWS, MAX_HEADS_PER_ORDER, MAX_TABLES, MAX_WIDTH, RowPlane, Table, unserved,
};
use crate::codec::Codec;
use crate::error::{Error, Result};
use crate::hash::MAX_NGRAM;
use crate::hash::constants::{engram_multipliers, primes_from};
use crate::hash::token_map::compress;

const MODEL_TYPE: &str = "deepseek_v41";
const MODULE: &str = ".engram.embed.";
const CODES: &str = "F8_E4M3, or pairs of FP4 codes in I8 or U8";
const SCALES: &str = "F8_E8M0, or F8_E4M3 beside FP4 codes and a weight_scale_2";
/// The values of a row that share a scale.
const BLOCK: u64 = crate::codec::fp8::BLOCK as u64;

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
    contents.requires_direct_io = !modules.is_empty() || contents.family.starts_with(MODEL_TYPE);
    // Other families use the same key for tables that have other names and another hash.
    let is_other_family = || modules.is_empty() && !unserved::in_folder(folder).is_empty();
    if layers.is_empty() || is_other_family() {
        return Ok(());
    }
    if modules.is_empty() {
        return Err(absent(folder, layers[0]).unserved_form());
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
        let module = modules.get(&layer).ok_or_else(|| absent(folder, layer))?;
        let (codec, planes) = encoding(folder, module, rows, width)?;
        let hash = compression.hash(engram_multipliers(layer, ngram, compressed), primes);
        contents.add_table(Table { layer, hash, codec, width: width as usize, rows, planes });
    }
    Ok(())
}

fn absent(folder: &Folder<'_>, layer: u32) -> Error {
    folder.refuse(format_args!(
        "the table is absent: engram_layer_ids names layer {layer}, so expected tensor *layers.{layer}{MODULE}weight"
    ))
}

/// The types of the codes and of the scales decide the form. Their shapes must then be that form's.
fn encoding(
    folder: &Folder<'_>,
    module: &Module<'_>,
    rows: u64,
    width: u64,
) -> Result<(Codec, Vec<RowPlane>)> {
    let spelling =
        |names: [&'static str; 2]| names.into_iter().find(|name| module.members.contains_key(name));
    let scale_name = spelling(["scale", "weight_scale"]).unwrap_or("scale");
    let scale_2_name = spelling(["scale_2", "weight_scale_2"]);
    let is_known = |member: &str| {
        ["weight", scale_name].contains(&member) || Some(member) == scale_2_name || is_input_scale(member)
    };
    if let Some((_, &id)) = module.members.iter().find(|(member, _)| !is_known(member)) {
        return Err(folder.unserved(id, "is no part of a known form"));
    }
    let weight = module.tensor("weight")?;
    let unknown = |tensor, expected| folder.mismatch(tensor, expected).unserved_form();
    if !matches!(weight.dtype, Dtype::F8_E4M3 | Dtype::I8 | Dtype::U8) {
        return Err(unknown(&weight, CODES));
    }
    let scales = module.tensor(scale_name)?;
    let is_fp8 = weight.dtype == Dtype::F8_E4M3;
    // Bytes that are as many as the values are no pairs of FP4 codes.
    if !is_fp8 && *weight.shape == [rows, width] {
        return Err(unknown(&weight, CODES));
    }
    let codec = match (is_fp8, scales.dtype, scale_2_name) {
        (true, Dtype::F8_E8M0 | Dtype::U8, None) => Codec::Fp8Blocks,
        (false, Dtype::F8_E8M0 | Dtype::U8, None) => Codec::Fp4Blocks,
        (false, Dtype::F8_E4M3, Some(name)) => Codec::nvfp4(module.scale(name)?),
        _ => return Err(unknown(&scales, SCALES)),
    };
    let plane = |tensor: Tensor<'_>, columns: u64| {
        if *tensor.shape != [rows, columns] {
            return Err(folder.mismatch(&tensor, format_args!("{} {:?}", tensor.dtype, [rows, columns])));
        }
        Ok(RowPlane::joined(columns as usize, [tensor.extent()]))
    };
    let codes = plane(weight, if is_fp8 { width } else { width / 2 })?;
    let scales = plane(scales, width / codec.width_multiple() as u64)?;
    Ok((codec, vec![codes, scales]))
}

fn compression(folder: &Folder<'_>, expected: u32) -> Result<Compression> {
    let path = folder.path.join("tokenizer.json");
    let (map, compressed) = compress(&tokenizer::tokens(&path, &json::read(&path)?)?);
    if compressed != expected {
        let fault = format!(
            "its tokens compress to {compressed} ids, expected {expected} as engram_compressed_vocab_size says"
        );
        return Err(Error::in_checkpoint(&path, fault));
    }
    // The reference code's own config.json calls the key `engram_pad_id`. Under either name it is a
    // token id, not yet compressed.
    let config = &folder.config;
    let fallback = config.get::<u64>("engram_pad_id")?;
    let pad = config.bounded("engram_pad_token_id", fallback, 0..=map.len() as u64 - 1)?;
    Ok(Compression { pad: map[pad as usize], map: map.into() })
}
