//! Tokens together with what precedes them.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::reserve::no_room_for;

/// The longest n-gram that a table may hash.
pub(crate) const MAX_NGRAM: usize = 16;

/// New tokens of one sequence.
///
/// The engine keeps no sequence state: pass the preceding tokens every time, and rollback, forks
/// and prefix reuse need nothing more.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Sequence<'a> {
    history: &'a [u32],
    tokens: &'a [u32],
    mask: Option<&'a [bool]>,
}

impl<'a> Sequence<'a> {
    /// `history` is what precedes `tokens`, oldest first, and empty at the start of a sequence.
    /// Only its last [`Table::history`](crate::Table::history) tokens matter, and a longer one
    /// costs nothing.
    pub fn new(history: &'a [u32], tokens: &'a [u32]) -> Self {
        Self { history, tokens, mask: None }
    }

    /// One entry for each token of the history and then of the new tokens: `true` for text.
    ///
    /// Engram gives a masked position rows of zeros and hides it from later positions. Qwen
    /// hashes it as its end-of-sequence token.
    pub fn mask(mut self, mask: &'a [bool]) -> Self {
        self.mask = Some(mask);
        self
    }

    /// Checks the mask's length, and the tokens that a hash can see.
    pub(crate) fn check(&self, vocab_size: u32) -> Result<()> {
        let Self { history, tokens, mask } = *self;
        if let Some(mask) = mask {
            ensure!(
                mask.len() == history.len() + tokens.len(),
                Request,
                "the mask has {} entries, expected {} for the history and {} for the new tokens",
                mask.len(),
                history.len(),
                tokens.len()
            );
        }
        self.visible().try_for_each(|(position, token)| check_token(token, position, vocab_size))
    }

    /// How many tokens of the history a hash can see.
    fn visible_history(&self) -> usize {
        self.history.len().min(MAX_NGRAM - 1)
    }

    /// The tokens that a hash can see, with their positions.
    fn visible(&self) -> impl Iterator<Item = (usize, u32)> {
        let skipped = self.history.len() - self.visible_history();
        (skipped..).zip(self.history[skipped..].iter().chain(self.tokens).copied())
    }
}

/// A checked copy of a [`Sequence`], with no more history than a hash can see.
#[derive(Debug)]
pub(crate) struct CheckedSequence {
    /// The history, then the new tokens. A masked token is `None`.
    tokens: Vec<Option<u32>>,
    /// How many of `tokens` are history.
    history: usize,
    /// How many new tokens the earlier sequences of its request have.
    start: usize,
}

impl CheckedSequence {
    pub fn new(sequence: &Sequence<'_>, vocab_size: u32) -> Result<Self> {
        sequence.check(vocab_size)?;
        Self::copy(sequence, 0).ok_or_else(|| no_room_for(sequence.tokens.len(), "tokens"))
    }

    /// For a sequence that has passed [`Sequence::check`]. `None` if there is no memory for the copy.
    pub fn copy(sequence: &Sequence<'_>, start: usize) -> Option<Self> {
        let history = sequence.visible_history();
        let mut tokens = Vec::new();
        tokens.try_reserve_exact(history + sequence.tokens.len()).ok()?;
        let is_text = |position: usize| sequence.mask.is_none_or(|mask| mask[position]);
        tokens.extend(sequence.visible().map(|(position, token)| is_text(position).then_some(token)));
        Some(Self { tokens, history, start })
    }

    /// Takes each new token from `tokens` instead. A masked position stays masked.
    pub fn replace_new_tokens(&mut self, tokens: impl Iterator<Item = u32>, vocab_size: u32) -> Result<()> {
        for (position, (stored, token)) in self.tokens.iter_mut().skip(self.history).zip(tokens).enumerate() {
            check_token(token, position, vocab_size)?;
            if let Some(stored) = stored {
                *stored = token;
            }
        }
        Ok(())
    }

    /// The number of new tokens.
    pub fn len(&self) -> usize {
        self.tokens.len() - self.history
    }

    /// Where its new tokens are among those of its request.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.len()
    }

    /// The token `distance` before new token `position`, unless it is masked or before the start.
    pub fn back(&self, position: usize, distance: usize) -> Option<u32> {
        self.tokens[(self.history + position).checked_sub(distance)?]
    }
}

fn check_token(token: u32, position: usize, vocab_size: u32) -> Result<()> {
    ensure!(
        token < vocab_size,
        Request,
        "token {token} at position {position} is outside the vocabulary, expected an id below {vocab_size}"
    );
    Ok(())
}
