//! Reads that go straight into a slot, with no staging and no copy.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::{AcquireJob, SlotAccess, SlotStore};
use crate::actor::{Load, Message, Outbox, ReaderMessage, SharedState, SharedUrgency, Urgency};
use crate::io::plan::ExpertLayout;
use crate::memory::slots::{Expert, State, cut_into_planes, whole_slot};

/// The most that the reader has at once. That keeps its queue full, and its own steps short.
pub(crate) const MAX_DIRECT_READS: usize = 64;

struct DirectRead {
    expert: Expert,
    slot: u32,
    urgency: SharedUrgency,
}

pub(super) struct DirectReads {
    shared: Arc<SharedState>,
    in_flight: Vec<DirectRead>,
}

impl DirectReads {
    pub fn new(shared: Arc<SharedState>) -> Self {
        Self { shared, in_flight: Vec::new() }
    }

    /// How many may start now. Less urgent work leaves room for more urgent work.
    pub fn room(&self, urgency: Urgency) -> usize {
        let limit = match urgency {
            Urgency::Withdrawn | Urgency::Decode | Urgency::LargeDecode => MAX_DIRECT_READS,
            Urgency::Prefill => MAX_DIRECT_READS * 3 / 4,
            Urgency::Hint => MAX_DIRECT_READS / 4,
        };
        limit.saturating_sub(self.in_flight.len())
    }

    /// The slot must be reserved, and there must be room.
    pub fn start(
        &mut self,
        (expert, slot): (Expert, u32),
        urgency: Urgency,
        parent: &Span,
        store: &mut SlotStore,
        outbox: &dyn Outbox,
    ) {
        let SharedState { checkpoint, files, counters, profiler, .. } = &*self.shared;
        let bank = &checkpoint.banks()[expert.bank];
        let mut buffers = store.table_mut(expert.bank).begin_fill(slot, State::Reading);
        let layout = if store.access(expert.bank) == SlotAccess::Padded {
            buffers = vec![whole_slot(buffers)];
            ExpertLayout::new(bank, expert.id, files)
        } else {
            ExpertLayout::unpadded(bank, expert.id)
        };
        counters.experts_read.add(1);
        let urgency = SharedUrgency::new(urgency);
        self.in_flight.push(DirectRead { expert, slot, urgency: urgency.clone() });
        let span = debug_span!(parent: parent, "load", expert = expert.id);
        let load = Load { expert, urgency, layout, buffers, slot: Some(slot), timer: profiler.timer(), span };
        outbox.send(Message::Reader(ReaderMessage::Expert(load)));
    }

    /// Gives the memory back to its slot, and says whether that is still promised to the load's expert.
    pub fn end(&mut self, mut load: Load, slot: u32, succeeded: bool, store: &mut SlotStore) -> bool {
        let expert = load.expert;
        self.in_flight.retain(|read| (read.expert, read.slot) != (expert, slot));
        let planes = if store.access(expert.bank) == SlotAccess::Padded {
            let bank = &self.shared.checkpoint.banks()[expert.bank];
            let lengths = bank.planes().iter().map(|plane| plane.bytes());
            let places: Vec<_> = load.layout.staged_at.iter().copied().zip(lengths).collect();
            cut_into_planes(load.buffers.remove(0), &places)
        } else {
            load.buffers
        };
        store.table_mut(expert.bank).end_fill(slot, planes, succeeded)
    }

    /// Makes the reads of an acquire's experts as urgent as it is.
    pub fn demand(&self, request: &AcquireJob) {
        for read in self.in_flight.iter().filter(|read| request.wants(read.expert)) {
            read.urgency.raise(request.job.urgency);
        }
    }

    /// Stops the reads whose slots have been taken from their experts.
    pub fn withdraw_unwanted(&self, store: &SlotStore) {
        for read in &self.in_flight {
            if store.table(read.expert.bank).state(read.slot) != State::Reading {
                read.urgency.raise(Urgency::Withdrawn);
            }
        }
    }
}
