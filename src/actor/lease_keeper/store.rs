//! Every layer's slots, under one eviction policy.

use super::{AcquireJob, Portion};
use crate::actor::Urgency;
use crate::memory::slots::{Claim, Expert, Shortage, SlotTable};
use crate::policy::Forecast;

pub(crate) struct Store {
    tables: Vec<SlotTable>,
    /// For each bank.
    table_of: Vec<usize>,
    /// `None` for LRU, under which all experts are worth the same.
    forecast: Option<Forecast>,
    pooled: bool,
}

impl Store {
    pub fn new(tables: Vec<SlotTable>, table_of: Vec<usize>, forecast: Option<Forecast>) -> Self {
        Self { pooled: tables.len() < table_of.len(), tables, table_of, forecast }
    }

    pub(super) fn table(&self, bank: usize) -> &SlotTable {
        &self.tables[self.table_of[bank]]
    }

    pub(super) fn table_mut(&mut self, bank: usize) -> &mut SlotTable {
        &mut self.tables[self.table_of[bank]]
    }

    pub(super) fn is_mapped(&self, expert: Expert) -> bool {
        self.table(expert.bank).slot_of(expert).is_some()
    }

    /// Shows the request to the policy, narrows it to its portion, and pins that.
    pub(super) fn claim(&mut self, request: &mut AcquireJob, passing: bool) -> Result<Claim, Shortage> {
        let (bank, pooled) = (request.bank, self.pooled);
        if let Some(forecast) = &mut self.forecast
            && matches!(request.portion, Portion::Whole | Portion::Residents)
        {
            forecast.observe(bank, &request.ids, request.job.urgency == Urgency::Prefill);
        }
        if request.portion == Portion::Residents {
            request.experts.retain(|&expert| self.is_mapped(expert));
            request.ids = request.experts.iter().map(|expert| expert.id).collect();
        }
        if request.experts.iter().any(|&expert| !self.is_mapped(expert))
            && let Some(forecast) = &mut self.forecast
        {
            forecast.prepare(bank);
        }
        let worth = |Expert { bank, id }| match &self.forecast {
            Some(forecast) if pooled => forecast.pooled_score(bank, id),
            Some(forecast) => forecast.score(bank, id),
            None => 0.0,
        };
        self.tables[self.table_of[bank]].claim(&request.experts, passing, worth)
    }
}
