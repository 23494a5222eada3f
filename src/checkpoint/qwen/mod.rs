//! Qwen's per-layer embedding (PLE) tables in safetensors.

mod geometry;

use std::collections::BTreeSet;

use half::bf16;
use safetensors::Dtype;

pub(crate) use geometry::Geometry;

#[cfg(any(test, feature = "cli"))]
pub(crate) use super::folder::ModelConfig;
use super::folder::{Folder, Tensor, layer_number};
use super::{RowPlane, Table};
use crate::codec::Codec;
use crate::error::{Result, ensure, error};

const MODULE: &str = ".ple.ple_embedding.";

pub(super) fn tables(folder: &mut Folder) -> Result<Vec<Table>> {
    Geometry::derive(&folder.config)?.into_iter().map(|geometry| table(folder, geometry)).collect()
}

fn table(folder: &mut Folder, mut geometry: Geometry) -> Result<Table> {
    let prefix = module_prefix(folder, geometry.layer)?;
    let derived_rows = geometry.padded_rows();
    // Stored constants win, as they do when the reference loads its buffers.
    let hash = &mut geometry.hash;
    for (name, values, least) in [
        ("layer_multipliers", &mut hash.multipliers, i64::MIN),
        ("ngram_heads_vocab_sizes", &mut hash.head_sizes, 1),
        ("ngram_heads_offsets", &mut hash.head_offsets, 0),
    ] {
        let name = format!("{prefix}{name}");
        if folder.contains(&name) {
            *values = stored_constants(folder, &name, values.len(), least)?;
        }
    }

    let tensors = shards(folder, &prefix)?;
    let (dtype, width) = (tensors[0].dtype, geometry.width);
    let codec = match dtype {
        Dtype::BF16 => Codec::Bf16,
        Dtype::F8_E4M3 => Codec::fp8(scale(folder, &format!("{prefix}ngram_embedding.weight_scale"))?),
        _ => return Err(folder.mismatch(&tensors[0], "BF16 or F8_E4M3")),
    };
    let mut shards = Vec::new();
    let mut rows = 0u64;
    for tensor in tensors {
        if tensor.dtype != dtype
            || !matches!(tensor.shape[..], [rows, columns] if rows > 0 && columns == width)
        {
            return Err(folder.mismatch(&tensor, format_args!("{dtype} [rows, {width}]")));
        }
        shards.push((rows, tensor.extent));
        rows = rows.saturating_add(tensor.shape[0] as u64);
    }
    ensure!(
        rows == geometry.padded_rows() || (rows == derived_rows && rows >= geometry.addressed_rows()),
        Checkpoint,
        "{}: {prefix}ngram_embedding has {rows} rows in {} shards, expected {} rows; is its last shard missing?",
        folder.path.display(),
        shards.len(),
        geometry.padded_rows()
    );
    let planes = vec![RowPlane { bytes: codec.row_bytes(width), shards }];
    Ok(Table { layer: geometry.layer, hash: geometry.hash, codec, width, rows, planes })
}

/// The start of the names of a layer's PLE tensors, which depends on the class that saved them.
fn module_prefix(folder: &Folder, layer: u32) -> Result<String> {
    let prefixes: BTreeSet<&str> = folder
        .names()
        .filter(|name| !name.starts_with("mtp."))
        .filter_map(|name| name.split_once(MODULE))
        .map(|(before, _)| before)
        .filter(|before| layer_number(before) == Some(layer))
        .collect();
    match prefixes.first() {
        Some(before) if prefixes.len() == 1 => Ok(format!("{before}{MODULE}")),
        _ => Err(error!(
            Checkpoint,
            "{}: ple_layer_ids names layer {}, so expected one set of tensors *layers.{layer}{MODULE}*, found {}",
            folder.path.display(),
            layer + 1,
            prefixes.len()
        )),
    }
}

/// The table's tensors in numeric order. There is at least one.
fn shards(folder: &mut Folder, prefix: &str) -> Result<Vec<Tensor>> {
    let stem = format!("{prefix}ngram_embedding.shard_");
    let number = |name: &str| name.strip_prefix(&stem)?.strip_suffix(".weight")?.parse::<u32>().ok();
    let whole = format!("{prefix}ngram_embedding.weight");
    match folder.names().filter_map(number).max() {
        None if folder.contains(&whole) => Ok(vec![folder.tensor(&whole)?]),
        last => {
            (0..=last.unwrap_or(0)).map(|shard| folder.tensor(&format!("{stem}{shard}.weight"))).collect()
        }
    }
}

fn stored_constants(folder: &mut Folder, name: &str, count: usize, least: i64) -> Result<Vec<u64>> {
    let tensor = folder.tensor(name)?;
    if tensor.dtype != Dtype::I64 || tensor.shape != [count] {
        return Err(folder.mismatch(&tensor, format_args!("I64 [{count}]")));
    }
    let bytes = folder.read(&tensor)?;
    let values = bytes.as_chunks().0.iter().map(|&bytes| match i64::from_le_bytes(bytes) {
        value if value >= least => Ok(value as u64),
        value => Err(folder.invalid(&tensor, format_args!("holds {value}, expected at least {least}"))),
    });
    values.collect()
}

fn scale(folder: &mut Folder, name: &str) -> Result<f32> {
    let tensor = folder.tensor(name)?;
    let is_scalar = tensor.shape.iter().all(|&dim| dim == 1);
    let bytes = if is_scalar { folder.read(&tensor)? } else { Vec::new() };
    let scale = match (tensor.dtype, &bytes[..]) {
        (Dtype::BF16, &[a, b]) => bf16::from_le_bytes([a, b]).to_f32(),
        (Dtype::F32, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]),
        _ => return Err(folder.mismatch(&tensor, "one BF16 or F32 value")),
    };
    if !(scale.is_finite() && scale > 0.0) {
        return Err(folder.invalid(&tensor, format_args!("is {scale}, expected a finite positive scale")));
    }
    Ok(scale)
}
