//! Every served layer's slots, under one eviction policy.

use super::AcquireKind;
use crate::actor::Urgency;
use crate::memory::slots::{Claim, Expert, HintCounts, ResidentBits, Retiring, Scores, Shortage, SlotTable};
use crate::policy::Forecast;

/// How the disk's bytes can get into some slots.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SlotAccess {
    /// Only by an upload from staging.
    Staged,
    /// Also by a read into each plane, which is whole sectors.
    Unpadded,
    /// Only by reads into the slot's one buffer, which has room for the sectors around the planes.
    Padded,
}

pub(crate) struct SlotStore {
    tables: Vec<(SlotTable, SlotAccess)>,
    /// For each bank that is served, an index into `tables`.
    table_of: Vec<Option<usize>>,
    policy: Policy,
}

struct Policy {
    /// `None` for LRU, under which all experts have the same score.
    forecast: Option<Forecast>,
    is_pooled: bool,
    /// For each bank, the experts that the application holds on a GPU, ascending. A slot is wasted on those.
    elsewhere: Vec<Vec<u32>>,
}

impl Policy {
    fn is_elsewhere(&self, Expert { bank, id }: Expert) -> bool {
        self.elsewhere[bank].binary_search(&id).is_ok()
    }
}

impl Scores for Policy {
    fn score(&self, expert: Expert) -> f32 {
        if self.is_elsewhere(expert) {
            return 0.0;
        }
        self.forecast.as_ref().map_or(1.0, |forecast| forecast.score(expert.bank, expert.id))
    }

    fn weight(&self, bank: usize) -> f32 {
        self.forecast.as_ref().filter(|_| self.is_pooled).map_or(1.0, |forecast| forecast.pool_weight(bank))
    }
}

impl SlotStore {
    pub fn new(
        tables: Vec<(SlotTable, SlotAccess)>,
        table_of: Vec<Option<usize>>,
        forecast: Option<Forecast>,
    ) -> Self {
        let is_pooled = tables.len() < table_of.iter().flatten().count();
        let elsewhere = vec![Vec::new(); table_of.len()];
        Self { tables, table_of, policy: Policy { forecast, is_pooled, elsewhere } }
    }

    /// `bits` are each bank's, whether or not it is served.
    pub(super) fn publish(&mut self, bits: impl Iterator<Item = ResidentBits>) {
        for (bank, (table, bits)) in self.table_of.iter().zip(bits).enumerate() {
            if let Some(table) = *table {
                self.tables[table].0.publish(bank, bits);
            }
        }
    }

    /// Banks that share slots have the same one.
    pub(super) fn table_index(&self, bank: usize) -> usize {
        self.table_of[bank].expect("only a served bank is asked for")
    }

    pub(super) fn table(&self, bank: usize) -> &SlotTable {
        &self.tables[self.table_index(bank)].0
    }

    pub fn table_mut(&mut self, bank: usize) -> &mut SlotTable {
        let index = self.table_index(bank);
        &mut self.tables[index].0
    }

    pub(super) fn table_at(&mut self, index: usize) -> &mut SlotTable {
        &mut self.tables[index].0
    }

    /// Retires up to `count` of a table's slots before `end`. It returns them, the last first, and how many experts
    /// were evicted.
    pub(super) fn retire(
        &mut self,
        index: usize,
        mut end: u32,
        count: usize,
        how: Retiring,
    ) -> (Vec<u32>, u64) {
        let (table, access) = &mut self.tables[index];
        let mut evicted = 0;
        let retire_next = || {
            end = table.retire_below(end, how, *access == SlotAccess::Padded, &self.policy, &mut evicted)?;
            Some(end)
        };
        (std::iter::from_fn(retire_next).take(count).collect(), evicted)
    }

    pub(super) fn access(&self, bank: usize) -> SlotAccess {
        self.tables[self.table_index(bank)].1
    }

    pub(super) fn has_slot(&self, expert: Expert) -> bool {
        self.table(expert.bank).slot_of(expert).is_some()
    }

    pub(super) fn is_elsewhere(&self, expert: Expert) -> bool {
        self.policy.is_elsewhere(expert)
    }

    pub(super) fn set_elsewhere(&mut self, bank: usize, ids: Vec<u32>) {
        if self.policy.elsewhere[bank] != ids {
            self.policy.elsewhere[bank] = ids;
            self.table_mut(bank).note_new_scores(bank);
        }
    }

    /// Shows an acquire's ids to the policy, before its claim.
    pub fn observe(&mut self, bank: usize, ids: &[u32], urgency: Urgency) {
        if let Some(forecast) = &mut self.policy.forecast {
            forecast.observe(bank, ids, urgency == Urgency::Prefill);
            let table = self.table_mut(bank);
            table.note_new_scores(bank);
            // The scores have learnt from the prompt, so they know which of its experts are worth keeping.
            if urgency != Urgency::Prefill {
                table.end_scans();
            }
        }
    }

    /// `experts` are distinct, ascending and from `bank`.
    pub fn claim(
        &mut self,
        bank: usize,
        experts: &[Expert],
        kind: AcquireKind,
        urgency: Urgency,
    ) -> Result<Claim, Shortage> {
        let has_misses = experts.iter().any(|&expert| !self.has_slot(expert));
        if has_misses && let Some(forecast) = &mut self.policy.forecast {
            forecast.prepare(bank);
        }
        let index = self.table_index(bank);
        self.tables[index].0.claim(bank, experts, kind.is_scan(urgency), &self.policy)
    }

    /// The counts since this was last called.
    pub(super) fn take_hint_counts(&mut self) -> HintCounts {
        let mut counts = HintCounts::default();
        // Either all slots are padded or none is, and only padded ones take hints.
        for (table, _) in self.tables.iter_mut().take_while(|(_, access)| *access == SlotAccess::Padded) {
            let HintCounts { used, wasted } = std::mem::take(&mut table.hint_counts);
            counts.used += used;
            counts.wasted += wasted;
        }
        counts
    }

    /// See [`SlotTable::evict_for_hints`].
    pub(super) fn evict_for_hints(&mut self, bank: usize, hints: usize) -> usize {
        let index = self.table_index(bank);
        self.tables[index].0.evict_for_hints(bank, hints, &self.policy)
    }
}
