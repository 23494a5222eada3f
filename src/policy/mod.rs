//! The default eviction policy: a forecast of how soon each expert will be wanted again.

#[derive(Debug, Clone, Copy)]
pub(crate) struct BankShape {
    pub experts: u32,
    pub top_k: Option<u32>,
}

pub(crate) struct Forecast {
    rates: Vec<Vec<f32>>,
}

impl Forecast {
    pub fn new(banks: &[BankShape]) -> Self {
        Self { rates: banks.iter().map(|bank| vec![0.0; bank.experts as usize]).collect() }
    }

    /// What [`Self::new`] allocates.
    pub fn bytes(banks: &[BankShape]) -> usize {
        banks.iter().map(|bank| size_of::<Vec<f32>>() + 4 * bank.experts as usize).sum()
    }

    /// Takes in one acquire: the original ids with repeats, token after token. `bulk` marks a prefill.
    pub fn observe(&mut self, bank: usize, ids: &[u32], bulk: bool) {
        if !bulk {
            ids.iter().for_each(|&id| self.rates[bank][id as usize] += 1.0);
            self.rates[bank].iter_mut().for_each(|rate| *rate *= 0.97);
        }
    }

    /// Call it after `observe`, and only before choosing victims.
    pub fn prepare(&mut self, _bank: usize) {}

    pub fn worth(&self, bank: usize, expert: u32) -> f32 {
        self.rates[bank][expert as usize]
    }

    pub fn pooled_worth(&self, bank: usize, expert: u32) -> f32 {
        self.worth(bank, expert)
    }
}
