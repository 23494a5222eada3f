//! Qwen's tables in a Hugging Face folder.

use std::collections::BTreeMap;

use half::bf16;
use safetensors::Dtype;

use super::Geometry;
use super::shards::{self, Cut, Shard, TABLE};
use crate::checkpoint::folder::{Folder, Module, Tensor};
use crate::checkpoint::{Contents, RowPlane, Table};
use crate::codec::Codec;
use crate::error::Result;

const MODULE: &str = ".ple.ple_embedding.";
/// The values of an NVFP4 row that share a scale.
const NVFP4_BLOCK: u64 = 16;

pub(in crate::checkpoint) fn add_tables(folder: &Folder<'_>, contents: &mut Contents) -> Result<()> {
    let (geometries, modules) = (Geometry::derive(&folder.config)?, folder.modules(MODULE)?);
    let ids: Vec<u32> = geometries.iter().map(|geometry| geometry.layer + 1).collect();
    for (&layer, module) in modules.iter().filter(|(layer, _)| !ids.contains(&layer.wrapping_add(1))) {
        if let Some((_, &id)) = module.members.iter().find(|(member, _)| member.starts_with(TABLE)) {
            let fault = format_args!(
                "is a table on layer {layer}, but ple_layer_ids, which counts from 1, is {ids:?}"
            );
            return Err(folder.unexpected(id, fault));
        }
    }
    for geometry in geometries {
        let layer = geometry.layer;
        let Some(module) = modules.get(&layer) else {
            return Err(folder.refuse(format_args!(
                "the table is absent: ple_layer_ids names layer {}, so expected tensors *layers.{layer}{MODULE}{TABLE}.*",
                layer + 1
            )));
        };
        contents.add_table(table(folder, module, geometry)?);
    }
    Ok(())
}

fn table(folder: &Folder<'_>, module: &Module<'_>, mut geometry: Geometry) -> Result<Table> {
    let derived_rows = geometry.padded_rows();
    // Stored constants win, as they do when the reference loads its buffers.
    let hash = &mut geometry.hash;
    for (member, values, least) in [
        ("layer_multipliers", &mut hash.multipliers, i64::MIN),
        ("ngram_heads_vocab_sizes", &mut hash.head_sizes, 1),
        ("ngram_heads_offsets", &mut hash.head_offsets, 0),
    ] {
        if let Some(tensor) = module.optional(member)? {
            *values = stored_constants(folder, &tensor, values.len(), least)?;
        }
    }

    let shards = shards::find(folder, module)?;
    let (codec, planes) = encoding(folder, module, &shards, geometry.width as u64)?;
    // The reference sizes the table from the config, even when stored heads need less.
    let rows = shards::total_rows(&shards);
    let fits_config = rows == derived_rows && rows >= geometry.hash.addressed_rows();
    let cut = Cut {
        rows: if fits_config { rows } else { geometry.padded_rows() },
        parts: folder.config.bounded("split_ngram_parts", Some(512), 1..=u32::MAX.into())?,
    };
    cut.check(folder, module.prefix, &shards)?;
    Ok(Table { layer: geometry.layer, hash: geometry.hash, codec, width: geometry.width, rows, planes })
}

/// Decides by the first shard's dtype, and holds the other shards to it.
fn encoding(
    folder: &Folder<'_>,
    module: &Module<'_>,
    shards: &BTreeMap<u32, Shard<'_>>,
    width: u64,
) -> Result<(Codec, Vec<RowPlane>)> {
    let weights: Vec<&Tensor<'_>> = shards.values().map(|shard| &shard.weight).collect();
    let dtype = weights[0].dtype;
    let (columns, row_bytes) = match dtype {
        Dtype::BF16 => (width, 2 * width),
        Dtype::F8_E4M3 => (width, width),
        Dtype::U8 if width.is_multiple_of(NVFP4_BLOCK) => (width / 2, width / 2),
        _ => {
            return Err(
                folder.mismatch(weights[0], "BF16, F8_E4M3, or U8 holding NVFP4 rows of whole blocks of 16")
            );
        }
    };
    for weight in &weights {
        if weight.dtype != dtype
            || !matches!(weight.shape[..], [rows, stored] if rows > 0 && stored == columns)
        {
            return Err(folder.mismatch(weight, format_args!("{dtype} [rows, {columns}]")));
        }
    }
    // Decoding a shard without a companion that it has would give wrong values and no error.
    for Shard { stem, .. } in shards.values().filter(|shard| shard.stem != TABLE) {
        let start = format!("{stem}.");
        let mut companions =
            module.members.range(&*start..).map_while(|(name, &id)| Some((name.strip_prefix(&start)?, id)));
        let is_used = |part| part == "weight" || (part == "weight_scale" && dtype == Dtype::U8);
        if let Some((_, id)) = companions.find(|(part, _)| !is_used(*part)) {
            return Err(folder.unexpected(id, format_args!("has no place in a {dtype} table that is served")));
        }
    }

    let mut planes = vec![RowPlane::joined(row_bytes as usize, weights.iter().map(|weight| weight.extent()))];
    let scalar = |name| scale(folder, &module.tensor(&format!("{TABLE}.{name}"))?);
    let codec = match dtype {
        Dtype::BF16 => Codec::Bf16,
        Dtype::F8_E4M3 => Codec::fp8(scalar("weight_scale")?),
        _ => {
            planes.push(block_scales(folder, module, shards, width / NVFP4_BLOCK)?);
            Codec::nvfp4(scalar("weight_scale_2")?)
        }
    };
    Ok((codec, planes))
}

fn block_scales(
    folder: &Folder<'_>,
    module: &Module<'_>,
    shards: &BTreeMap<u32, Shard<'_>>,
    blocks: u64,
) -> Result<RowPlane> {
    let extents = shards.values().map(|Shard { stem, weight }| {
        let (scales, shape) = (module.tensor(&format!("{stem}.weight_scale"))?, [weight.shape[0], blocks]);
        if scales.dtype != Dtype::F8_E4M3 || *scales.shape != shape {
            return Err(folder.mismatch(&scales, format_args!("F8_E4M3 {shape:?}")));
        }
        Ok(scales.extent())
    });
    Ok(RowPlane::joined(blocks as usize, extents.collect::<Result<Vec<_>>>()?))
}

fn stored_constants(folder: &Folder<'_>, tensor: &Tensor<'_>, count: usize, least: i64) -> Result<Vec<u64>> {
    if tensor.dtype != Dtype::I64 || *tensor.shape != [count as u64] {
        return Err(folder.mismatch(tensor, format_args!("I64 [{count}]")));
    }
    let bytes = folder.read(tensor)?;
    let values = bytes.as_chunks().0.iter().map(|&bytes| match i64::from_le_bytes(bytes) {
        value if value >= least => Ok(value as u64),
        value => Err(folder.invalid(tensor, format_args!("holds {value}, expected at least {least}"))),
    });
    values.collect()
}

fn scale(folder: &Folder<'_>, tensor: &Tensor<'_>) -> Result<f32> {
    let is_scalar = tensor.shape.iter().all(|&dim| dim == 1);
    let bytes = if is_scalar { folder.read(tensor)? } else { Vec::new() };
    let scale = match (tensor.dtype, &bytes[..]) {
        (Dtype::BF16, &[a, b]) => bf16::from_le_bytes([a, b]).to_f32(),
        (Dtype::F32, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]),
        _ => return Err(folder.mismatch(tensor, "one BF16 or F32 value")),
    };
    if !(scale.is_finite() && scale > 0.0) {
        return Err(folder.invalid(tensor, format_args!("is {scale}, expected a finite positive scale")));
    }
    Ok(scale)
}
