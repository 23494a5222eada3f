//! How often each expert is used, over pasts of several lengths, and which past to trust.

use super::zeros;

const PASTS: usize = 4;

/// What a rate keeps at each of its bank's acquires: half-lives of 1, 4, 16 and 128.
const KEEP: [f32; PASTS] = [0.5, 0.840_896_4, 0.957_603_3, 0.994_599_4];

/// Added as rates fade. Subnormals are slow, and a host that flushes them would evict differently.
const FLOOR: f32 = 1e-12;

/// What a prefill's rates count for, and what they keep at each later acquire.
const PROMPT_SHARE: f32 = 0.3;
const PROMPT_KEEP: f32 = KEEP[2];

/// Uses a token, for each expert of one bank.
pub(super) struct Rates {
    fading: [Box<[f32]>; PASTS],
    /// Kept apart, so that a long prefill neither ages decode's rates nor drowns them.
    prompt: Box<[f32]>,
    /// How much of each past has happened. Until all of it has, its rates are too low by this factor.
    filled: [f32; PASTS],
}

impl Rates {
    pub const BYTES_PER_EXPERT: usize = (PASTS + 1) * size_of::<f32>();

    pub fn new(experts: usize) -> Self {
        Self { fading: KEEP.map(|_| zeros(experts)), prompt: zeros(experts), filled: [0.0; PASTS] }
    }

    pub fn advance(&mut self, ids: &[u32], tokens: usize) {
        for ((rates, filled), keep) in self.fading.iter_mut().zip(&mut self.filled).zip(KEEP) {
            fade(rates, keep);
            count(rates, ids, (1.0 - keep) / tokens as f32);
            *filled = *filled * keep + (1.0 - keep);
        }
        fade(&mut self.prompt, PROMPT_KEEP);
    }

    /// Raises the rates, and `worths` with them, of experts that a prefill used.
    pub fn note_prompt(&mut self, ids: &[u32], tokens: usize, tally: &mut [f32], worths: &mut [f32]) {
        tally.fill(0.0);
        count(tally, ids, 1.0 / tokens as f32);
        for ((rate, seen), worth) in self.prompt.iter_mut().zip(tally).zip(worths) {
            let rise = (*seen - *rate).max(0.0);
            *rate += rise;
            *worth += PROMPT_SHARE * rise;
        }
    }

    pub fn blend(&self, mixture: &Mixture, worths: &mut [f32]) {
        for (worth, rate) in worths.iter_mut().zip(&self.prompt) {
            *worth = PROMPT_SHARE * rate;
        }
        for (rates, share) in self.fading.iter().zip(mixture.shares) {
            worths.iter_mut().zip(rates).for_each(|(worth, rate)| *worth += share * rate);
        }
    }
}

fn fade(rates: &mut [f32], keep: f32) {
    rates.iter_mut().for_each(|rate| *rate = *rate * keep + FLOOR);
}

fn count(rates: &mut [f32], ids: &[u32], amount: f32) {
    for &id in ids {
        if let Some(rate) = rates.get_mut(id as usize) {
            *rate += amount;
        }
    }
}

/// Each past's share of a worth, learnt online by expectation-maximisation: every id that arrives
/// credits the pasts in proportion to how well they foresaw it. Routing that keeps changing moves the
/// shares to the shortest past, where the order of worths is nearly LRU's.
pub(super) struct Mixture {
    shares: [f32; PASTS],
}

impl Mixture {
    /// How far one id moves the shares.
    const STEP: f32 = 1.0 / 256.0;
    /// Keeps every share large enough to grow back.
    const LEAST_CREDIT: f32 = 0.002;
    /// A large batch has no more to teach than its first ids.
    const LESSONS: usize = 32;

    pub fn new() -> Self {
        Self { shares: [1.0 / PASTS as f32; PASTS] }
    }

    /// `rates` have not yet taken in `ids`.
    pub fn learn(&mut self, rates: &Rates, ids: &[u32]) {
        let experts = rates.prompt.len();
        let trust: [f32; PASTS] =
            std::array::from_fn(|past| self.shares[past] / (rates.filled[past] + FLOOR));
        // An id that no past foresaw is put down to chance, and teaches nothing.
        let chance = 1.0 / experts as f32;
        for id in ids.iter().take(Self::LESSONS).map(|&id| id as usize).filter(|&id| id < experts) {
            let foreseen: [f32; PASTS] = std::array::from_fn(|past| trust[past] * rates.fading[past][id]);
            let step = Self::STEP / (foreseen.iter().sum::<f32>() + chance);
            for (share, foreseen) in self.shares.iter_mut().zip(foreseen) {
                *share += step * foreseen + Self::STEP * Self::LEAST_CREDIT;
            }
        }
        let total: f32 = self.shares.iter().sum();
        self.shares = self.shares.map(|share| share / total);
    }
}
