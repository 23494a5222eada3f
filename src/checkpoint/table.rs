//! An n-gram table: a hash rule, a row codec and extents.

use super::Extent;
use crate::codec::{Codec, Dtype};
use crate::error::{Result, ensure};
use crate::hash::{NgramHash, Sequence};

/// One layer's n-gram table.
///
/// # Forms
///
/// | Model | Files | Tensors | Rows |
/// |---|---|---|---|
/// | Qwen PLE (`qwen4_exp`, `qwen4_moe`) | safetensors, one file or an index | `ngram_embedding.` + `shard_N.weight`, `shards.N.weight` or `weight`, under any prefix | BF16, F16 or F32; FP8 E4M3 with a BF16 or F32 `weight_scale`, one for the table or one for each row; NVFP4 with a `weight_scale` beside each shard and one `weight_scale_2` |
/// | | GGUF `qwen4exp`, `qwen4moe` | `per_layer_token_embd.weight`, or `ple_ngram_embd.H.weight` for each head | a ggml row type |
/// | DeepSeek V4.1 Engram | safetensors | `layers.L.engram.embed.weight`, with `scale` or `weight_scale` | E4M3 or MXFP4 codes, and an E8M0 scale for every 32; NVFP4, with one `weight_scale_2` |
/// | | GGUF `deepseek41` A, with the key `engram.encoding` | `blk.L.engram_embd.weight`, as I8 | 256 E4M3 codes, then their 8 scales |
/// | | B, with `engram.key_length` | `blk.L.engram_embd.weight` | a ggml row type |
/// | | C, with `ple.layers` | `per_layer_token_embd.weight`, for all layers | a ggml row type |
/// | Gemma's per-layer embeddings | safetensors | `embed_tokens_per_layer.weight` | BF16, F16 or F32 |
/// | | GGUF `gemma*` | `per_layer_token_embd.weight` | a ggml row type |
///
/// The ggml row types are F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, IQ4_XS, MXFP4 and Q2_K to Q6_K.
/// They decode to the f32 values of the `gguf` package; those and FP4's are rounded to nearest-even for BF16
/// output. FP8 values are BF16, widened for F32 output. Raw output is the stored bytes, unchecked and unscaled,
/// codes before scales. Row ids count from the start of their own layer's table in every form.
///
/// **Type 43** of ggml has two published layouts, and both are row types: a byte of E4M3 for each value, or MXFP8,
/// in which an E8M0 scale comes before every 32 codes. The room that the tensor takes in its file tells them apart.
///
/// **A GGUF table's scale.** One F32 in a tensor such as `per_layer_token_embd.scale` multiplies every value of a
/// Qwen or Engram table.
///
/// **A table in a GGUF of its own** also opens alone. It states no vocabulary, so it then takes any token id. When
/// it is opened with its model, the keys that both files have must agree.
///
/// **Gemma.** The table has no hash. Its layer is 0, a row's id is the token's, and the model's own factor is left
/// to the application.
///
/// **Qwen.** A token needs 16 rows of 160 values, as published. In safetensors the geometry comes from
/// `config.json`, with any number of PLE layers, and stored multipliers, head sizes and offsets win over derived
/// ones, as in transformers. The boundary token is the first `eos_token_id` of `config.json`, or `ple.eos_token_id`
/// in GGUF, never that of the tokenizer or `generation_config.json`. A masked token is hashed as that token. Pass
/// image and video placeholders under their original ids. An FP8 value is the code times the scale, rounded to
/// BF16; a NaN code gives NaN, as in transformers. Scales for each row have the shape `[rows]` or `[rows, 1]`, in
/// one `weight_scale` or in one beside each shard. They are not checked, and a NaN among them gives a row of NaN.
/// Their encodings are `e4m3_row_bf16` and `e4m3_row_f32`.
///
/// **Engram.** A token needs 24 rows of 256 values in each of two layers. DeepSeek's own checkpoint stores no hash
/// constants: they are derived from `config.json` and `tokenizer.json`, which must be in the folder. A masked
/// position gets rows of +0.0 with no read, and hides what precedes it. An FP8 value is rounded to the nearest
/// BF16, ties to even, and keeps its sign at zero. A NaN code, a scale of 255 or an overflow fails the request,
/// naming the tensor and row. In FP4 those give NaN or infinity. V4.1 requires direct I/O in every form.
#[derive(Debug)]
pub struct Table {
    pub(crate) layer: u32,
    pub(crate) hash: NgramHash,
    pub(crate) codec: Codec,
    pub(crate) width: usize,
    pub(crate) rows: u64,
    /// A stored row is its bytes in each plane, joined in this order.
    pub(crate) planes: Vec<RowPlane>,
}

/// A part of every row, such as the codes or the scales.
#[derive(Debug)]
pub(crate) struct RowPlane {
    /// The bytes that one row has in this plane.
    pub bytes: usize,
    /// Each shard's first row and extent, ascending from row 0. A shard ends where the next starts.
    pub shards: Vec<(u64, Extent)>,
}

impl Table {
    /// The model's number for the layer, from 0.
    pub fn layer(&self) -> u32 {
        self.layer
    }

    /// The number of stored rows.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Rows for each token.
    pub fn heads(&self) -> usize {
        self.hash.heads()
    }

    /// Values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Bytes in a row that is delivered as `dtype`.
    pub fn row_bytes(&self, dtype: Dtype) -> usize {
        match dtype {
            Dtype::Raw => self.codec.row_bytes(self.width),
            _ => self.width * dtype.value_bytes(),
        }
    }

    /// How rows are stored, such as `bf16`, `e4m3`, `e4m3_e8m0_32_row264` or a ggml type.
    pub fn encoding(&self) -> &str {
        self.codec.name()
    }

    /// Token ids must be below this. It is 0 for a table that has no hash and is read by row id: a
    /// [`RawTable`](crate::RawTable), or Gemma's per-layer embeddings.
    pub fn vocab_size(&self) -> u32 {
        self.hash.vocab_size
    }

    /// How many preceding tokens a position's rows depend on.
    pub fn history(&self) -> usize {
        if self.is_hashed() { self.hash.orders() } else { 0 }
    }

    /// The row ids of a sequence's new tokens, as `[token][head]`. This reads nothing.
    pub fn row_ids(&self, sequence: &Sequence<'_>) -> Result<Vec<u64>> {
        ensure!(
            self.is_hashed(),
            Request,
            "the table of layer {} has no hash, so it takes only row ids",
            self.layer
        );
        self.hash.row_ids(sequence)
    }

    /// Whether tokens can be turned into row ids.
    pub(crate) fn is_hashed(&self) -> bool {
        self.hash.vocab_size > 0
    }
}

impl RowPlane {
    /// A plane whose rows are those of `extents`, one after the other. Each holds whole rows.
    pub(super) fn joined(bytes: usize, extents: impl IntoIterator<Item = Extent>) -> Self {
        let shards = extents.into_iter().scan(0u64, |next_row, extent| {
            let first_row = *next_row;
            *next_row = first_row.saturating_add(extent.len / bytes as u64);
            Some((first_row, extent))
        });
        Self { bytes, shards: shards.collect() }
    }

    /// The tensor that holds `row`, and the row's offset in that tensor's file.
    pub fn locate(&self, row: u64) -> (&Extent, u64) {
        let shard = self.shards.partition_point(|(first_row, _)| *first_row <= row) - 1;
        let (first_row, extent) = &self.shards[shard];
        (extent, extent.offset + (row - first_row) * self.bytes as u64)
    }
}
