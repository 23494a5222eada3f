//! Owns the expert slots and their staging. It pins an acquire's slots at once or refuses it, has the
//! misses read into staging and then uploaded, and grants the lease when all have landed.

mod drain;
mod shelf;
mod store;
mod waiter;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{Span, debug_span};

pub(crate) use drain::Drain;
pub(crate) use shelf::Shelf;
pub(crate) use store::Store;
use waiter::Waiter;
pub(crate) use waiter::{AcquireJob, Grant, Portion};

use super::{Actor, Backlog, Catalog, Credit, Fill, Load, Message, Outbox, Reading, Upload, Urgency, Wait};
use crate::config::Role;
use crate::error::{Error, ErrorKind, Result, error};
use crate::io::plan::ExpertLayout;
use crate::memory::slots::{Expert, Shortage, State};
use crate::profile::Clock;

/// Acquires and releases share one queue, so victims depend on their order and not on timing.
pub(crate) enum KeeperMessage {
    Submitted(AcquireJob),
    Hinted(Vec<Expert>, Credit),
    Released { bank: usize, slots: Vec<u32>, drain: Option<Drain> },
    Read(Load, Result<()>),
    Filled(Fill, Result<()>),
}

pub(crate) struct LeaseKeeper {
    catalog: Arc<Catalog>,
    waiting: Backlog<Waiter>,
    /// Oldest first.
    hints: Vec<Expert>,
    /// Whether anything has happened that could let a read or an upload start.
    changed: bool,
    /// Oldest first.
    draining: VecDeque<Drain>,
    /// Whether an upload waits for one of those.
    awaits_drain: bool,
    // The slots go before the staging, in the order of unwinding.
    store: Store,
    shelf: Shelf,
}

impl LeaseKeeper {
    pub fn new(catalog: Arc<Catalog>, store: Store, shelf: Shelf) -> Self {
        Self {
            catalog,
            waiting: Backlog::new(),
            hints: Vec::new(),
            changed: false,
            draining: VecDeque::new(),
            awaits_drain: false,
            store,
            shelf,
        }
    }

    fn claim(&mut self, mut request: AcquireJob) {
        if request.job.is_abandoned() {
            return;
        }
        let (layer, urgency) = (self.catalog.checkpoint.banks()[request.bank].layer(), request.job.urgency);
        let span = debug_span!(parent: None, "acquire", ticket = request.job.ticket, layer, experts = request.experts.len());
        let passing = request.portion != Portion::Whole && urgency == Urgency::Prefill;
        let absent = |expert: &&Expert| !self.store.is_mapped(**expert) && self.shelf.holds(**expert);
        let staged = request.experts.iter().filter(absent).count();
        request.clock.start();
        let claimed = span.in_scope(|| self.store.claim(&mut request, passing));
        request.clock.stop(Role::LeaseKeeper, &self.catalog.profiler);
        match claimed {
            Ok(claim) => {
                let counters = &self.catalog.counters;
                counters.expert_requests.fetch_add(claim.slots.len() as u64, Relaxed);
                counters.expert_misses.fetch_add(claim.misses as u64, Relaxed);
                counters.expert_staging_hits.fetch_add(staged.min(claim.misses) as u64, Relaxed);
                // Of all the experts outside the slots, these are the likeliest to be wanted.
                claim.victims.iter().filter(|_| !passing).for_each(|&victim| self.shelf.touch(victim));
                self.waiting.push(urgency, Waiter { span, claim, passing, request });
            }
            // Only the host can free those slots, and it may be waiting for this very acquire.
            Err(Shortage { missing, evictable }) => request.job.fail(error!(
                Capacity,
                "layer {layer} must load {missing} experts, but leases and other acquires leave {evictable} slots \
                 to load them into; drop a lease or raise experts.slots"
            )),
        }
    }

    /// Later hints push out earlier ones, and a hint's first experts are its best guesses.
    fn hint(&mut self, experts: &[Expert]) {
        let room = self.shelf.most_hinted();
        self.hints.extend(experts.iter().filter(|&&expert| !self.store.is_mapped(expert)).take(room));
        self.hints.drain(..self.hints.len().saturating_sub(room));
    }

    fn fail_waiters(&self, expert: Expert, error: &Error) {
        let needs_it = |waiter: &&Waiter| waiter.request.experts.binary_search(&expert).is_ok();
        self.waiting.iter().filter(needs_it).for_each(|waiter| waiter.request.job.fail(error.clone()));
    }

    /// Grants the leases that are ready, and gives up the pins of abandoned acquires.
    fn settle(&mut self) -> bool {
        self.waiting.retain(|waiter| {
            let table = self.store.table_mut(waiter.request.bank);
            if !waiter.request.job.is_abandoned() {
                let ready = waiter.states(table).all(|state| state == State::Ready);
                if ready {
                    waiter.grant(table);
                }
                return !ready;
            }
            // After the completion, the host may count on these slots being evictable.
            if waiter.states(table).any(|state| state == State::Filling) {
                return true;
            }
            table.give_up(&waiter.claim);
            let unwanted = waiter.request.experts.iter().filter(|&&expert| table.slot_of(expert).is_none());
            unwanted.for_each(|&expert| self.shelf.withdraw(expert));
            false
        })
    }

    /// A victim is overwritten only when every read of the acquire has succeeded, unless staging
    /// cannot hold them all.
    fn start_uploads(&mut self, outbox: &dyn Outbox) {
        for waiter in self.waiting.iter().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let (table, urgency) = (self.store.table_mut(waiter.request.bank), waiter.request.job.urgency);
            let awaited: Vec<_> = waiter.awaited(table).collect();
            let may_evict = awaited.len() > self.shelf.capacity()
                || awaited.iter().all(|&(expert, _)| self.shelf.has_landed(expert));
            for (expert, slot) in awaited {
                self.shelf.demand(expert, urgency);
                if self.shelf.has_landed(expert) && (may_evict || !table.holds_victim(slot)) {
                    if table.is_draining(slot) {
                        self.awaits_drain = true;
                        continue;
                    }
                    if !waiter.passing {
                        self.shelf.touch(expert);
                    }
                    let load = Load {
                        span: waiter.span.clone(),
                        clock: Clock::queued_now(),
                        ..self.shelf.begin_upload(expert)
                    };
                    let fill = Fill { load, slot, planes: table.begin_fill(slot), urgency };
                    outbox.send(Message::Uploader(Upload::Expert(fill)));
                }
            }
        }
    }

    /// Acquires get staging in turn, each all that it needs at once, so that none holds a part that
    /// another is waiting for. Hints get what is left.
    fn start_reads(&mut self, outbox: &dyn Outbox) {
        let (mut reserved, mut needy) = (HashSet::new(), Vec::new());
        for waiter in self.waiting.iter().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let awaited: Vec<_> =
                waiter.awaited(self.store.table(waiter.request.bank)).map(|(e, _)| e).collect();
            let supplied = awaited.iter().all(|&expert| self.shelf.holds(expert));
            if supplied || awaited.len() > self.shelf.capacity() {
                reserved.extend(&awaited);
            }
            if !supplied {
                needy.push((waiter, awaited));
            }
        }
        let read = |shelf: &mut Shelf, expert: Expert, urgency, parent: &Span| {
            let Catalog { checkpoint, files, counters, .. } = &*self.catalog;
            counters.experts_read.fetch_add(1, Relaxed);
            let layout = ExpertLayout::new(&checkpoint.banks()[expert.bank], expert.id, files);
            let span = debug_span!(parent: parent, "load", expert = expert.id);
            outbox.send(Message::Reader(Reading::Expert(shelf.begin_read(expert, urgency, layout, span))));
        };
        for (waiter, mut awaited) in needy {
            let streams = awaited.len() > self.shelf.capacity();
            reserved.extend(&awaited);
            awaited.retain(|&expert| !self.shelf.holds(expert));
            let room =
                self.shelf.clear_room(awaited.len(), if streams { 1 } else { awaited.len() }, &reserved);
            for &expert in awaited.iter().take(room) {
                read(&mut self.shelf, expert, waiter.request.job.urgency, &waiter.span);
            }
            if room < awaited.len() {
                return;
            }
        }
        reserved.extend(&self.hints);
        self.hints.retain(|&expert| {
            if !self.store.is_mapped(expert) && !self.shelf.holds(expert) {
                if !self.shelf.clear_room_for_hint(&reserved) {
                    return true;
                }
                read(&mut self.shelf, expert, Urgency::Hint, &Span::none());
            }
            self.shelf.touch(expert);
            false
        });
    }
}

impl Actor for LeaseKeeper {
    type Input = KeeperMessage;

    fn receive(&mut self, message: KeeperMessage) {
        self.changed = true;
        match message {
            KeeperMessage::Submitted(request) => self.claim(request),
            KeeperMessage::Hinted(experts, _credit) => self.hint(&experts),
            KeeperMessage::Released { bank, slots, drain } => {
                self.store.table_mut(bank).unpin(&slots);
                while self.draining.pop_front_if(Drain::is_over).is_some() {}
                self.draining.extend(drain);
            }
            KeeperMessage::Read(load, outcome) => {
                // A withdrawn read is simply started again if it is wanted after all.
                if let Some(error) =
                    outcome.as_ref().err().filter(|error| error.kind() != ErrorKind::Cancelled)
                {
                    self.fail_waiters(load.expert, error);
                }
                self.shelf.end_read(load, outcome.is_ok());
            }
            KeeperMessage::Filled(Fill { load, slot, planes, .. }, outcome) => {
                if let Err(error) = &outcome {
                    self.fail_waiters(load.expert, error);
                }
                self.store.table_mut(load.expert.bank).end_fill(slot, planes, outcome.is_ok());
                self.shelf.end_upload(load);
            }
        }
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        if self.awaits_drain {
            let before = self.draining.len();
            self.draining.retain_mut(|drain| !drain.is_over());
            self.changed |= self.draining.len() < before;
        }
        let changed = self.settle() | std::mem::take(&mut self.changed);
        self.awaits_drain &= !changed;
        if changed && !(self.waiting.is_empty() && self.hints.is_empty()) {
            self.start_uploads(outbox);
            self.start_reads(outbox);
        }
        Ok(changed)
    }

    fn waits_for(&self) -> Wait<'_> {
        if self.awaits_drain { Wait::Device } else { Wait::Messages }
    }

    fn unwind(&mut self) -> Result<()> {
        // One stream that is stuck would cost the whole patience for each of its releases.
        let outcome = self.draining.iter_mut().try_for_each(Drain::wait);
        outcome.inspect_err(|_| std::mem::forget(std::mem::take(&mut self.draining)))
    }
}
