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
pub(crate) use sequence::{Context, MAX_NGRAM};

use crate::error::Result;

/// What a position sees of the tokens before it.
#[derive(Debug, Clone)]
pub(crate) enum Lookback {
    /// Qwen: this token fills in before the start, replaces masked tokens, and hides all that
    /// precedes it from later positions.
    Boundary { eos: u32 },
    /// Engram: tokens are compressed through `map`. The start or a masked position turns itself
    /// and all that precedes it into `pad`, which is already mapped.
    Compressed { map: Arc<[u32]>, pad: u32 },
}

/// The hash of one table. Heads are grouped by order: bigrams first, as order 0.
#[derive(Debug, Clone)]
pub(crate) struct NgramHash {
    pub lookback: Lookback,
    pub vocab_size: u32,
    /// One for each token of the longest n-gram, newest first.
    pub multipliers: Vec<u64>,
    /// Each is in `1..=i64::MAX`.
    pub head_sizes: Vec<u64>,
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

    /// Whether the position's rows are zeros that need no read.
    pub fn is_blank(&self, context: &Context, position: usize) -> bool {
        matches!(self.lookback, Lookback::Compressed { .. }) && context.back(position, 0).is_none()
    }

    /// For each order, the one value from which all its heads' rows follow.
    pub fn mixes(&self, context: &Context, position: usize) -> [u64; MAX_NGRAM - 1] {
        let mut mixes = [0; MAX_NGRAM - 1];
        let mut mix = 0;
        let mut hidden = false;
        for (distance, multiplier) in self.multipliers.iter().enumerate() {
            let token = context.back(position, distance).filter(|_| !hidden);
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
        // Stored multipliers may wrap, and the reference then takes a signed remainder.
        self.head_offsets[head] + (mix as i64).rem_euclid(self.head_sizes[head] as i64) as u64
    }

    pub fn row_ids(&self, sequence: &Sequence<'_>) -> Result<Vec<u64>> {
        let context = Context::new(sequence, self.vocab_size)?;
        let mut rows = Vec::with_capacity(context.len() * self.heads());
        for position in 0..context.len() {
            let mixes = self.mixes(&context, position);
            rows.extend((0..self.heads()).map(|head| self.row(head, mixes[self.order_of(head)])));
        }
        Ok(rows)
    }
}
