//! The default eviction policy: a forecast of how soon each expert will be wanted again.
//!
//! An expert's worth mixes how often it has been used lately ([`rates`]) with what followed past
//! tokens that were routed like the present one ([`recall`]). It depends only on the sequence of
//! calls: there are no clocks, threads or I/O here, and nothing is allocated after `new`.

mod rates;
mod recall;
#[cfg(test)]
mod tests;
mod tokens;
mod turns;

use rates::{Mixture, Rates};
use recall::Recall;
use tokens::Splitter;
use turns::Turns;

/// The part of a worth that comes from recall, when it has anything to say.
const RECALL_SHARE: f32 = 0.6;

/// One set of experts that a router chooses from, usually a layer's.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BankShape {
    pub experts: u32,
    /// Experts a token, by the model's account. The ids overrule it.
    pub top_k: Option<u32>,
}

impl BankShape {
    /// The most ids that one token is taken to have. A longer one is treated as several.
    fn widest_token(self) -> usize {
        self.top_k.map_or(16, |top_k| (top_k as usize).clamp(8, tokens::WIDEST))
    }
}

struct Bank {
    rates: Rates,
    /// About the chance that a coming token uses each expert.
    worths: Box<[f32]>,
    /// Whether `worths` lacks the vote on the latest acquire.
    awaits_vote: bool,
}

/// What keeping each expert is worth. A bank that does not exist, or an id beyond its bank, is
/// ignored and is worth nothing.
pub(crate) struct Forecast {
    banks: Box<[Bank]>,
    mixture: Mixture,
    splitter: Splitter,
    recall: Recall,
    turns: Turns,
    /// Room for a number for each expert of any bank.
    tally: Box<[f32]>,
}

impl Forecast {
    pub fn new(banks: &[BankShape]) -> Self {
        let bank = |shape: &BankShape| Bank {
            rates: Rates::new(shape.experts as usize),
            worths: zeros(shape.experts as usize),
            awaits_vote: false,
        };
        Self {
            banks: banks.iter().map(bank).collect(),
            mixture: Mixture::new(),
            splitter: Splitter::new(banks),
            recall: Recall::new(banks),
            turns: Turns::new(banks.len()),
            tally: zeros(most_experts(banks)),
        }
    }

    /// What [`Self::new`] allocates.
    pub fn bytes(banks: &[BankShape]) -> usize {
        let experts: usize = banks.iter().map(|shape| shape.experts as usize).sum();
        (size_of::<Bank>() + Splitter::BYTES_PER_BANK + Turns::BYTES_PER_BANK) * banks.len()
            + (Rates::BYTES_PER_EXPERT + size_of::<f32>()) * experts
            + size_of::<f32>() * most_experts(banks)
            + Recall::bytes(banks)
    }

    /// Takes in one acquire, before its victims are chosen.
    ///
    /// `ids` are the original ids with repeats, token after token: one token's, or one for each
    /// sequence of a batch. `bulk` marks a prefill, which lowers no worth.
    pub fn observe(&mut self, bank: usize, ids: &[u32], bulk: bool) {
        let Some(state) = self.banks.get_mut(bank).filter(|_| !ids.is_empty()) else { return };
        if bulk {
            let tokens = ids.len().div_ceil(self.splitter.usual_width(bank));
            state.rates.note_prompt(ids, tokens, &mut self.tally, &mut state.worths);
            return;
        }
        let tokens = self.splitter.count_tokens(bank, ids);
        self.mixture.learn(&state.rates, ids);
        state.rates.advance(ids, tokens);
        state.rates.blend(&self.mixture, &mut state.worths);
        state.awaits_vote = self.recall.observe(bank, ids, tokens);
        self.turns.take(bank);
    }

    /// Sharpens the bank's worths with the costly part of the forecast. Call it after
    /// [`Self::observe`] when victims must be chosen; an acquire that only hits can skip it.
    pub fn prepare(&mut self, bank: usize) {
        let Some(state) = self.banks.get_mut(bank).filter(|state| state.awaits_vote) else { return };
        state.awaits_vote = false;
        let votes = &mut self.tally[..state.worths.len()];
        let share = RECALL_SHARE * self.recall.vote(bank, votes);
        for (worth, vote) in state.worths.iter_mut().zip(votes) {
            *worth = (1.0 - share) * *worth + RECALL_SHARE * *vote;
        }
    }

    /// How much keeping this expert is worth, beside others of its bank: finite and not negative.
    /// The caller evicts the least worth, then the least recent use, then the lowest id.
    #[inline]
    pub fn score(&self, bank: usize, expert: u32) -> f32 {
        self.banks.get(bank).and_then(|state| state.worths.get(expert as usize)).copied().unwrap_or(0.0)
    }

    /// The same, comparable across banks, for one pool that they all share.
    #[inline]
    pub fn pooled_score(&self, bank: usize, expert: u32) -> f32 {
        self.score(bank, expert) * self.turns.urgency(bank)
    }
}

fn most_experts(banks: &[BankShape]) -> usize {
    banks.iter().map(|shape| shape.experts as usize).max().unwrap_or(0)
}

fn zeros<T: Clone + Default>(len: usize) -> Box<[T]> {
    vec![T::default(); len].into()
}
