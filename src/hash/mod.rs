//! Row ids from tokens. Everything here is a pure function.

pub(crate) mod constants;
mod numpy;
mod sequence;
#[cfg(test)]
mod tests;
pub(crate) mod token_map;

use std::ops::Range;
use std::sync::Arc;

pub use sequence::Sequence;
pub(crate) use sequence::{CheckedSequence, MAX_NGRAM};

use crate::error::Result;
use crate::reserve::with_room_for;

/// How a model fills in an n-gram that reaches back past the start, a boundary or a masked token.
#[derive(Debug, Clone)]
pub(crate) enum Lookback {
    /// Qwen: `eos` stands in for a masked token, and for any before the start. An n-gram that reaches
    /// back to an `eos` has `eos` in place of all earlier tokens too.
    Boundary { eos: u32 },
    /// Engram: tokens are compressed through `map`. `pad`, a compressed id, stands in for
    /// any token before the start, and for a masked token and all that precede it.
    Compressed { map: Arc<[u32]>, pad: u32 },
}

/// The hash of one table.
///
/// An order is an n-gram's length, numbered here from 0 for bigrams. Every order has the same number of
/// heads, and the bigrams' heads come first. Each head picks one row from its own range of the table.
#[derive(Debug, Clone)]
pub(crate) struct NgramHash {
    pub lookback: Lookback,
    pub vocab_size: u32,
    /// One for each token of the longest n-gram, newest first.
    pub multipliers: Vec<u64>,
    /// The number of rows of each head, in `1..=i64::MAX`.
    pub head_sizes: Vec<u64>,
    /// The first row of each head.
    pub head_offsets: Vec<u64>,
}

impl NgramHash {
    /// Stands in for the hash of a table that has none: it has one head, and accepts no token.
    pub fn absent(rows: u64) -> Self {
        Self {
            lookback: Lookback::Boundary { eos: 0 },
            vocab_size: 0,
            multipliers: vec![1, 1],
            head_sizes: vec![rows],
            head_offsets: vec![0],
        }
    }

    /// One past the last row that a head can reach.
    pub fn addressed_rows(&self) -> u64 {
        self.head_offsets.iter().zip(&self.head_sizes).map(|(offset, size)| offset + size).max().unwrap_or(0)
    }

    pub fn heads(&self) -> usize {
        self.head_sizes.len()
    }

    pub fn orders(&self) -> usize {
        self.multipliers.len() - 1
    }

    pub fn order_of(&self, head: usize) -> usize {
        head / (self.heads() / self.orders())
    }

    pub fn heads_of(&self, order: usize) -> Range<usize> {
        let each = self.heads() / self.orders();
        order * each..(order + 1) * each
    }

    pub fn rows_of(&self, head: usize) -> Range<u64> {
        self.head_offsets[head]..self.head_offsets[head] + self.head_sizes[head]
    }

    /// The first head that can pick this row.
    pub fn head_of(&self, row: u64) -> Option<usize> {
        (0..self.heads()).find(|&head| self.rows_of(head).contains(&row))
    }

    /// Whether the position's rows are zeros that need no read.
    pub fn is_blank(&self, checked: &CheckedSequence, position: usize) -> bool {
        matches!(self.lookback, Lookback::Compressed { .. }) && checked.back(position, 0).is_none()
    }

    /// For each order, the hash of the n-gram that ends at `position`. [`Self::row`] turns that one
    /// value into the row of each of the order's heads.
    pub fn mixes(&self, checked: &CheckedSequence, position: usize) -> [u64; MAX_NGRAM - 1] {
        let mut mixes = [0; MAX_NGRAM - 1];
        let mut mix = 0;
        // Whether a boundary or a masked token hides the tokens from here back.
        let mut hidden = false;
        for (distance, multiplier) in self.multipliers.iter().enumerate() {
            let token = if hidden { None } else { checked.back(position, distance) };
            let seen = match &self.lookback {
                Lookback::Boundary { eos } => {
                    let seen = token.unwrap_or(*eos);
                    hidden = distance > 0 && seen == *eos;
                    seen
                }
                Lookback::Compressed { map, pad } => {
                    hidden = token.is_none();
                    token.map_or(*pad, |token| map[token as usize])
                }
            };
            mix ^= u64::from(seen).wrapping_mul(*multiplier);
            if distance > 0 {
                mixes[distance - 1] = mix;
            }
        }
        mixes
    }

    pub fn row(&self, head: usize, mix: u64) -> u64 {
        // With stored multipliers the top bit may be set. The reference treats the mix as signed then.
        self.head_offsets[head] + (mix as i64).rem_euclid(self.head_sizes[head] as i64) as u64
    }

    pub fn row_ids(&self, sequence: &Sequence<'_>) -> Result<Vec<u64>> {
        let checked = CheckedSequence::new(sequence, self.vocab_size)?;
        let mut rows = with_room_for(checked.len() * self.heads(), "row ids")?;
        for position in 0..checked.len() {
            let mixes = self.mixes(&checked, position);
            rows.extend((0..self.heads()).map(|head| self.row(head, mixes[self.order_of(head)])));
        }
        Ok(rows)
    }
}
