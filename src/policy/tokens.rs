//! Infers how many tokens an acquire's ids belong to.
//!
//! A model's top-k may be unknown, or overridden by the application. Two facts narrow it down: the
//! number of ids is a multiple of the top-k, and no token names an expert twice.

use super::BankShape;

/// The largest top-k that is considered, in any bank.
pub(super) const MAX_TOP_K: usize = 32;

/// Once a top-k has failed to fit an acquire, it must fit this many in a row before it is chosen again.
/// Otherwise two tokens that happen to share no expert would be taken for one token of twice the top-k.
const COOLDOWN: u8 = 64;

/// Only this many ids are searched for repeats, which bounds the cost of a large batch.
const MAX_SEARCHED_IDS: usize = 64;

/// The values that one bank's top-k may have.
struct Candidates {
    /// What the checkpoint says.
    stated: Option<usize>,
    max: usize,
    /// Indexed by `top_k - 1`. A top-k is ruled out while its entry is above 0.
    cooldowns: [u8; MAX_TOP_K],
}

impl Candidates {
    fn observe(&mut self, ids: &[u32]) {
        let has_repeat = |token: &[u32]| (1..token.len()).any(|at| token[..at].contains(&token[at]));
        for (top_k, cooldown) in (1..=self.max).zip(&mut self.cooldowns) {
            let mut searched_tokens = ids.chunks(top_k).take(MAX_SEARCHED_IDS / top_k);
            let fits = ids.len().is_multiple_of(top_k) && !searched_tokens.any(has_repeat);
            *cooldown = if fits { cooldown.saturating_sub(1) } else { COOLDOWN };
        }
    }

    /// The stated top-k if that is not ruled out, or else the largest that is not.
    fn best(&self) -> usize {
        let mut candidates = self.stated.into_iter().chain((1..=self.max).rev());
        candidates.find(|top_k| self.cooldowns[top_k - 1] == 0).unwrap_or(1)
    }
}

pub(crate) struct TokenCounter {
    banks: Box<[Candidates]>,
    /// The lowest bank seen so far. A decode step is assumed to begin with it.
    first_bank: usize,
    /// The number of ids in the latest decode acquire.
    latest_ids: usize,
    /// The number of tokens that those ids belong to.
    latest_tokens: usize,
}

impl TokenCounter {
    pub const BYTES_PER_BANK: usize = size_of::<Candidates>();

    pub fn new(banks: &[BankShape]) -> Self {
        let candidates = |shape: &BankShape| Candidates {
            stated: shape.top_k.map(|top_k| top_k as usize).filter(|top_k| (1..=MAX_TOP_K).contains(top_k)),
            max: shape.max_top_k(),
            cooldowns: [0; MAX_TOP_K],
        };
        Self {
            banks: banks.iter().map(candidates).collect(),
            first_bank: usize::MAX,
            latest_ids: 0,
            latest_tokens: 0,
        }
    }

    /// The number of tokens in a decode acquire, which divides `ids.len()`. `ids` must not be empty.
    pub fn count_tokens(&mut self, bank: usize, ids: &[u32]) -> usize {
        self.first_bank = self.first_bank.min(bank);
        // The later banks of a step reuse the first bank's count if they have as many ids. A chunk bank
        // needs this: its ids are derived from another bank's, and do repeat within a token.
        if bank == self.first_bank || ids.len() != self.latest_ids {
            self.banks[bank].observe(ids);
            self.latest_ids = ids.len();
            self.latest_tokens = ids.len() / self.banks[bank].best();
        }
        self.latest_tokens
    }

    /// The top-k of the latest decode acquire or, before there is one, the best guess for `bank`.
    pub fn latest_top_k(&self, bank: usize) -> usize {
        self.latest_ids.checked_div(self.latest_tokens).unwrap_or_else(|| self.banks[bank].best())
    }
}
