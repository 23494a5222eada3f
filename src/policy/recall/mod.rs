//! A vote on the coming experts, by what followed past tokens that were routed like the present one.
//!
//! Likeness is kept by distance: how well the latest few acquires, in whichever banks, matched their
//! own banks' tokens that far back. So nothing here needs to know where a step begins or in what order
//! banks come, and a bank that is out of step with the others only adds noise.

mod history;

use history::History;

use super::{BankShape, zeros};

/// The most tokens remembered, and the fewest. Time grows with them as well as memory.
const LONGEST: usize = 1024;
const SHORTEST: usize = 64;
const MEMORY: usize = 5 << 20;

/// The largest batch that is followed. A larger one's next experts are close to the average.
const SEQUENCES: usize = 8;

/// Likeness loses one part in this many at each acquire.
const FADE: u16 = 8;
/// What a shared expert adds. The most that a token can add, times `FADE`, fits an `i16`.
const MATCH: u16 = 32;

/// What a vote keeps from one following token to the next.
const FOLLOW: f32 = 0.6;
/// Votes weaker than this, where the best match has 1, are not counted.
const FAINT: f32 = 0.02;
/// The weight of an imagined voter who abstains, so that thin evidence counts for little.
const ABSTAINER: f32 = 0.5;

pub(super) struct Recall {
    histories: Box<[History]>,
    /// For each sequence of a batch, its likeness to past tokens, from the furthest to the nearest.
    likeness: Box<[u16]>,
    /// Room for a number for each remembered token.
    shared: Box<[u8]>,
    weights: Box<[f32]>,
    ballots: Box<[f32]>,
}

impl Recall {
    pub fn new(banks: &[BankShape]) -> Self {
        let length = Self::length(banks);
        Self {
            histories: banks.iter().map(|&shape| History::new(shape, length)).collect(),
            likeness: zeros(SEQUENCES * length),
            shared: zeros(length),
            weights: zeros(length),
            ballots: zeros(length),
        }
    }

    pub fn bytes(banks: &[BankShape]) -> usize {
        Self::bytes_at(banks, Self::length(banks))
    }

    fn bytes_at(banks: &[BankShape], length: usize) -> usize {
        let per_token = SEQUENCES * size_of::<u16>() + size_of::<u8>() + 2 * size_of::<f32>();
        length * per_token + banks.iter().map(|&shape| History::bytes(shape, length)).sum::<usize>()
    }

    fn length(banks: &[BankShape]) -> usize {
        let mut length = LONGEST;
        while length > SHORTEST && Self::bytes_at(banks, length) > MEMORY {
            length /= 2;
        }
        length
    }

    /// Takes in the ids of `tokens` sequences, and tells whether there can be a vote on them.
    pub fn observe(&mut self, bank: usize, ids: &[u32], tokens: usize) -> bool {
        if tokens > SEQUENCES {
            return false;
        }
        let (history, length) = (&mut self.histories[bank], self.shared.len());
        for (token, likeness) in ids.chunks(ids.len() / tokens).zip(self.likeness.chunks_mut(length)) {
            let place = history.place(0);
            history.push(token, tokens as u8);
            history.count_shared(place, &mut self.shared);
            let (further, nearer) = likeness.split_at_mut(length - place);
            add_matches(further, &self.shared[place..]);
            add_matches(nearer, &self.shared[..place]);
        }
        true
    }

    /// Fills `votes` with each expert's expected uses a token, scaled by the turnout, and returns
    /// the turnout: from 0 with no evidence, towards 1.
    pub fn vote(&mut self, bank: usize, votes: &mut [f32]) -> f32 {
        let (history, length) = (&self.histories[bank], self.shared.len());
        let (known, batch) = (history.len(), history.batch(history.place(1)));
        // Both run from the oldest token. The latest batch cannot vote, as nothing has followed it.
        let (weights, ballots) = (&mut self.weights[..known - batch], &mut self.ballots[..known]);
        weights.fill(0.0);
        for (sequence, likeness) in self.likeness.chunks(length).take(batch).enumerate() {
            add_weights(weights, &likeness[length - known + batch - sequence..][..known - batch]);
        }

        votes.fill(0.0);
        ballots.fill(0.0);
        let mut cast = 0.0;
        for token in 0..known {
            let (place, ballot) = (history.place(known - token), ballots[token]);
            if ballot > FAINT {
                history.ids(place).iter().for_each(|&id| votes[usize::from(id)] += ballot);
                cast += ballot;
            }
            let passed_on = FOLLOW * ballot + weights.get(token).unwrap_or(&0.0);
            if passed_on > FAINT
                && let Some(next) = ballots.get_mut(token + history.batch(place))
            {
                *next += passed_on;
            }
        }
        let per_ballot = 1.0 / (cast + ABSTAINER);
        votes.iter_mut().for_each(|vote| *vote *= per_ballot);
        cast * per_ballot
    }
}

fn add_matches(likeness: &mut [u16], shared: &[u8]) {
    for (likeness, &shared) in likeness.iter_mut().zip(shared) {
        *likeness = *likeness - *likeness / FADE + MATCH * u16::from(shared);
    }
}

/// Weighs tokens from 0 for an average likeness to 1 for the best, steeply. Measuring from the average
/// makes one curve fit routers of any sparsity and skew, and gives each sequence of a batch a like say.
fn add_weights(weights: &mut [f32], likeness: &[u16]) {
    let total: u32 = likeness.iter().map(|&likeness| u32::from(likeness)).sum();
    let average = total.checked_div(likeness.len() as u32).unwrap_or(0) as u16;
    let best = likeness.iter().fold(0, |best, &likeness| likeness.max(best));
    let scale = 1.0 / f32::from((best - average).max(1));
    for (weight, likeness) in weights.iter_mut().zip(likeness) {
        let lead = f32::from(likeness.saturating_sub(average)) * scale;
        *weight += (lead * lead) * (lead * lead);
    }
}
