//! Qwen's tables in a Hugging Face folder.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;

use super::Geometry;
use super::shards::{self, Shard, Sharding, TABLE};
use crate::checkpoint::folder::{Folder, Module, Tensor, is_input_scale};
use crate::checkpoint::{Contents, RowPlane, Table};
use crate::codec::Codec;
use crate::error::{Error, Result};

const MODULE: &str = ".ple.ple_embedding.";
const DTYPES: &str = "BF16, F16, F32, F8_E4M3, or U8 holding NVFP4 rows of whole blocks of 16";
/// The values of an NVFP4 row that share a scale.
const NVFP4_BLOCK: u64 = crate::codec::fp4::NVFP4_BLOCK as u64;

pub(in crate::checkpoint) fn add_tables(folder: &Folder<'_>, contents: &mut Contents) -> Result<()> {
    let geometries = Geometry::derive(&folder.config)?;
    let modules = folder.modules(MODULE)?;
    let ids: Vec<u32> = geometries.iter().map(|geometry| geometry.layer + 1).collect();
    for (&layer, module) in modules.iter().filter(|(layer, _)| !ids.contains(&layer.wrapping_add(1))) {
        if let Some((_, &id)) = module.members.iter().find(|(member, _)| member.starts_with(TABLE)) {
            let fault = format_args!(
                "is a table on layer {layer}, but ple_layer_ids, which counts from 1, is {ids:?}"
            );
            return Err(folder.unexpected(id, fault));
        }
    }
    let holds_table = |module: &Module<'_>| module.members.keys().any(|member| member.starts_with(TABLE));
    if let Some(first) = geometries.first().filter(|_| !modules.values().any(holds_table)) {
        // Some quantised models keep it in a file of their own format, which the index leaves out.
        return Err(absent(folder, first.layer).unserved_form());
    }
    for geometry in geometries {
        let layer = geometry.layer;
        let module = modules.get(&layer).ok_or_else(|| absent(folder, layer))?;
        contents.add_table(table(folder, module, geometry)?);
    }
    Ok(())
}

fn absent(folder: &Folder<'_>, layer: u32) -> Error {
    folder.refuse(format_args!(
        "the table is absent: ple_layer_ids names layer {}, so expected tensors *layers.{layer}{MODULE}{TABLE}.*",
        layer + 1
    ))
}

fn table(folder: &Folder<'_>, module: &Module<'_>, mut geometry: Geometry) -> Result<Table> {
    let derived_rows = geometry.padded_rows();
    // Stored constants override derived ones, as they do when the reference loads its buffers.
    let hash = &mut geometry.hash;
    for (member, values, min) in [
        ("layer_multipliers", &mut hash.multipliers, i64::MIN),
        ("ngram_heads_vocab_sizes", &mut hash.head_sizes, 1),
        ("ngram_heads_offsets", &mut hash.head_offsets, 0),
    ] {
        if let Some(tensor) = module.optional(member)? {
            *values = stored_constants(folder, &tensor, values.len(), min)?;
        }
    }

    let shards = shards::find(folder, module)?;
    let (codec, planes) = encoding(folder, module, &shards, geometry.width as u64)?;
    // The reference sizes the table from the config, even when stored heads need less.
    let rows = shards::total_rows(&shards);
    let fits_config = rows == derived_rows && rows >= geometry.hash.addressed_rows();
    let sharding = Sharding {
        rows: if fits_config { rows } else { geometry.padded_rows() },
        parts: folder.config.bounded("split_ngram_parts", Some(512), 1..=u32::MAX.into())?,
    };
    sharding.check(folder, module.prefix, &shards)?;
    Ok(Table { layer: geometry.layer, hash: geometry.hash, codec, width: geometry.width, rows, planes })
}

/// Chooses the codec by the first shard's dtype, and requires the other shards to match.
fn encoding(
    folder: &Folder<'_>,
    module: &Module<'_>,
    shards: &BTreeMap<u32, Shard<'_>>,
    width: u64,
) -> Result<(Codec, Vec<RowPlane>)> {
    let weights: Vec<&Tensor<'_>> = shards.values().map(|shard| &shard.weight).collect();
    let dtype = weights[0].dtype;
    let (columns, row_bytes) = match dtype {
        Dtype::BF16 | Dtype::F16 => (width, 2 * width),
        Dtype::F32 => (width, 4 * width),
        Dtype::F8_E4M3 => (width, width),
        Dtype::U8 if width.is_multiple_of(NVFP4_BLOCK) => (width / 2, width / 2),
        _ if weights.iter().any(|weight| weight.dtype != dtype) => {
            return Err(folder.mismatch(weights[0], DTYPES));
        }
        _ => return Err(folder.mismatch(weights[0], DTYPES).unserved_form()),
    };
    for weight in &weights {
        if weight.dtype != dtype
            || !matches!(weight.shape[..], [rows, stored] if rows > 0 && stored == columns)
        {
            return Err(folder.mismatch(weight, format_args!("{dtype} [rows, {columns}]")));
        }
    }
    let table_scale = module.optional(&format!("{TABLE}.weight_scale"))?;
    let has_own_scale = |shard: &Shard<'_>| module.members.contains_key(&*shard.scale_name());
    let shards_have_scales = dtype == Dtype::U8
        || (dtype == Dtype::F8_E4M3 && table_scale.is_none() && shards.values().any(has_own_scale));
    // Any other tensor, such as a zero point, may change the values. Ignoring it would give no error.
    let mut used: BTreeSet<String> = shards.values().map(|shard| format!("{}.weight", shard.stem)).collect();
    used.extend(shards.values().filter(|_| shards_have_scales).map(Shard::scale_name));
    match dtype {
        Dtype::F8_E4M3 => used.extend([format!("{TABLE}.weight_scale")]),
        Dtype::U8 => used.extend([format!("{TABLE}.weight_scale_2")]),
        _ => {}
    }
    let is_unknown =
        |member: &str| member.starts_with(TABLE) && !used.contains(member) && !is_input_scale(member);
    if let Some((_, &id)) = module.members.iter().find(|(member, _)| is_unknown(member)) {
        return Err(folder.unserved(id, format_args!("has no place in a {dtype} table that is served")));
    }

    let mut planes = vec![RowPlane::joined(row_bytes as usize, weights.iter().map(|weight| weight.extent()))];
    let scalar = |name| module.scale(&format!("{TABLE}.{name}"));
    let codec = match dtype {
        Dtype::F8_E4M3 if shards_have_scales => {
            let own = |shard: &Shard<'_>| Ok((module.tensor(&shard.scale_name())?, shard.weight.shape[0]));
            row_scales(folder, &shards.values().map(own).collect::<Result<Vec<_>>>()?, &mut planes)?
        }
        Dtype::F8_E4M3 => match table_scale.filter(|scales| !scales.is_scalar()) {
            Some(scales) => row_scales(folder, &[(scales, shards::total_rows(shards))], &mut planes)?,
            None => Codec::fp8(scalar("weight_scale")?),
        },
        Dtype::U8 => {
            planes.push(block_scales(folder, module, shards, width / NVFP4_BLOCK)?);
            Codec::nvfp4(scalar("weight_scale_2")?)
        }
        // ggml has the same names for these.
        _ => Codec::ggml(&dtype.to_string()).ok_or_else(|| folder.mismatch(weights[0], DTYPES))?,
    };
    Ok((codec, planes))
}

/// Adds the plane of one scale for each row. Each tensor comes with the number of rows that it scales.
fn row_scales(
    folder: &Folder<'_>,
    tensors: &[(Tensor<'_>, u64)],
    planes: &mut Vec<RowPlane>,
) -> Result<Codec> {
    let dtype = tensors[0].0.dtype;
    for (scales, rows) in tensors {
        if !matches!(dtype, Dtype::BF16 | Dtype::F32)
            || !matches!(scales.shape[..], [count] | [count, 1] if count == *rows)
        {
            return Err(folder.mismatch(
                scales,
                format_args!("one BF16 or F32 value for the table, or one for each of {rows} rows"),
            ));
        }
        if scales.dtype != dtype {
            return Err(folder.mismatch(scales, format_args!("{dtype} as in {}", tensors[0].0.name)));
        }
    }
    let scale_bytes = dtype.bitsize() / 8;
    planes.push(RowPlane::joined(scale_bytes, tensors.iter().map(|(scales, _)| scales.extent())));
    Ok(Codec::Fp8Rows { scale_bytes })
}

fn block_scales(
    folder: &Folder<'_>,
    module: &Module<'_>,
    shards: &BTreeMap<u32, Shard<'_>>,
    blocks: u64,
) -> Result<RowPlane> {
    let extents = shards.values().map(|shard| {
        let scales = module.tensor(&shard.scale_name())?;
        let shape = [shard.weight.shape[0], blocks];
        if scales.dtype != Dtype::F8_E4M3 || *scales.shape != shape {
            return Err(folder.mismatch(&scales, format_args!("F8_E4M3 {shape:?}")));
        }
        Ok(scales.extent())
    });
    Ok(RowPlane::joined(blocks as usize, extents.collect::<Result<Vec<_>>>()?))
}

fn stored_constants(folder: &Folder<'_>, tensor: &Tensor<'_>, count: usize, min: i64) -> Result<Vec<u64>> {
    if tensor.dtype != Dtype::I64 || *tensor.shape != [count as u64] {
        return Err(folder.mismatch(tensor, format_args!("I64 [{count}]")));
    }
    let bytes = folder.read(tensor)?;
    let values = bytes.as_chunks().0.iter().map(|&bytes| match i64::from_le_bytes(bytes) {
        value if value >= min => Ok(value as u64),
        value => Err(folder.invalid(tensor, format_args!("holds {value}, expected at least {min}"))),
    });
    values.collect()
}
