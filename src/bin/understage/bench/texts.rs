//! The tokens that are gathered, and how they are cut into requests.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use understage::Sequence;

use super::{Text, Workload};
use crate::input;

const PROSE: &[u8] = include_bytes!("../../../../assets/prose.txt.gz");
const CODE: &[u8] = include_bytes!("../../../../assets/code.txt.gz");

/// The length of each text.
pub const TEXT_TOKENS: usize = 131_072;
/// The bundled texts' ids are below this.
pub const TEXT_VOCABULARY: u32 = 50_257;
pub const PREFILL_TOKENS: usize = 2048;
const BATCH_SEQUENCES: usize = 32;

/// The first `count` tokens of a text. The unique text is drawn anew each time, so that no cache below the
/// kernel has seen its rows either.
pub fn tokens(text: Text, count: usize, vocab_size: u32) -> Result<Vec<u32>> {
    let packed = match text {
        Text::Prose => PROSE,
        Text::Code => CODE,
        Text::Unique => return Ok(unique(count, vocab_size)),
    };
    let tokens = input::tokens(&input::text(packed.to_vec())?)?;
    Ok(tokens.iter().take(count).map(|token| token % vocab_size).collect())
}

/// Random tokens in which no pair of neighbours comes twice, so no longer n-gram does either. Pairs do repeat
/// if the vocabulary is too small to avoid that.
fn unique(count: usize, vocab_size: u32) -> Vec<u32> {
    let random = RandomState::new();
    let mut pairs = HashSet::new();
    let mut last = 0;
    let next = |position| {
        let mut draws =
            (0..16).map(|attempt| (random.hash_one((position, attempt)) % u64::from(vocab_size)) as u32);
        last = draws.find(|&token| pairs.insert((last, token))).unwrap_or(last);
        last
    };
    (0..count).map(next).collect()
}

/// A text, cut into equal sequences that advance together.
#[derive(Clone, Copy)]
pub struct Requests<'a> {
    tokens: &'a [u32],
    sequences: usize,
    /// New tokens of each sequence in a request.
    step: usize,
}

impl<'a> Requests<'a> {
    pub fn of(workload: Workload, tokens: &'a [u32]) -> Self {
        match workload {
            Workload::Decode => Self::chunks(tokens, 1),
            Workload::Batch => Self { tokens, sequences: BATCH_SEQUENCES, step: 1 },
            _ => Self::chunks(tokens, PREFILL_TOKENS),
        }
    }

    pub fn chunks(tokens: &'a [u32], step: usize) -> Self {
        Self { tokens, sequences: 1, step: step.min(tokens.len()) }
    }

    /// The number of requests. Tokens that do not fill a last request are left over.
    pub fn count(self) -> usize {
        self.tokens.len() / self.tokens_each()
    }

    pub fn tokens_each(self) -> usize {
        self.sequences * self.step
    }

    pub fn get(self, index: usize) -> Vec<Sequence<'a>> {
        let sequence = |tokens: &'a [u32]| {
            let (history, rest) = tokens.split_at(index * self.step);
            Sequence::new(history, &rest[..self.step])
        };
        self.tokens.chunks_exact(self.count() * self.step).take(self.sequences).map(sequence).collect()
    }
}
