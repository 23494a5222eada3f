//! An acquire, from its arrival at the lease-keeper to its grant.

use std::sync::Arc;

use tracing::Span;

use crate::actor::{Job, Urgency};
use crate::memory::slots::{Claim, Expert, Planes, SlotTable, State};
use crate::profile::StageTimer;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AcquireKind {
    /// One lease for all the ids.
    Whole,
    /// The first wave, which leases only the experts that need no load. The policy sees all the ids.
    ResidentWave,
    /// Any other wave. The policy has seen its ids already.
    LaterWave,
}

pub(crate) struct AcquireJob {
    pub bank: usize,
    /// As the application gave them.
    pub ids: Vec<u32>,
    /// The distinct ones, ascending.
    pub experts: Vec<Expert>,
    pub kind: AcquireKind,
    pub timer: StageTimer,
    pub job: Job,
}

impl AcquireJob {
    /// Whether it is a wave of a prefill, whose experts must not push out those of decode.
    pub(super) fn is_scan(&self) -> bool {
        self.kind != AcquireKind::Whole && self.job.urgency == Urgency::Prefill
    }
}

/// The contents of a lease.
pub(crate) struct Grant {
    pub bank: usize,
    pub ids: Vec<u32>,
    /// A slot for each id.
    pub slots: Vec<u32>,
    /// Each distinct slot and its memory, ascending.
    pub held: Vec<(u32, Arc<Planes>)>,
}

/// An acquire whose slots are claimed.
pub(super) struct Waiter {
    pub span: Span,
    pub claim: Claim,
    pub request: AcquireJob,
}

impl Waiter {
    /// Its experts whose slots have not begun to fill, each with its slot.
    pub fn unfilled<'a>(&'a self, table: &'a SlotTable) -> impl Iterator<Item = (Expert, u32)> + 'a {
        let pairs = self.request.experts.iter().copied().zip(self.claim.slots.iter().copied());
        pairs.filter(|&(_, slot)| table.state(slot).awaits_upload())
    }

    pub fn states<'a>(&'a self, table: &'a SlotTable) -> impl Iterator<Item = State> + 'a {
        self.claim.slots.iter().map(|&slot| table.state(slot))
    }

    /// All its slots must be ready.
    pub fn grant(&mut self, table: &mut SlotTable) {
        let AcquireJob { bank, ids, experts, job, .. } = &mut self.request;
        let claimed = &self.claim.slots;
        let slots = ids.iter().map(|&id| claimed[experts.partition_point(|expert| expert.id < id)]).collect();
        let mut held: Vec<_> = claimed.iter().map(|&slot| (slot, table.share(slot))).collect();
        held.sort_unstable_by_key(|(slot, _)| *slot);
        table.confirm(&self.claim);
        job.grant(Grant { bank: *bank, ids: std::mem::take(ids), slots, held });
    }
}
