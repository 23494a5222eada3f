//! An acquire, from its arrival at the lease-keeper to its grant.

use std::sync::Arc;

use tracing::Span;

use crate::actor::Job;
use crate::memory::slots::{Claim, Expert, Planes, SlotTable, State};
use crate::profile::Clock;

/// Which part of a host's request an acquire is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Portion {
    Whole,
    /// The first wave: those of the ids that need no load. The policy sees all of them.
    Residents,
    /// A later wave, which the policy has seen already.
    Wave,
}

pub(crate) struct AcquireJob {
    pub bank: usize,
    pub ids: Vec<u32>,
    /// The distinct ones, ascending.
    pub experts: Vec<Expert>,
    pub portion: Portion,
    pub clock: Clock,
    pub job: Job,
}

/// The contents of a lease.
pub(crate) struct Grant {
    pub bank: usize,
    pub ids: Vec<u32>,
    /// A slot for each id.
    pub slots: Vec<u32>,
    /// Each pinned slot and its memory, ascending.
    pub held: Vec<(u32, Arc<Planes>)>,
}

/// An acquire whose slots are pinned.
pub(super) struct Waiter {
    pub span: Span,
    pub claim: Claim,
    /// It is part of a prefill in waves, whose experts must not push out those of decode.
    pub passing: bool,
    pub request: AcquireJob,
}

impl Waiter {
    /// Its experts whose slots have not begun to fill, each with its slot.
    pub fn awaited<'a>(&'a self, table: &'a SlotTable) -> impl Iterator<Item = (Expert, u32)> + 'a {
        let pairs = self.request.experts.iter().copied().zip(self.claim.slots.iter().copied());
        pairs.filter(|&(_, slot)| table.state(slot) == State::Awaiting)
    }

    pub fn states<'a>(&'a self, table: &'a SlotTable) -> impl Iterator<Item = State> + 'a {
        self.claim.slots.iter().map(|&slot| table.state(slot))
    }

    /// All its slots must be ready.
    pub fn grant(&mut self, table: &mut SlotTable) {
        let AcquireJob { bank, ids, experts, job, .. } = &mut self.request;
        let pinned = &self.claim.slots;
        let slots = ids.iter().map(|&id| pinned[experts.partition_point(|expert| expert.id < id)]).collect();
        let mut held: Vec<_> = pinned.iter().map(|&slot| (slot, table.share(slot))).collect();
        held.sort_unstable_by_key(|(slot, _)| *slot);
        table.confirm(&self.claim);
        job.grant(Grant { bank: *bank, ids: std::mem::take(ids), slots, held });
    }
}
