//! Predicts when each bank will next be acquired, from the acquires so far. Time is counted in acquires.
//!
//! In a shared pool, an expert holds a slot but cannot be hit until its bank is next acquired, so the
//! longer that wait, the lower its score should be. LRU ignores this, which is why it never hits in a
//! pool smaller than one token's working set: it always evicts the layer that comes next.

/// For how many periods a kept expert is expected to hold its slot after its bank's next acquire.
const EXTRA_PERIODS: f32 = 1.0;

#[derive(Clone)]
struct BankTiming {
    last_acquired: Option<u64>,
    /// The last two intervals between the bank's acquires. The longer is taken as its period, because
    /// an application may acquire a bank twice in a row.
    intervals: [f32; 2],
    discount: f32,
}

pub(super) struct Schedule {
    banks: Box<[BankTiming]>,
    now: u64,
}

impl Schedule {
    pub const BYTES_PER_BANK: usize = size_of::<BankTiming>();

    pub fn new(banks: usize) -> Self {
        let period = banks as f32;
        let discount = 1.0 / (period * (1.0 + EXTRA_PERIODS));
        let timing = BankTiming { last_acquired: None, intervals: [period; 2], discount };
        Self { banks: vec![timing; banks].into(), now: 0 }
    }

    /// Records an acquire of `bank`, and updates every bank's discount.
    pub fn observe(&mut self, bank: usize) {
        self.now += 1;
        let acquired = &mut self.banks[bank];
        if let Some(previous) = acquired.last_acquired {
            acquired.intervals = [(self.now - previous) as f32, acquired.intervals[0]];
        }
        acquired.last_acquired = Some(self.now);
        for timing in &mut self.banks {
            let period = timing.intervals[0].max(timing.intervals[1]);
            let elapsed = (self.now - timing.last_acquired.unwrap_or(0)) as f32;
            // A bank that is overdue is expected to take as long again as it is overdue.
            let wait = (period - elapsed).abs();
            timing.discount = 1.0 / (wait + EXTRA_PERIODS * period);
        }
    }

    /// The factor for this bank's scores in a pool: one over the time that a kept expert holds its slot.
    #[inline]
    pub fn discount(&self, bank: usize) -> f32 {
        self.banks.get(bank).map_or(0.0, |timing| timing.discount)
    }
}
