//! An acquire, from its arrival at the lease-keeper to its grant.

use std::collections::VecDeque;
use std::sync::Arc;

use tracing::Span;

use crate::actor::{Job, Urgency};
use crate::memory::slots::{Claim, Expert, Planes, SlotTable, State};
use crate::profile::StageTimer;
use crate::request::Acquire;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AcquireKind {
    /// One lease for all the ids.
    Whole,
    /// The first wave, which leases only the experts that need no load. The policy sees all the ids.
    ResidentWave,
    /// Any other wave. The policy has seen its ids already.
    LaterWave,
    /// For copying an expert to a GPU. The policy does not see it.
    Copy,
}

impl AcquireKind {
    /// Whether its ids are what a router chose.
    pub fn is_routing(self) -> bool {
        matches!(self, Self::Whole | Self::ResidentWave)
    }

    /// Whether it is a wave of a prefill, whose experts must not push out those of decode.
    pub(super) fn is_scan(self, urgency: Urgency) -> bool {
        self != Self::Whole && urgency == Urgency::Prefill
    }
}

/// What an acquire does about others that hold slots, or wait for them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// It takes slots if there are enough, even ahead of those that wait. Otherwise it fails.
    None,
    /// It takes nothing while others wait, and does not wait itself.
    Yields,
    /// It waits for its turn, and then for enough slots.
    Waits,
}

pub(crate) struct AcquireJob {
    pub bank: usize,
    /// As the application gave them.
    pub ids: Vec<u32>,
    /// Empty, with room for a slot for each id. The submit allocates it, because a submit can fail.
    pub slots: Vec<u32>,
    /// The distinct ones, ascending.
    pub experts: Vec<Expert>,
    /// The bank's experts that the application holds on a GPU, ascending. Only a first wave has any.
    pub elsewhere: Vec<u32>,
    pub kind: AcquireKind,
    pub patience: Patience,
    pub timer: StageTimer,
    pub job: Job,
}

impl AcquireJob {
    pub(super) fn is_scan(&self) -> bool {
        self.kind.is_scan(self.job.urgency)
    }

    pub(super) fn wants(&self, expert: Expert) -> bool {
        self.experts.binary_search(&expert).is_ok()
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

/// An acquire whose slots are claimed. Each step looks at only a few of them, however many there are.
pub(super) struct Waiter {
    pub span: Span,
    pub claim: Claim,
    pub request: AcquireJob,
    /// Its experts whose slots had not begun to fill at the last look, each with its slot.
    pub unfilled: VecDeque<(Expert, u32)>,
    /// Whether it misses more experts than staging holds, and so cannot keep its victims until all are read.
    pub exceeds_staging: bool,
    /// So many of the claim's first slots are ready.
    ready: usize,
}

impl Waiter {
    pub fn new(
        span: Span,
        claim: Claim,
        request: AcquireJob,
        table: &SlotTable,
        staging_share: usize,
    ) -> Self {
        let pairs = request.experts.iter().copied().zip(claim.slots.iter().copied());
        let unfilled: VecDeque<_> = pairs.filter(|&(_, slot)| table.state(slot).awaits_fill()).collect();
        Self { span, claim, request, exceeds_staging: unfilled.len() > staging_share, unfilled, ready: 0 }
    }

    /// Up to `limit` of its experts whose slots have not begun to fill.
    pub fn next_unfilled(&mut self, table: &SlotTable, limit: usize) -> Vec<(Expert, u32)> {
        let mut next = Vec::new();
        while next.len() < limit
            && let Some((expert, slot)) = self.unfilled.pop_front()
        {
            if table.state(slot).awaits_fill() {
                next.push((expert, slot));
            }
        }
        for &pair in next.iter().rev() {
            self.unfilled.push_front(pair);
        }
        next
    }

    pub fn has_slot_in(&self, state: State, table: &SlotTable) -> bool {
        self.claim.slots[self.ready..].iter().any(|&slot| table.state(slot) == state)
    }

    pub fn is_ready(&mut self, table: &SlotTable) -> bool {
        let rest = &self.claim.slots[self.ready..];
        self.ready += rest.iter().take_while(|&&slot| table.state(slot) == State::Ready).count();
        self.ready == self.claim.slots.len()
    }

    /// All its slots must be ready.
    pub fn grant(&mut self, table: &mut SlotTable) {
        let AcquireJob { bank, ids, slots, experts, job, .. } = &mut self.request;
        let claimed = &self.claim.slots;
        let slot_of = |id| experts.binary_search_by_key(id, |expert| expert.id).map(|index| claimed[index]);
        slots.extend(ids.iter().map(|id| slot_of(id).unwrap_or(Acquire::NONE)));
        let mut held: Vec<_> = claimed.iter().map(|&slot| (slot, table.share(slot))).collect();
        held.sort_unstable_by_key(|(slot, _)| *slot);
        table.confirm(&self.claim);
        job.grant(Grant { bank: *bank, ids: std::mem::take(ids), slots: std::mem::take(slots), held });
    }
}
