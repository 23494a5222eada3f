//! The tokens, histories and masks of a request.

use pyo3::prelude::*;
use understage::Sequence;

use crate::Object;
use crate::error::unless_refused;
use crate::error::{refusal, require};
use crate::history::visible_ends;
use crate::integers::{Argument, Lists, reserve};

/// A [`Batch`] that has been measured, and not yet converted.
pub struct BatchArguments<'py> {
    pub tokens: Argument<'py>,
    history: Option<Argument<'py>>,
    mask: Option<Argument<'py>>,
}

impl<'py> BatchArguments<'py> {
    pub fn new(
        tokens: &Object<'py>,
        history: Option<&Object<'py>>,
        mask: Option<&Object<'py>>,
    ) -> PyResult<Self> {
        Ok(Self {
            tokens: Argument::sequences(tokens, "tokens")?,
            history: history.map(|history| Argument::sequences(history, "history")).transpose()?,
            mask: mask.map(|mask| Argument::sequences(mask, "mask")).transpose()?,
        })
    }

    /// For a table whose vocabulary has `vocab_size` tokens.
    pub fn read(self, vocab_size: u32) -> PyResult<Batch> {
        let tokens = self.tokens.below(vocab_size.into()).read_lists()?;
        let Some(history) = &self.history else {
            return Ok(Context::read(&tokens, None, self.mask)?.with(tokens));
        };
        let py = history.py();
        // Whatever is wrong is found again below, where the message can give its position in the whole history.
        if let Some((history, mask)) =
            unless_refused(py, visible_ends(history, self.mask.as_ref()))?.flatten()
            && let Some(context) = unless_refused(py, Context::read(&tokens, Some(history), mask))?
            && context.suits(&tokens, vocab_size)
        {
            return Ok(context.with(tokens));
        }
        Ok(Context::read(&tokens, self.history, self.mask)?.with(tokens))
    }
}

/// What a batch has beside its new tokens.
struct Context {
    histories: Option<Lists<u32>>,
    masks: Option<Lists<bool>>,
}

impl Context {
    fn read(
        tokens: &Lists<u32>,
        history: Option<Argument<'_>>,
        mask: Option<Argument<'_>>,
    ) -> PyResult<Self> {
        let histories = history.map(|history| history.read_lists()).transpose()?;
        let positions = tokens.values().len() + histories.as_ref().map_or(0, |lists| lists.values().len());
        let masks = mask.map(|mask| read_mask(mask.at_most(positions)?)).transpose()?;
        let expected = tokens.len();
        for (name, count) in
            [("history", histories.as_ref().map(Lists::len)), ("mask", masks.as_ref().map(Lists::len))]
        {
            let found = count.unwrap_or(expected);
            require!(found == expected, "{name} has {found} sequences, expected {expected} as in tokens");
        }
        Ok(Self { histories, masks })
    }

    /// Whether the core will accept it with these tokens.
    fn suits(&self, tokens: &Lists<u32>, vocab_size: u32) -> bool {
        (0..tokens.len()).all(|index| {
            let history = self.histories.as_ref().map_or(&[][..], |histories| histories.get(index));
            let new = tokens.get(index);
            history.iter().chain(new).all(|&token| token < vocab_size)
                && self.masks.as_ref().is_none_or(|masks| masks.get(index).len() == history.len() + new.len())
        })
    }

    fn with(self, tokens: Lists<u32>) -> Batch {
        Batch { tokens, histories: self.histories, masks: self.masks }
    }
}

fn read_mask(mask: Argument<'_>) -> PyResult<Lists<bool>> {
    mask.read_lists::<u32>()?.try_map("mask", |&entry| match entry {
        0 | 1 => Ok(entry == 1),
        _ => Err(refusal!("mask holds {entry}, expected 1 for text and 0 for masked")),
    })
}

/// What a request's [`Sequence`]s borrow.
pub struct Batch {
    tokens: Lists<u32>,
    histories: Option<Lists<u32>>,
    masks: Option<Lists<bool>>,
}

impl Batch {
    pub fn tokens(&self) -> usize {
        self.tokens.values().len()
    }

    pub fn sequences(&self) -> PyResult<Vec<Sequence<'_>>> {
        let mut sequences = Vec::new();
        reserve(&mut sequences, self.tokens.len(), "the sequences")?;
        sequences.extend(self.parts().map(Part::sequence));
        Ok(sequences)
    }

    /// The same tokens in sequences of at most `max_tokens`, which have the same rows. `max_tokens` must be at
    /// least a table's history.
    pub fn pieces(&self, max_tokens: usize) -> impl Iterator<Item = Sequence<'_>> + Send {
        self.parts().flat_map(move |part| part.cut(max_tokens)).map(Part::sequence)
    }

    fn parts(&self) -> impl Iterator<Item = Part<'_>> + Send {
        (0..self.tokens.len()).map(|index| Part {
            history: self.histories.as_ref().map_or(&[], |histories| histories.get(index)),
            tokens: self.tokens.get(index),
            mask: self.masks.as_ref().map(|masks| masks.get(index)),
        })
    }
}

/// A [`Sequence`] that can be cut.
#[derive(Clone, Copy)]
struct Part<'a> {
    history: &'a [u32],
    tokens: &'a [u32],
    mask: Option<&'a [bool]>,
}

impl<'a> Part<'a> {
    fn sequence(self) -> Sequence<'a> {
        let sequence = Sequence::new(self.history, self.tokens);
        self.mask.map_or(sequence, |mask| sequence.mask(mask))
    }

    /// After the first piece, the history is the earlier tokens alone.
    fn cut(self, len: usize) -> impl Iterator<Item = Self> {
        let Self { history, tokens, mask } = self;
        // A mask of the wrong length stays whole, for the core to refuse.
        let has_wrong_mask = mask.is_some_and(|mask| mask.len() != history.len() + tokens.len());
        let count = if has_wrong_mask { 1 } else { tokens.len().div_ceil(len).max(1) };
        (0..count).map(move |index| {
            if count == 1 {
                return self;
            }
            let start = index * len;
            let end = tokens.len().min(start + len);
            let mask_start = if index == 0 { 0 } else { history.len() };
            Self {
                history: if index == 0 { history } else { &tokens[..start] },
                tokens: &tokens[start..end],
                mask: mask.map(|mask| &mask[mask_start..history.len() + end]),
            }
        })
    }
}
