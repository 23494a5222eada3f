//! Qwen's table in GGUF: one tensor, or one for each head.

use crate::checkpoint::gguf::{Gguf, JOINED, JOINED_STEM, Keys, RowTensor};
use crate::checkpoint::{Contents, MAX_HEAD_ROWS, MAX_HEADS_PER_ORDER, RowPlane, Table, decimal};
use crate::error::Result;
use crate::hash::constants::running_offsets;
use crate::hash::{Lookback, MAX_NGRAM, NgramHash};

/// Other architectures use the same keys or tensor names with other meanings.
const ARCHITECTURES: [&str; 2] = ["qwen4exp", "qwen4moe"];
const PER_HEAD: &str = "ple_ngram_embd.";

pub(in crate::checkpoint) fn add_tables(gguf: &Gguf, contents: &mut Contents) -> Result<()> {
    let keys = gguf.keys(&gguf.architecture);
    let per_head: Vec<&str> = gguf.names().filter(|name| name.starts_with(PER_HEAD)).collect();
    let has_table = keys.len("ple.layers").is_some_and(|layers| layers > 0)
        || gguf.contains(JOINED)
        || !per_head.is_empty();
    if !ARCHITECTURES.contains(&&*gguf.architecture) || !has_table {
        return Ok(());
    }
    let layer = keys.array("ple.layers", 1..=1)?[0];
    let hash = hash(gguf, &keys)?;
    let width = keys.optional("embedding_length_per_layer_input")?;
    if !gguf.contains(JOINED) && per_head.is_empty() {
        return Err(gguf.absent_table(JOINED));
    }

    let (tensors, counts) = if per_head.is_empty() {
        let joined = gguf.row_tensor(JOINED, width, hash.addressed_rows())?;
        let rows = joined.rows;
        (vec![joined], vec![rows])
    } else {
        keys.require_offsets("ple.head_offsets", &hash.head_offsets, &running_offsets(&hash.head_sizes))?;
        (head_tensors(gguf, &per_head, width, &hash.head_sizes)?, hash.head_sizes.clone())
    };
    let shards = tensors.iter().zip(&counts).map(|(tensor, &rows)| tensor.slice(0, rows));
    let first = &tensors[0];
    let planes = vec![RowPlane::joined(first.row_bytes(), shards)];
    let codec = gguf.with_scale(JOINED_STEM, &first.codec)?;
    let rows = counts.iter().sum();
    contents.tables.push(Table { layer, hash, codec, width: first.width, rows, planes });
    contents.table_tensors.extend(tensors.into_iter().map(|rows| rows.tensor.extent));
    Ok(())
}

fn hash(gguf: &Gguf, keys: &Keys<'_>) -> Result<NgramHash> {
    let ngram = keys.bounded("ple.ngram_size", 2..=MAX_NGRAM as u64)? as usize;
    let heads = (ngram - 1) * keys.bounded("ple.heads_per_ngram", 1..=MAX_HEADS_PER_ORDER)? as usize;
    // Converters store multipliers as signed or as unsigned. Only their 64 bits matter.
    let multipliers: Vec<i128> = keys.array("ple.layer_multipliers", ngram..=ngram)?;
    Ok(NgramHash {
        lookback: Lookback::Boundary { eos: keys.integer("ple.eos_token_id")? },
        vocab_size: vocab_size(gguf, keys)?,
        multipliers: multipliers.into_iter().map(|multiplier| multiplier as u64).collect(),
        head_sizes: keys.bounded_array("ple.head_vocab_sizes", heads, 1..=MAX_HEAD_ROWS)?,
        head_offsets: keys.bounded_array("ple.head_offsets", heads, 0..=i64::MAX as u64)?,
    })
}

fn vocab_size(gguf: &Gguf, keys: &Keys<'_>) -> Result<u32> {
    if keys.contains("vocab_size") {
        return Ok(keys.bounded("vocab_size", 1..=u32::MAX.into())? as u32);
    }
    // A file that holds nothing but the table has no vocabulary, and the hash needs none.
    if gguf.names().all(|name| name.starts_with(JOINED_STEM) || name.starts_with(PER_HEAD))
        && !gguf.keys("tokenizer.ggml").contains("tokens")
    {
        return Ok(u32::MAX);
    }
    let embedded = gguf.dims("token_embd.weight").and_then(|dims| dims.get(1).copied());
    let sizes = [gguf.keys("tokenizer.ggml").len("tokens"), embedded].into_iter().flatten();
    sizes.filter_map(|size| u32::try_from(size).ok()).find(|&size| size > 0).ok_or_else(|| {
        gguf.invalid(format_args!(
            "the vocabulary's size is missing: expected key {}, key tokenizer.ggml.tokens or tensor token_embd.weight",
            keys.name("vocab_size")
        ))
    })
}

fn head_tensors(gguf: &Gguf, found: &[&str], width: Option<u64>, sizes: &[u64]) -> Result<Vec<RowTensor>> {
    if gguf.contains(JOINED) {
        return Err(gguf
            .invalid(format_args!("it has both {JOINED} and {}, expected one form of the table", found[0])));
    }
    let names: Vec<String> = (0..sizes.len()).map(|head| format!("{PER_HEAD}{head}.weight")).collect();
    let tensors = names.iter().zip(sizes).map(|(name, &rows)| gguf.row_tensor(name, width, rows));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let form = |rows: &RowTensor| (rows.tensor.kind.name, rows.width);
    let (kind, width) = form(&tensors[0]);
    if let Some(odd) = tensors.iter().find(|rows| form(rows) != (kind, width)) {
        return Err(gguf.mismatch(&odd.tensor, format_args!("{kind} [{width}, rows] as in {}", names[0])));
    }
    if let Some(extra) = found.iter().find(|found| !names.iter().any(|name| name == *found)) {
        let error = gguf
            .invalid(format_args!("tensor {extra} belongs to no head, expected only {} heads", sizes.len()));
        // One head too many is damage. Anything else, such as a head's scale, is another form.
        let is_head = extra[PER_HEAD.len()..].strip_suffix(".weight").and_then(decimal).is_some();
        return Err(if is_head { error } else { error.unserved_form() });
    }
    Ok(tensors)
}
