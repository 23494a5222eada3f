//! Gemma's per-layer embeddings: one table, whose row id is the token id.

use safetensors::Dtype;

use super::folder::{Folder, is_draft};
use super::gguf::{Gguf, JOINED, JOINED_STEM};
use super::{Contents, Extent, MAX_WIDTH, RowPlane, Table};
use crate::codec::Codec;
use crate::error::Result;
use crate::hash::NgramHash;

const MODULE: &str = "embed_tokens_per_layer.";

pub(super) fn add_from_folder(folder: &Folder<'_>, contents: &mut Contents) -> Result<()> {
    let mut found = folder.names().filter(|(_, name)| name.contains(MODULE) && !is_draft(name));
    let Some((id, name)) = found.next().filter(|_| contents.tables.is_empty()) else { return Ok(()) };
    let is_weight = |name: &str| name.strip_suffix("weight").is_some_and(|stem| stem.ends_with(MODULE));
    let stranger = if is_weight(name) { found.next().map(|(other, _)| other) } else { Some(id) };
    if let Some(stranger) = stranger {
        return Err(folder.unserved(stranger, "is no part of a known form, expected one plain weight"));
    }
    let tensor = folder.tensor(id)?;
    let is_plain = matches!(tensor.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32);
    // ggml has the same names for these.
    let codec = Codec::ggml(&tensor.dtype.to_string()).filter(|_| is_plain);
    let codec = codec.ok_or_else(|| folder.mismatch(&tensor, "BF16, F16 or F32").unserved_form())?;
    let [rows @ 1..=u64::MAX, width @ 1..=MAX_WIDTH] = tensor.shape[..] else {
        return Err(folder.mismatch(&tensor, format_args!("rows of 1 to {MAX_WIDTH} values")));
    };
    contents.add_table(table(codec, rows, width as usize, tensor.extent()));
    Ok(())
}

pub(super) fn add_from_gguf(gguf: &Gguf, contents: &mut Contents) -> Result<()> {
    if !gguf.architecture.starts_with("gemma") || !gguf.contains(JOINED) {
        return Ok(());
    }
    gguf.refuse_siblings(JOINED_STEM, None)?;
    let stored = gguf.row_tensor(JOINED, None, 1)?;
    contents.add_table(table(stored.codec, stored.rows, stored.width, stored.tensor.extent));
    Ok(())
}

/// The model reads it before its first layer.
fn table(codec: Codec, rows: u64, width: usize, extent: Extent) -> Table {
    let planes = vec![RowPlane::joined(codec.row_bytes(width), [extent])];
    Table { layer: 0, hash: NgramHash::absent(rows), codec, width, rows, planes }
}
