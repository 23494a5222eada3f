//! Claims the slots of an acquire that arrives, refuses it, or has it wait for its turn.

use std::borrow::Cow;
use std::collections::HashSet;

use tracing::debug_span;

use super::waiter::Waiter;
use super::{AcquireJob, AcquireKind, LeaseKeeper, Patience};
use crate::config::Role;
use crate::error::error;
use crate::memory::slots::{Claim, Expert, Retiring, Shortage};
use crate::request::Acquire;

impl LeaseKeeper {
    pub(super) fn arrive(&mut self, mut request: AcquireJob) {
        if let Err(change) = self.shared.check_files(&request.timer) {
            request.job.fail(change);
        }
        if request.job.is_abandoned() {
            return;
        }
        self.shared.profiler.start(&mut request.timer);
        let bank = request.bank;
        if request.kind.is_routing() {
            self.shared.counters.banks[bank].resident.set_elsewhere(&request.elsewhere);
            self.store.set_elsewhere(bank, std::mem::take(&mut request.elsewhere));
            let wanted = request.experts.len();
            request.experts.retain(|&expert| !self.store.is_elsewhere(expert));
            self.shared.counters.banks[bank].requests.add((wanted - request.experts.len()) as u64);
            self.settle_guesses(&request);
            self.store.observe(bank, &routed(&request.ids), request.job.urgency);
        }
        let table = self.store.table_index(bank);
        let is_behind_others = request.patience != Patience::None
            && self.queued.iter().any(|earlier| self.store.table_index(earlier.bank) == table);
        if request.kind == AcquireKind::ResidentWave {
            request.experts.retain(|&expert| !is_behind_others && self.store.has_slot(expert));
            request.ids = request.experts.iter().map(|expert| expert.id).collect();
        }
        let claimed = if is_behind_others && !request.experts.is_empty() {
            Err(Shortage { missing: request.experts.len(), evictable: 0 })
        } else {
            self.try_claim(&request)
        };
        match claimed {
            Ok(claim) => self.begin(request, claim),
            Err(_) if request.patience == Patience::Waits => self.queued.push_back(request),
            Err(Shortage { missing, evictable }) => {
                self.shared.profiler.stop(&mut request.timer, Role::LeaseKeeper);
                let layer = self.shared.checkpoint.banks()[bank].layer();
                let error = error!(
                    Capacity,
                    "layer {layer} must load {missing} experts, but leases and other acquires leave {evictable} slots \
                     to load them into; drop a lease, wait for slots, or raise memory or experts.slots"
                );
                request.job.fail(error.temporary());
            }
        }
    }

    /// Lets in the queued acquires that have enough slots now. None overtakes another that needs the same slots.
    pub(super) fn admit_queued(&mut self) {
        let mut full_tables = HashSet::new();
        for request in std::mem::take(&mut self.queued) {
            let table = self.store.table_index(request.bank);
            if !full_tables.contains(&table)
                && let Ok(claim) = self.try_claim(&request)
            {
                self.begin(request, claim);
            } else {
                full_tables.insert(table);
                self.queued.push_back(request);
            }
        }
    }

    fn try_claim(&mut self, request: &AcquireJob) -> Result<Claim, Shortage> {
        let is_only_staged =
            |expert: &&Expert| !self.store.has_slot(**expert) && self.staging.contains(**expert);
        let staged = request.experts.iter().filter(is_only_staged).count();
        let claim = self.store.claim(request.bank, &request.experts, request.kind, request.job.urgency)?;
        let table = self.store.table(request.bank);
        if !table.is_settled() {
            self.retiring.get_or_insert(Retiring::Careful);
        }
        if request.kind == AcquireKind::Copy {
            return Ok(claim);
        }
        let hinted = claim.missed.iter().filter(|&&slot| !table.state(slot).awaits_fill()).count();
        let counters = &self.shared.counters;
        counters.banks[request.bank].requests.add(claim.slots.len() as u64);
        counters.banks[request.bank].misses.add(claim.missed.len() as u64);
        counters.expert_staging_hits.add((staged + hinted) as u64);
        Ok(claim)
    }

    fn begin(&mut self, mut request: AcquireJob, claim: Claim) {
        self.shared.profiler.stop(&mut request.timer, Role::LeaseKeeper);
        if !request.is_scan() {
            // Of all the experts outside the slots, these are the likeliest to be wanted.
            for &victim in &claim.victims {
                self.staging.touch(victim);
            }
        }
        self.direct_reads.demand(&request);
        let layer = self.shared.checkpoint.banks()[request.bank].layer();
        let ticket = request.job.ticket;
        let span = debug_span!(parent: None, "acquire", ticket, layer, experts = request.experts.len());
        let table = self.store.table(request.bank);
        let waiter = Waiter::new(span, claim, request, table, self.staging.max_share());
        self.waiting.push(waiter.request.job.urgency, waiter);
    }
}

/// The ids that name an expert.
fn routed(ids: &[u32]) -> Cow<'_, [u32]> {
    if !ids.contains(&Acquire::NONE) {
        return ids.into();
    }
    ids.iter().copied().filter(|&id| id != Acquire::NONE).collect()
}
