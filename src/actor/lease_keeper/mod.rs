//! Owns the expert slots and their staging. It claims an acquire's slots at once or refuses it, has the
//! misses read into staging and then uploaded, and grants the lease when all are in their slots.

mod fenced_release;
mod slot_store;
mod staging_cache;
mod waiter;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use fenced_release::FencedRelease;
pub(crate) use slot_store::SlotStore;
pub(crate) use staging_cache::StagingCache;
use tracing::{Span, debug_span};
use waiter::Waiter;
pub(crate) use waiter::{AcquireJob, AcquireKind, Grant};

use super::{
    Actor, Credit, Fill, Load, Message, Outbox, PriorityQueue, ReaderMessage, SharedState, UploaderMessage,
    Urgency, Wait,
};
use crate::config::Role;
use crate::error::{Error, ErrorKind, Result, error};
use crate::io::plan::ExpertLayout;
use crate::memory::slots::{Expert, Shortage, State};

/// Acquires and releases share one queue, so victims depend on the sequence of calls and not on timing.
pub(crate) enum KeeperMessage {
    Submitted(AcquireJob),
    Hinted(Vec<Expert>, Credit),
    Released { bank: usize, slots: Vec<u32>, fenced: Option<FencedRelease> },
    Read(Load, Result<()>),
    Filled(Fill, Result<()>),
}

pub(crate) struct LeaseKeeper {
    shared: Arc<SharedState>,
    waiting: PriorityQueue<Waiter>,
    /// Hinted experts whose reads have not started, the oldest first.
    hints: Vec<Expert>,
    /// Whether anything has happened that could let a read or an upload start.
    has_changed: bool,
    /// The oldest first.
    fenced_releases: VecDeque<FencedRelease>,
    /// Whether an upload is ready to start but for a draining slot. Only then are the fences polled.
    awaits_fence: bool,
    // The slots are listed first because they are freed before the staging.
    store: SlotStore,
    staging: StagingCache,
}

impl LeaseKeeper {
    pub fn new(shared: Arc<SharedState>, store: SlotStore, staging: StagingCache) -> Self {
        Self {
            shared,
            waiting: PriorityQueue::new(),
            hints: Vec::new(),
            has_changed: false,
            fenced_releases: VecDeque::new(),
            awaits_fence: false,
            store,
            staging,
        }
    }

    fn claim(&mut self, mut request: AcquireJob) {
        if request.job.is_abandoned() {
            return;
        }
        let layer = self.shared.checkpoint.banks()[request.bank].layer();
        let ticket = request.job.ticket;
        let span = debug_span!(parent: None, "acquire", ticket, layer, experts = request.experts.len());
        let is_only_staged =
            |expert: &&Expert| !self.store.has_slot(**expert) && self.staging.contains(**expert);
        let staged = request.experts.iter().filter(is_only_staged).count();
        self.shared.profiler.start(&mut request.timer);
        let claimed = span.in_scope(|| self.store.claim(&mut request));
        self.shared.profiler.stop(&mut request.timer, Role::LeaseKeeper);
        match claimed {
            Ok(claim) => {
                let counters = &self.shared.counters;
                counters.expert_requests.fetch_add(claim.slots.len() as u64, Relaxed);
                counters.expert_misses.fetch_add(claim.misses as u64, Relaxed);
                counters.expert_staging_hits.fetch_add(staged.min(claim.misses) as u64, Relaxed);
                if !request.is_scan() {
                    // Of all the experts outside the slots, these are the likeliest to be wanted.
                    for &victim in &claim.victims {
                        self.staging.touch(victim);
                    }
                }
                self.waiting.push(request.job.urgency, Waiter { span, claim, request });
            }
            // It cannot wait: only the application can free those slots, and it may be waiting for this acquire.
            Err(Shortage { missing, evictable }) => request.job.fail(error!(
                Capacity,
                "layer {layer} must load {missing} experts, but leases and other acquires leave {evictable} slots \
                 to load them into; drop a lease or raise experts.slots"
            )),
        }
    }

    /// Keeps the first experts of a hint, which are its best guesses. They push out those of earlier hints.
    fn hint(&mut self, experts: &[Expert]) {
        let room = self.staging.max_hinted();
        self.hints.extend(experts.iter().filter(|&&expert| !self.store.has_slot(expert)).take(room));
        self.hints.drain(..self.hints.len().saturating_sub(room));
    }

    fn release(&mut self, bank: usize, slots: &[u32], fenced: Option<FencedRelease>) {
        // Forget the old fences that have been reached, so that they do not pile up while no upload needs them.
        while self.fenced_releases.front_mut().is_some_and(|oldest| oldest.try_end(&mut self.store)) {
            self.fenced_releases.pop_front();
        }
        if let Some(fenced) = fenced {
            fenced.begin(&mut self.store);
            self.fenced_releases.push_back(fenced);
        }
        self.store.table_mut(bank).release(slots);
    }

    /// Says whether any fence has been reached.
    fn poll_fences(&mut self) -> bool {
        let before = self.fenced_releases.len();
        self.fenced_releases.retain_mut(|fenced| !fenced.try_end(&mut self.store));
        self.fenced_releases.len() < before
    }

    fn fail_waiters(&self, expert: Expert, error: &Error) {
        for waiter in self.waiting.iter() {
            if waiter.request.experts.binary_search(&expert).is_ok() {
                waiter.request.job.fail(error.clone());
            }
        }
    }

    /// Grants the leases that are ready, and gives up the claims of abandoned acquires. It says whether any
    /// acquire has ended.
    fn end_acquires(&mut self) -> bool {
        self.waiting.retain(|waiter| {
            let table = self.store.table_mut(waiter.request.bank);
            if !waiter.request.job.is_abandoned() {
                let is_ready = waiter.states(table).all(|state| state == State::Ready);
                if is_ready {
                    waiter.grant(table);
                }
                return !is_ready;
            }
            // After the completion the application may count on these slots being evictable, so it has to
            // wait for their uploads.
            if waiter.states(table).any(|state| state == State::Filling) {
                return true;
            }
            table.give_up(&waiter.claim);
            for &expert in &waiter.request.experts {
                if table.slot_of(expert).is_none() {
                    self.staging.withdraw(expert);
                }
            }
            false
        })
    }

    /// A failed read must evict nothing. So a victim is overwritten only when every read of the acquire has
    /// succeeded, unless staging cannot hold them all.
    fn start_uploads(&mut self, outbox: &dyn Outbox) {
        for waiter in self.waiting.iter().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let table = self.store.table_mut(waiter.request.bank);
            let urgency = waiter.request.job.urgency;
            let unfilled: Vec<_> = waiter.unfilled(table).collect();
            let may_overwrite_victims = unfilled.len() > self.staging.capacity()
                || unfilled.iter().all(|&(expert, _)| self.staging.is_cached(expert));
            for (expert, slot) in unfilled {
                self.staging.demand(expert, urgency);
                if !self.staging.is_cached(expert) || (table.holds_victim(slot) && !may_overwrite_victims) {
                    continue;
                }
                if table.state(slot) == State::Draining {
                    self.awaits_fence = true;
                    continue;
                }
                if !waiter.request.is_scan() {
                    self.staging.touch(expert);
                }
                let mut load = self.staging.begin_upload(expert);
                load.span = waiter.span.clone();
                load.timer = self.shared.profiler.timer();
                let fill = Fill { load, slot, planes: table.begin_fill(slot), urgency };
                outbox.send(Message::Uploader(UploaderMessage::Expert(fill)));
            }
        }
    }

    /// Acquires get staging in turn, and each gets all that it needs at once. Otherwise two could each hold
    /// a part that the other is waiting for. An acquire that is larger than all the staging is the exception:
    /// it takes what there is. Hints get what is left.
    fn start_reads(&mut self, outbox: &dyn Outbox) {
        // The experts whose staging must not be taken for others.
        let mut reserved = HashSet::new();
        let mut needing_reads = Vec::new();
        for waiter in self.waiting.iter().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let table = self.store.table(waiter.request.bank);
            let experts: Vec<_> = waiter.unfilled(table).map(|(expert, _)| expert).collect();
            let has_all_staging = experts.iter().all(|&expert| self.staging.contains(expert));
            if has_all_staging || experts.len() > self.staging.capacity() {
                reserved.extend(&experts);
            }
            if !has_all_staging {
                needing_reads.push((waiter, experts));
            }
        }
        let read = |staging: &mut StagingCache, expert: Expert, urgency, parent: &Span| {
            let SharedState { checkpoint, files, counters, profiler, .. } = &*self.shared;
            counters.experts_read.fetch_add(1, Relaxed);
            let layout = ExpertLayout::new(&checkpoint.banks()[expert.bank], expert.id, files);
            let span = debug_span!(parent: parent, "load", expert = expert.id);
            let load = staging.begin_read(expert, urgency, layout, profiler.timer(), span);
            outbox.send(Message::Reader(ReaderMessage::Expert(load)));
        };
        for (waiter, mut experts) in needing_reads {
            let exceeds_staging = experts.len() > self.staging.capacity();
            reserved.extend(&experts);
            experts.retain(|&expert| !self.staging.contains(expert));
            let min_buffers = if exceeds_staging { 1 } else { experts.len() };
            let room = self.staging.make_room(experts.len(), min_buffers, &reserved);
            for &expert in experts.iter().take(room) {
                read(&mut self.staging, expert, waiter.request.job.urgency, &waiter.span);
            }
            if room < experts.len() {
                return;
            }
        }
        reserved.extend(&self.hints);
        self.hints.retain(|&expert| {
            if !self.store.has_slot(expert) && !self.staging.contains(expert) {
                if !self.staging.make_room_for_hint(&reserved) {
                    return true;
                }
                read(&mut self.staging, expert, Urgency::Hint, &Span::none());
            }
            self.staging.touch(expert);
            false
        });
    }
}

impl Actor for LeaseKeeper {
    type Input = KeeperMessage;

    fn receive(&mut self, message: KeeperMessage) {
        self.has_changed = true;
        match message {
            KeeperMessage::Submitted(request) => self.claim(request),
            KeeperMessage::Hinted(experts, _credit) => self.hint(&experts),
            KeeperMessage::Released { bank, slots, fenced } => self.release(bank, &slots, fenced),
            KeeperMessage::Read(load, outcome) => {
                // A withdrawn read fails nobody. It is started again if it is wanted after all.
                if let Err(error) = &outcome
                    && error.kind() != ErrorKind::Cancelled
                {
                    self.fail_waiters(load.expert, error);
                }
                self.staging.end_read(load, outcome.is_ok());
            }
            KeeperMessage::Filled(Fill { load, slot, planes, .. }, outcome) => {
                if let Err(error) = &outcome {
                    self.fail_waiters(load.expert, error);
                }
                self.store.table_mut(load.expert.bank).end_fill(slot, planes, outcome.is_ok());
                self.staging.end_upload(load);
            }
        }
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        if self.awaits_fence {
            self.has_changed |= self.poll_fences();
        }
        self.has_changed |= self.end_acquires();
        if !self.has_changed {
            return Ok(false);
        }
        self.has_changed = false;
        // `start_uploads` sets it again if it still holds.
        self.awaits_fence = false;
        if !self.waiting.is_empty() || !self.hints.is_empty() {
            self.start_uploads(outbox);
            self.start_reads(outbox);
        }
        Ok(true)
    }

    fn waits_for(&self) -> Wait<'_> {
        if self.awaits_fence { Wait::Device } else { Wait::Messages }
    }

    fn unwind(&mut self) -> Result<()> {
        let outcome = self.fenced_releases.iter_mut().try_for_each(FencedRelease::wait);
        if outcome.is_err() {
            // Leak the rest without waiting. A stuck stream would otherwise cost the timeout once for each lease.
            std::mem::forget(std::mem::take(&mut self.fenced_releases));
        }
        outcome
    }
}
