//! The default eviction policy: a forecast of how soon each expert will be wanted again.
//!
//! Each expert has a score, which is about the chance that a coming token uses it. The lowest score
//! is evicted first. The score mixes two estimates:
//!
//! - [`rates`]: how often the expert has been used lately, as exponential moving averages.
//! - [`knn`]: a k-nearest-neighbour prediction. It finds earlier tokens that were routed like the
//!   current one, and votes for the experts that the tokens after those used.
//!
//! Both work in tokens, so [`tokens`] infers how many tokens an acquire's ids belong to. Where banks
//! share a pool, [`schedule`] discounts a score by how long its bank will wait for its next acquire.
//!
//! Scores depend only on the sequence of calls: there are no clocks, threads or I/O here, and nothing
//! is allocated after `new`.
//!
//! [`look_ahead`] is a policy of its own, for which of an application's guesses to read. So is [`tier`], for
//! which experts stay on a GPU, and [`prefer`], for which make way for resident ones.

pub mod gpu_memory;
mod knn;
mod look_ahead;
mod prefer;
mod rates;
mod schedule;
#[cfg(test)]
mod tests;
mod tier;
mod tokens;

use knn::KnnPredictor;
pub(crate) use look_ahead::LookAhead;
pub(crate) use prefer::prefer_resident;
use rates::{Mixture, Rates};
use schedule::Schedule;
pub use tier::{Placed, Tier, TierStep};
pub(crate) use tokens::TokenCounter;

/// The nearest-neighbour prediction's share of a score, when its confidence is 1.
const KNN_SHARE: f32 = 0.6;

/// One set of experts that a router chooses from, usually a layer's.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BankShape {
    pub experts: u32,
    /// Experts for each token, as the checkpoint states it. Only a hint: see [`tokens`].
    pub top_k: Option<u32>,
}

impl BankShape {
    /// The most ids that one token is assumed to have. A token with more is treated as several.
    fn max_top_k(self) -> usize {
        self.top_k.map_or(16, |top_k| (top_k as usize).clamp(8, tokens::MAX_TOP_K))
    }
}

struct Bank {
    rates: Rates,
    /// For each expert, about the chance that a coming token uses it.
    scores: Box<[f32]>,
    /// Whether the prediction for the latest acquire has yet to be mixed into `scores`.
    needs_prediction: bool,
}

/// Scores the experts of all banks. A bank that does not exist, or an id beyond its bank, is ignored
/// and scores 0.
pub(crate) struct Forecast {
    banks: Box<[Bank]>,
    mixture: Mixture,
    token_counter: TokenCounter,
    predictor: KnnPredictor,
    schedule: Schedule,
    /// Has one entry for each expert of the largest bank.
    scratch: Box<[f32]>,
}

impl Forecast {
    pub fn new(banks: &[BankShape]) -> Self {
        let bank = |shape: &BankShape| Bank {
            rates: Rates::new(shape.experts as usize),
            scores: zeros(shape.experts as usize),
            needs_prediction: false,
        };
        Self {
            banks: banks.iter().map(bank).collect(),
            mixture: Mixture::new(),
            token_counter: TokenCounter::new(banks),
            predictor: KnnPredictor::new(banks),
            schedule: Schedule::new(banks.len()),
            scratch: zeros(max_experts(banks)),
        }
    }

    /// The bytes that [`Self::new`] allocates.
    pub fn bytes(banks: &[BankShape]) -> usize {
        let experts: usize = banks.iter().map(|shape| shape.experts as usize).sum();
        (size_of::<Bank>() + TokenCounter::BYTES_PER_BANK + Schedule::BYTES_PER_BANK) * banks.len()
            + (Rates::BYTES_PER_EXPERT + size_of::<f32>()) * experts
            + size_of::<f32>() * max_experts(banks)
            + KnnPredictor::bytes(banks)
    }

    /// Records one acquire. Call it before the acquire's victims are chosen.
    ///
    /// `ids` are the original ids with repeats, token after token: one token's, or one token's for
    /// each sequence of a batch, or a prompt's.
    pub fn observe(&mut self, bank: usize, ids: &[u32], is_prefill: bool) {
        let Some(state) = self.banks.get_mut(bank) else { return };
        if ids.is_empty() {
            return;
        }
        if is_prefill {
            state.rates.observe_prefill(ids, self.token_counter.latest_top_k(bank));
            state.rates.write_scores(&self.mixture, &mut state.scores);
            state.needs_prediction = false;
            return;
        }
        let tokens = self.token_counter.count_tokens(bank, ids);
        self.mixture.learn(&state.rates, ids);
        state.rates.observe(ids, tokens);
        state.rates.write_scores(&self.mixture, &mut state.scores);
        state.needs_prediction = self.predictor.observe(bank, ids, tokens);
        self.schedule.observe(bank);
    }

    /// Mixes the nearest-neighbour prediction, which is the costly part, into the bank's scores. Call
    /// it after [`Self::observe`] when victims must be chosen; an acquire that only hits can skip it.
    pub fn prepare(&mut self, bank: usize) {
        let Some(state) = self.banks.get_mut(bank).filter(|state| state.needs_prediction) else { return };
        state.needs_prediction = false;
        let votes = &mut self.scratch[..state.scores.len()];
        let confidence = self.predictor.predict(bank, votes);
        let share = KNN_SHARE * confidence;
        for (score, vote) in state.scores.iter_mut().zip(votes) {
            // The votes are already scaled by the confidence.
            *score = (1.0 - share) * *score + KNN_SHARE * *vote;
        }
    }

    /// The expert's score, which is finite, not negative, and comparable only within its bank.
    /// The caller evicts the lowest score, then the least recent use, then the lowest id.
    #[inline]
    pub fn score(&self, bank: usize, expert: u32) -> f32 {
        self.banks.get(bank).and_then(|state| state.scores.get(expert as usize)).copied().unwrap_or(0.0)
    }

    /// The factor that makes the bank's scores comparable with those of other banks in its pool.
    #[inline]
    pub fn pool_weight(&self, bank: usize) -> f32 {
        self.schedule.discount(bank)
    }
}

fn max_experts(banks: &[BankShape]) -> usize {
    banks.iter().map(|shape| shape.experts as usize).max().unwrap_or(0)
}

fn zeros<T: Clone + Default>(len: usize) -> Box<[T]> {
    vec![T::default(); len].into()
}
