//! An n-gram table: a hash rule, a row codec and extents.

use super::Extent;
use crate::codec::{Codec, Dtype};
use crate::error::{Result, ensure};
use crate::hash::{NgramHash, Sequence};

/// One layer's n-gram table.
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
