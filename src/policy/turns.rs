//! When each bank will next be acquired, counted in acquires and learnt from the order so far.
//!
//! In a shared pool an expert earns nothing while it waits for its bank's turn. Ignoring that is why
//! one LRU collapses below a token's working set: it always evicts the layer that comes next.

/// How many rounds a kept expert is expected to hold its slot beyond its bank's next turn.
const FURTHER_ROUNDS: f32 = 1.0;

#[derive(Clone)]
struct Turn {
    latest: Option<u64>,
    /// The last two gaps. The longer is the round, since a host may take a bank twice running.
    gaps: [f32; 2],
    urgency: f32,
}

pub(super) struct Turns {
    banks: Box<[Turn]>,
    now: u64,
}

impl Turns {
    pub const BYTES_PER_BANK: usize = size_of::<Turn>();

    pub fn new(banks: usize) -> Self {
        let round = banks as f32;
        let turn = Turn { latest: None, gaps: [round; 2], urgency: 1.0 / (round * (1.0 + FURTHER_ROUNDS)) };
        Self { banks: vec![turn; banks].into(), now: 0 }
    }

    pub fn take(&mut self, bank: usize) {
        self.now += 1;
        let taken = &mut self.banks[bank];
        if let Some(before) = taken.latest.replace(self.now) {
            taken.gaps = [(self.now - before) as f32, taken.gaps[0]];
        }
        for turn in &mut self.banks {
            let round = turn.gaps[0].max(turn.gaps[1]);
            // A bank that is overdue is expected to stay away as long again.
            let wait = (round - (self.now - turn.latest.unwrap_or(0)) as f32).abs();
            turn.urgency = 1.0 / (wait + FURTHER_ROUNDS * round);
        }
    }

    /// One over the time for which keeping an expert of this bank ties up a slot.
    #[inline]
    pub fn urgency(&self, bank: usize) -> f32 {
        self.banks.get(bank).map_or(0.0, |turn| turn.urgency)
    }
}
