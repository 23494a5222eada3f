//! Every layer's slots, under one eviction policy.

use super::{AcquireJob, AcquireKind};
use crate::actor::Urgency;
use crate::memory::slots::{Claim, Expert, Shortage, SlotTable};
use crate::policy::Forecast;

pub(crate) struct SlotStore {
    tables: Vec<SlotTable>,
    /// For each bank, an index into `tables`.
    table_of: Vec<usize>,
    /// `None` for LRU, under which all experts have the same score.
    forecast: Option<Forecast>,
    is_pooled: bool,
}

impl SlotStore {
    pub fn new(tables: Vec<SlotTable>, table_of: Vec<usize>, forecast: Option<Forecast>) -> Self {
        Self { is_pooled: tables.len() < table_of.len(), tables, table_of, forecast }
    }

    pub(super) fn table(&self, bank: usize) -> &SlotTable {
        &self.tables[self.table_of[bank]]
    }

    pub(super) fn table_mut(&mut self, bank: usize) -> &mut SlotTable {
        &mut self.tables[self.table_of[bank]]
    }

    pub(super) fn has_slot(&self, expert: Expert) -> bool {
        self.table(expert.bank).slot_of(expert).is_some()
    }

    /// Shows the request to the policy, and claims its slots. A resident wave is first narrowed to the
    /// experts that have a slot.
    pub(super) fn claim(&mut self, request: &mut AcquireJob) -> Result<Claim, Shortage> {
        let bank = request.bank;
        if let Some(forecast) = &mut self.forecast
            && request.kind != AcquireKind::LaterWave
        {
            forecast.observe(bank, &request.ids, request.job.urgency == Urgency::Prefill);
        }
        if request.kind == AcquireKind::ResidentWave {
            request.experts.retain(|&expert| self.has_slot(expert));
            request.ids = request.experts.iter().map(|expert| expert.id).collect();
        }
        let has_misses = request.experts.iter().any(|&expert| !self.has_slot(expert));
        if has_misses && let Some(forecast) = &mut self.forecast {
            forecast.prepare(bank);
        }
        let score = |Expert { bank, id }| match &self.forecast {
            Some(forecast) if self.is_pooled => forecast.pooled_score(bank, id),
            Some(forecast) => forecast.score(bank, id),
            None => 0.0,
        };
        self.tables[self.table_of[bank]].claim(&request.experts, request.is_scan(), score)
    }
}
