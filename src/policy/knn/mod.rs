//! A k-nearest-neighbour predictor of the experts that the coming tokens will use.
//!
//! 1. Each bank keeps a [`History`] of the experts that its latest tokens used.
//! 2. Each acquire counts the experts that its token shares with every token in its bank's history,
//!    and adds those overlaps to a decaying similarity.
//! 3. To predict, the most similar earlier tokens are the neighbours. There is no fixed k: a weight
//!    falls steeply with similarity, and small weights are dropped. The few tokens that followed each
//!    neighbour then vote for the experts that they used.
//!
//! Similarity is indexed by lag, which is how many tokens ago the earlier token came, and all banks add
//! to the same array. It therefore reflects the last several acquires, whichever banks they were in.
//! So nothing here needs to know where a step begins or how banks follow one another, and a bank that
//! is out of step with the others only adds noise.

mod history;

use history::History;

use super::{BankShape, zeros};

/// The bounds on the tokens in a history. A longer history costs time as well as memory.
const MAX_CAPACITY: usize = 1024;
const MIN_CAPACITY: usize = 64;
/// Histories are shortened, as far as `MIN_CAPACITY`, until the predictor fits in this.
const MEMORY_BUDGET: usize = 5 << 20;

/// The largest batch that is predicted for. A larger one's next experts are close to the average.
const MAX_BATCH_SIZE: usize = 8;

/// At each acquire, a similarity loses `1 / SIMILARITY_DECAY` of its value.
const SIMILARITY_DECAY: u16 = 8;
/// What each shared expert adds to a similarity. A similarity is thus at most
/// `MAX_TOP_K * SIMILARITY_PER_EXPERT * SIMILARITY_DECAY` or so, which fits an `i16`.
const SIMILARITY_PER_EXPERT: u16 = 32;

/// The token after a neighbour votes with the neighbour's weight. Each token after that votes with
/// this fraction of the weight of the one before.
const VOTE_DECAY: f32 = 0.6;
/// Votes of no more than this weight are dropped. The nearest neighbour has weight 1.
const MIN_VOTE_WEIGHT: f32 = 0.02;
/// The weight of a prior that votes for no expert, so that a few weak votes give a low confidence.
const PRIOR_WEIGHT: f32 = 0.5;

pub(super) struct KnnPredictor {
    histories: Box<[History]>,
    /// `[sequence of the batch][lag]`, with the longest lag first.
    similarities: Box<[u16]>,
    // The rest is scratch space, with an entry for each token of a history.
    overlaps: Box<[u8]>,
    neighbour_weights: Box<[f32]>,
    vote_weights: Box<[f32]>,
}

impl KnnPredictor {
    pub fn new(banks: &[BankShape]) -> Self {
        let capacity = Self::capacity(banks);
        Self {
            histories: banks.iter().map(|&shape| History::new(shape, capacity)).collect(),
            similarities: zeros(MAX_BATCH_SIZE * capacity),
            overlaps: zeros(capacity),
            neighbour_weights: zeros(capacity),
            vote_weights: zeros(capacity),
        }
    }

    pub fn bytes(banks: &[BankShape]) -> usize {
        Self::bytes_at(banks, Self::capacity(banks))
    }

    fn bytes_at(banks: &[BankShape], capacity: usize) -> usize {
        let per_token = MAX_BATCH_SIZE * size_of::<u16>() + size_of::<u8>() + 2 * size_of::<f32>();
        capacity * per_token + banks.iter().map(|&shape| History::bytes(shape, capacity)).sum::<usize>()
    }

    /// The number of tokens that each history holds.
    fn capacity(banks: &[BankShape]) -> usize {
        let mut capacity = MAX_CAPACITY;
        while capacity > MIN_CAPACITY && Self::bytes_at(banks, capacity) > MEMORY_BUDGET {
            capacity /= 2;
        }
        capacity
    }

    /// Records one token for each of `batch_size` sequences. Returns whether [`Self::predict`] may be
    /// called, which it may not after a batch that is too large to record.
    pub fn observe(&mut self, bank: usize, ids: &[u32], batch_size: usize) -> bool {
        if batch_size > MAX_BATCH_SIZE {
            return false;
        }
        let history = &mut self.histories[bank];
        let capacity = self.overlaps.len();
        let tokens = ids.chunks(ids.len() / batch_size);
        for (token, similarities) in tokens.zip(self.similarities.chunks_mut(capacity)) {
            let position = history.position(0);
            history.push(token, batch_size as u8);
            history.count_overlaps(position, &mut self.overlaps);
            // `overlaps` is indexed by position in the ring, so rotate it to line it up with the lags.
            let (older, newer) = similarities.split_at_mut(capacity - position);
            update_similarities(older, &self.overlaps[position..]);
            update_similarities(newer, &self.overlaps[..position]);
        }
        true
    }

    /// Returns a confidence, which is 0 with no votes and approaches 1 with many. Fills `votes` with
    /// each expert's predicted uses per token, multiplied by that confidence.
    pub fn predict(&mut self, bank: usize, votes: &mut [f32]) -> f32 {
        let history = &self.histories[bank];
        let capacity = self.overlaps.len();
        let len = history.len();
        let batch_size = history.batch_size(history.position(1));

        // Both kinds of weight are indexed from the oldest token. A token of the latest batch cannot be
        // a neighbour, because nothing has followed it.
        let candidates = len - batch_size;
        let neighbour_weights = &mut self.neighbour_weights[..candidates];
        neighbour_weights.fill(0.0);
        for (sequence, similarities) in self.similarities.chunks(capacity).take(batch_size).enumerate() {
            let oldest_lag = candidates + sequence;
            add_neighbour_weights(neighbour_weights, &similarities[capacity - oldest_lag..][..candidates]);
        }

        let vote_weights = &mut self.vote_weights[..len];
        vote_weights.fill(0.0);
        votes.fill(0.0);
        let mut total_weight = 0.0;
        for token in 0..len {
            let position = history.position(len - token);
            let weight = vote_weights[token];
            if weight > MIN_VOTE_WEIGHT {
                for &id in history.ids(position) {
                    votes[usize::from(id)] += weight;
                }
                total_weight += weight;
            }
            // The next token of this one's sequence votes with this one's weight as a neighbour, plus
            // a part of this one's own vote.
            let next_weight = VOTE_DECAY * weight + neighbour_weights.get(token).unwrap_or(&0.0);
            if next_weight > MIN_VOTE_WEIGHT
                && let Some(next) = vote_weights.get_mut(token + history.batch_size(position))
            {
                *next += next_weight;
            }
        }
        let scale = 1.0 / (total_weight + PRIOR_WEIGHT);
        for vote in votes {
            *vote *= scale;
        }
        total_weight * scale
    }
}

fn update_similarities(similarities: &mut [u16], overlaps: &[u8]) {
    for (similarity, &overlap) in similarities.iter_mut().zip(overlaps) {
        let decayed = *similarity - *similarity / SIMILARITY_DECAY;
        *similarity = decayed + SIMILARITY_PER_EXPERT * u16::from(overlap);
    }
}

/// Adds a weight for each token: 0 at or below the mean similarity, rising as a fourth power to 1 at the
/// highest. Measuring from the mean makes one curve fit routers of any sparsity and skew, and gives the
/// sequences of a batch about equal influence.
fn add_neighbour_weights(weights: &mut [f32], similarities: &[u16]) {
    let total: u32 = similarities.iter().map(|&similarity| u32::from(similarity)).sum();
    let mean = total.checked_div(similarities.len() as u32).unwrap_or(0) as u16;
    let max = similarities.iter().fold(0, |max, &similarity| similarity.max(max));
    let scale = 1.0 / f32::from((max - mean).max(1));
    for (weight, similarity) in weights.iter_mut().zip(similarities) {
        let closeness = f32::from(similarity.saturating_sub(mean)) * scale;
        *weight += (closeness * closeness) * (closeness * closeness);
    }
}
