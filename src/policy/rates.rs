//! How often each expert is used, as exponential moving averages over several horizons.
//!
//! A short horizon follows changes in the routing quickly, and a long one is less noisy. [`Mixture`]
//! learns how much weight to give each.

use super::zeros;

const HORIZONS: usize = 4;

/// What each horizon's rates are multiplied by at each acquire of their bank. These give half-lives of
/// 1, 4, 16 and 128 acquires.
const DECAY: [f32; HORIZONS] = [0.5, 0.840_896_4, 0.957_603_3, 0.994_599_4];

/// Added at each decay, so that no rate becomes subnormal. Subnormals are slow, and an application
/// that flushes them to zero would get different evictions.
const EPSILON: f32 = 1e-12;

/// A prefill counts as at most so many acquires, so a long prompt on another subject does not erase the chat before it.
const MAX_PREFILL_ACQUIRES: usize = 64;

/// The uses per token of each expert of one bank.
pub(super) struct Rates {
    /// `[horizon][expert]`.
    averages: [Box<[f32]>; HORIZONS],
    /// The averages start from 0, so at first each horizon's rates are too low by this factor. It
    /// rises from 0 towards 1.
    warm_up: [f32; HORIZONS],
}

impl Rates {
    pub const BYTES_PER_EXPERT: usize = HORIZONS * size_of::<f32>();

    pub fn new(experts: usize) -> Self {
        Self { averages: DECAY.map(|_| zeros(experts)), warm_up: [0.0; HORIZONS] }
    }

    /// Moves every average on by one acquire, whose `ids` belong to `tokens` tokens.
    pub fn observe(&mut self, ids: &[u32], tokens: usize) {
        for ((rates, warm_up), factor) in self.averages.iter_mut().zip(&mut self.warm_up).zip(DECAY) {
            decay(rates, factor);
            add_uses(rates, ids, (1.0 - factor) / tokens as f32);
            *warm_up = *warm_up * factor + (1.0 - factor);
        }
    }

    /// Moves every average on by the `ids` of a prompt, which has `top_k` for each token. Its last tokens count most.
    pub fn observe_prefill(&mut self, ids: &[u32], top_k: usize) {
        let tokens = ids.len().div_ceil(top_k);
        for part in ids.chunks(tokens.div_ceil(MAX_PREFILL_ACQUIRES) * top_k) {
            self.observe(part, part.len().div_ceil(top_k));
        }
    }

    /// About how many of the last few hundred acquires used an expert.
    pub fn recent_uses(&self, id: usize) -> f32 {
        self.averages[HORIZONS - 1][id] / (1.0 - DECAY[HORIZONS - 1])
    }

    /// Sets each expert's score to the weighted sum of its rates.
    pub fn write_scores(&self, mixture: &Mixture, scores: &mut [f32]) {
        scores.fill(0.0);
        for (rates, weight) in self.averages.iter().zip(mixture.weights) {
            for (score, rate) in scores.iter_mut().zip(rates) {
                *score += weight * rate;
            }
        }
    }
}

fn decay(rates: &mut [f32], factor: f32) {
    for rate in rates {
        *rate = *rate * factor + EPSILON;
    }
}

fn add_uses(rates: &mut [f32], ids: &[u32], amount: f32) {
    for &id in ids {
        if let Some(rate) = rates.get_mut(id as usize) {
            *rate += amount;
        }
    }
}

/// The weight of each horizon in a score. All banks share these weights, which sum to 1.
///
/// They are learnt by online expectation-maximisation: each id that arrives credits the horizons in
/// proportion to how well they predicted it. Routing that keeps changing moves the weight to the
/// shortest horizon, which ranks experts nearly as LRU does.
pub(super) struct Mixture {
    weights: [f32; HORIZONS],
}

impl Mixture {
    /// How far one id moves the weights.
    const LEARNING_RATE: f32 = 1.0 / 256.0;
    /// Every horizon gets this credit for every id, so that its weight stays large enough to recover.
    const MIN_CREDIT: f32 = 0.002;
    /// The most ids of one acquire that are learnt from. The rest of a large batch would add little.
    const MAX_SAMPLES: usize = 32;

    pub fn new() -> Self {
        Self { weights: [1.0 / HORIZONS as f32; HORIZONS] }
    }

    /// Call this before `rates` observe `ids`, so that the rates are still a prediction of them.
    pub fn learn(&mut self, rates: &Rates, ids: &[u32]) {
        let experts = rates.averages[0].len();
        // Dividing by the warm-up keeps a long horizon from being penalised for having started at 0.
        let corrected_weights: [f32; HORIZONS] =
            std::array::from_fn(|horizon| self.weights[horizon] / (rates.warm_up[horizon] + EPSILON));
        // A uniform guess competes for the credit, so an id that no horizon predicted credits none.
        let uniform = 1.0 / experts as f32;
        for id in ids.iter().take(Self::MAX_SAMPLES).map(|&id| id as usize).filter(|&id| id < experts) {
            let likelihoods: [f32; HORIZONS] =
                std::array::from_fn(|horizon| corrected_weights[horizon] * rates.averages[horizon][id]);
            let step = Self::LEARNING_RATE / (likelihoods.iter().sum::<f32>() + uniform);
            for (weight, likelihood) in self.weights.iter_mut().zip(likelihoods) {
                *weight += step * likelihood + Self::LEARNING_RATE * Self::MIN_CREDIT;
            }
        }
        let total: f32 = self.weights.iter().sum();
        self.weights = self.weights.map(|weight| weight / total);
    }
}
