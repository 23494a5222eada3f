//! How many tokens an acquire's ids belong to.
//!
//! A model's top-k may be unknown, or overridden by its host. The ids tell: their number is a multiple
//! of a token's, and no token names an expert twice.

use super::BankShape;

/// The most ids of a token, in any bank.
pub(super) const WIDEST: usize = 32;

/// For how many acquires a width is ruled out once it has failed to fit. Two tokens may share no
/// expert for a while, and look like one.
const DOUBT: u8 = 64;

/// Ids searched for repeats, which bounds the cost of a large batch.
const SEARCHED: usize = 64;

struct Widths {
    stated: Option<usize>,
    widest: usize,
    /// For each width from 1.
    doubts: [u8; WIDEST],
}

impl Widths {
    fn weigh(&mut self, ids: &[u32]) {
        let repeats = |token: &[u32]| (1..token.len()).any(|at| token[..at].contains(&token[at]));
        for (width, doubt) in (1..=self.widest).zip(&mut self.doubts) {
            let fits =
                ids.len().is_multiple_of(width) && !ids.chunks(width).take(SEARCHED / width).any(repeats);
            *doubt = if fits { doubt.saturating_sub(1) } else { DOUBT };
        }
    }

    fn likeliest(&self) -> usize {
        let mut candidates = self.stated.into_iter().chain((1..=self.widest).rev());
        candidates.find(|width| self.doubts[width - 1] == 0).unwrap_or(1)
    }
}

pub(super) struct Splitter {
    banks: Box<[Widths]>,
    /// The lowest bank seen, with which a step begins.
    leader: usize,
    /// The number of ids in the latest acquire, and of its tokens.
    latest: (usize, usize),
}

impl Splitter {
    pub const BYTES_PER_BANK: usize = size_of::<Widths>();

    pub fn new(banks: &[BankShape]) -> Self {
        let widths = |shape: &BankShape| Widths {
            stated: shape.top_k.map(|top_k| top_k as usize).filter(|top_k| (1..=WIDEST).contains(top_k)),
            widest: shape.widest_token(),
            doubts: [0; WIDEST],
        };
        Self { banks: banks.iter().map(widths).collect(), leader: usize::MAX, latest: (0, 0) }
    }

    /// A divisor of `ids.len()`, which is not 0.
    pub fn count_tokens(&mut self, bank: usize, ids: &[u32]) -> usize {
        self.leader = self.leader.min(bank);
        // The rest of a step follows its leader, as it must where a bank's ids are derived from
        // another's and do repeat within a token.
        if bank == self.leader || ids.len() != self.latest.0 {
            self.banks[bank].weigh(ids);
            self.latest = (ids.len(), ids.len() / self.banks[bank].likeliest());
        }
        self.latest.1
    }

    /// The ids of one token, as decode last showed.
    pub fn usual_width(&self, bank: usize) -> usize {
        let (ids, tokens) = self.latest;
        ids.checked_div(tokens).unwrap_or_else(|| self.banks[bank].likeliest())
    }
}
