//! Starts the reads and uploads that fill the claimed slots.
//!
//! A failed read must evict nothing. So a miss is read straight into its slot only if no victim is there. Any other
//! goes to staging, and the victims are overwritten when every read of the acquire has succeeded. The exception is an
//! acquire that misses more than staging holds: it overwrites its victims as it goes.

use std::collections::HashSet;

use tracing::{Span, debug_span};

use super::waiter::Waiter;
use super::{LeaseKeeper, SlotAccess, SlotStore, StagingCache};
use crate::actor::{Fill, Message, Outbox, ReaderMessage, SharedState, UploaderMessage, Urgency};
use crate::io::plan::ExpertLayout;
use crate::memory::slots::{Expert, SlotTable, State};

impl LeaseKeeper {
    pub(super) fn start_direct_reads(&mut self, outbox: &dyn Outbox) {
        for waiter in self.waiting.iter_mut().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let bank = waiter.request.bank;
            let urgency = waiter.request.job.urgency;
            let room = self.direct_reads.room(urgency);
            if room == 0 || self.store.access(bank) == SlotAccess::Staged {
                continue;
            }
            // Those that need staging must not hide the others.
            let limit = room + self.staging.max_share();
            for miss in waiter.next_unfilled(self.store.table(bank), limit) {
                if self.direct_reads.room(urgency) > 0
                    && self.store.table(bank).state(miss.1) == State::Reserved
                    && !needs_staging(waiter, miss, &self.store, &self.staging)
                {
                    self.direct_reads.start(miss, urgency, &waiter.span, &mut self.store, outbox);
                }
            }
        }
    }

    /// An acquire with a draining slot keeps its victims, because it may yet lose its staging and have to read again.
    pub(super) fn start_uploads(&mut self, outbox: &dyn Outbox) {
        for waiter in self.waiting.iter_mut().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let table = self.store.table_mut(waiter.request.bank);
            let urgency = waiter.request.job.urgency;
            let unfilled = waiter.next_unfilled(table, self.staging.max_share());
            let is_draining = is_any_draining(&unfilled, table);
            self.awaits_fence |= is_draining && !self.fenced_releases.is_empty();
            let may_overwrite_victims = waiter.exceeds_staging
                || (!is_draining
                    && unfilled.iter().all(|&(expert, _)| self.staging.is_cached(expert))
                    && !waiter.has_slot_in(State::Reading, table));
            for (expert, slot) in unfilled {
                self.staging.demand(expert, urgency);
                if !self.staging.is_cached(expert)
                    || table.state(slot) == State::Draining
                    || (table.holds_victim(slot) && !may_overwrite_victims)
                {
                    continue;
                }
                if !waiter.request.is_scan() {
                    self.staging.touch(expert);
                }
                let mut load = self.staging.begin_upload(expert);
                load.span = waiter.span.clone();
                load.timer = self.shared.profiler.timer();
                let fill = Fill { load, slot, planes: table.begin_fill(slot, State::Uploading), urgency };
                outbox.send(Message::Uploader(UploaderMessage::Expert(fill)));
            }
        }
    }

    /// Acquires get staging in turn, and each gets all that it needs at once. Otherwise two could each hold
    /// a part that the other is waiting for. An acquire that is larger than all the staging is the exception:
    /// it takes what there is.
    ///
    /// An acquire with a draining slot waits for a stream, which may take any time. So its turn comes after the
    /// others', and they take its staging if they need it.
    ///
    /// If all got what they need, it returns the experts whose staging a hint must not take.
    pub(super) fn start_staged_reads(&mut self, outbox: &dyn Outbox) -> Option<HashSet<Expert>> {
        // The experts whose staging must not be taken for others.
        let mut reserved = HashSet::new();
        // Those of them that acquires without a draining slot want.
        let mut reserved_firmly = HashSet::new();
        let mut needing_reads = Vec::new();
        for waiter in self.waiting.iter_mut().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let table = self.store.table(waiter.request.bank);
            let mut unfilled = waiter.next_unfilled(table, self.staging.max_share());
            let is_draining = is_any_draining(&unfilled, table);
            unfilled.retain(|&miss| needs_staging(waiter, miss, &self.store, &self.staging));
            let experts: Vec<Expert> = unfilled.into_iter().map(|(expert, _)| expert).collect();
            let has_all_staging = experts.iter().all(|&expert| self.staging.contains(expert));
            if has_all_staging || waiter.exceeds_staging {
                reserved.extend(&experts);
                if !is_draining {
                    reserved_firmly.extend(&experts);
                }
            }
            if !has_all_staging {
                needing_reads.push((&*waiter, experts, is_draining));
            }
        }
        needing_reads.sort_by_key(|&(_, _, is_draining)| is_draining);
        for (waiter, mut experts, is_draining) in needing_reads {
            reserved.extend(&experts);
            if !is_draining {
                reserved_firmly.extend(&experts);
            }
            experts.retain(|&expert| !self.staging.contains(expert));
            let min_buffers = if waiter.exceeds_staging { 1 } else { experts.len() };
            let mut room = self.staging.make_room(experts.len(), min_buffers, &reserved);
            if room < experts.len() && !is_draining && reserved_firmly.len() < reserved.len() {
                room = self.staging.make_room(experts.len(), min_buffers, &reserved_firmly);
            }
            for &expert in experts.iter().take(room) {
                let urgency = waiter.request.job.urgency;
                read_into_staging(&self.shared, &mut self.staging, expert, urgency, &waiter.span, outbox);
            }
            if room < experts.len() {
                return None;
            }
        }
        Some(reserved)
    }
}

fn is_any_draining(unfilled: &[(Expert, u32)], table: &SlotTable) -> bool {
    unfilled.iter().any(|&(_, slot)| table.state(slot) == State::Draining)
}

fn needs_staging(
    waiter: &Waiter,
    (expert, slot): (Expert, u32),
    store: &SlotStore,
    staging: &StagingCache,
) -> bool {
    store.access(expert.bank) == SlotAccess::Staged
        || staging.contains(expert)
        || (store.table(expert.bank).holds_victim(slot) && !waiter.exceeds_staging)
}

/// Room must have been made.
pub(super) fn read_into_staging(
    SharedState { checkpoint, files, counters, profiler, .. }: &SharedState,
    staging: &mut StagingCache,
    expert: Expert,
    urgency: Urgency,
    parent: &Span,
    outbox: &dyn Outbox,
) {
    counters.experts_read.add(1);
    let layout = ExpertLayout::new(&checkpoint.banks()[expert.bank], expert.id, files);
    let span = debug_span!(parent: parent, "load", expert = expert.id);
    let load = staging.begin_read(expert, urgency, layout, profiler.timer(), span);
    outbox.send(Message::Reader(ReaderMessage::Expert(load)));
}
