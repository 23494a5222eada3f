//! Owns the expert slots and their staging. It claims all of an acquire's slots at once, has the misses
//! loaded, and grants the lease when all are in their slots.

mod claiming;
mod direct_reads;
mod fenced_release;
mod filling;
mod hints;
mod resizing;
mod slot_store;
mod staging_cache;
mod waiter;

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use direct_reads::DirectReads;
pub(crate) use direct_reads::MAX_DIRECT_READS;
pub(crate) use fenced_release::FencedRelease;
use hints::Hints;
pub(crate) use hints::{Hint, HintKind};
pub(crate) use resizing::{Resize, SlotSizes, Stripe};
pub(crate) use slot_store::{SlotAccess, SlotStore};
pub(crate) use staging_cache::StagingCache;
use waiter::Waiter;
pub(crate) use waiter::{AcquireJob, AcquireKind, Grant, Patience};

use super::{Actor, Credit, Fill, Load, Outbox, PriorityQueue, SharedState, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::slots::{Expert, HintCounts, Retiring, State};

/// Cancelling wakes nobody. So while an acquire waits for slots, its token is looked at this often.
const CANCEL_POLL: Duration = Duration::from_millis(10);

/// Acquires and releases share one queue, so victims depend on the sequence of calls and not on timing.
pub(crate) enum KeeperMessage {
    Submitted(AcquireJob),
    Hinted(Hint, Credit),
    Released {
        bank: usize,
        slots: Vec<u32>,
        fenced: Option<FencedRelease>,
    },
    Read(Load, Result<()>),
    Filled(Fill, Result<()>),
    /// A request is waiting in [`SlotSizes::wanted`].
    Resize,
}

pub(crate) struct LeaseKeeper {
    shared: Arc<SharedState>,
    /// Acquires that wait for slots which others hold, the oldest first.
    queued: VecDeque<AcquireJob>,
    /// Acquires that have their slots, and wait for them to be filled.
    waiting: PriorityQueue<Waiter>,
    hints: Hints,
    direct_reads: DirectReads,
    /// Whether anything has happened that could let a read or an upload start.
    has_changed: bool,
    /// The oldest first.
    fenced_releases: VecDeque<FencedRelease>,
    /// Whether an acquire has a draining slot. Only then are the fences polled.
    awaits_fence: bool,
    /// How slots are retired, while some still have to be.
    retiring: Option<Retiring>,
    // The slots are listed first because they are freed before the staging.
    store: SlotStore,
    staging: StagingCache,
}

impl LeaseKeeper {
    pub fn new(shared: Arc<SharedState>, mut store: SlotStore, staging: StagingCache) -> Self {
        store.publish(shared.counters.banks.iter().map(|bank| bank.resident.clone()));
        Self {
            direct_reads: DirectReads::new(shared.clone()),
            hints: Hints::new(shared.profiler.now()),
            shared,
            queued: VecDeque::new(),
            waiting: PriorityQueue::new(),
            has_changed: false,
            fenced_releases: VecDeque::new(),
            awaits_fence: false,
            retiring: None,
            store,
            staging,
        }
    }

    fn release(&mut self, bank: usize, slots: &[u32], fenced: Option<FencedRelease>) {
        // Forget the old fences that have been reached, so that they do not pile up while no upload needs them.
        while let Some(oldest) = self.fenced_releases.front_mut()
            && let Ok(true) = oldest.try_end(&mut self.store)
        {
            self.fenced_releases.pop_front();
        }
        if let Some(fenced) = fenced {
            fenced.begin(&mut self.store);
            self.fenced_releases.push_back(fenced);
        }
        self.store.table_mut(bank).release(slots);
    }

    /// Says whether any fence has been reached.
    fn poll_fences(&mut self) -> Result<bool> {
        let before = self.fenced_releases.len();
        for index in (0..before).rev() {
            if self.fenced_releases[index].try_end(&mut self.store)? {
                self.fenced_releases.remove(index);
            }
        }
        Ok(self.fenced_releases.len() < before)
    }

    fn fail_waiters(&self, expert: Expert, error: &Error) {
        for waiter in self.waiting.iter() {
            if waiter.request.wants(expert) {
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
                let is_ready = waiter.is_ready(table);
                if is_ready {
                    self.shared.counters.expert_evictions.add(waiter.claim.victims.len() as u64);
                    waiter.grant(table);
                }
                return !is_ready;
            }
            // After the completion the application may count on these slots being evictable, so it has to
            // wait for their uploads.
            if waiter.has_slot_in(State::Uploading, table) {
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

    fn end_read(&mut self, load: Load, outcome: Result<()>) {
        let expert = load.expert;
        let slot = load.slot;
        let is_wanted = match slot {
            Some(slot) => self.direct_reads.end(load, slot, outcome.is_ok(), &mut self.store),
            None => {
                self.staging.end_read(load, outcome.is_ok());
                true
            }
        };
        match outcome {
            Ok(()) => self.hints.look_ahead.count_read(self.shared.profiler.now()),
            // A withdrawn read fails nobody. It is started again if it is wanted after all.
            Err(error) if error.kind() == ErrorKind::Cancelled || !is_wanted => {}
            Err(error) => {
                self.fail_waiters(expert, &error);
                self.store.table_mut(expert.bank).drop_hint(expert);
            }
        }
    }

    /// Drops the queued acquires that have been cancelled, and says whether there were any.
    fn drop_cancelled(&mut self) -> bool {
        let before = self.queued.len();
        self.queued.retain(|request| !request.job.is_abandoned());
        self.queued.len() < before
    }

    fn start_loads(&mut self, outbox: &dyn Outbox) {
        self.start_direct_reads(outbox);
        self.start_hints_into_slots(outbox);
        if self.staging.max_share() > 0 {
            self.start_uploads(outbox);
            if let Some(reserved) = self.start_staged_reads(outbox) {
                self.start_hints_into_staging(reserved, outbox);
            }
        }
    }

    fn count_hints(&mut self) {
        let HintCounts { used, wasted } = self.store.take_hint_counts();
        self.shared.counters.expert_hints_used.add(used + take(&mut self.staging.hints_used));
        self.shared.counters.expert_hints_wasted.add(wasted + take(&mut self.staging.hints_wasted));
    }
}

impl Actor for LeaseKeeper {
    type Input = KeeperMessage;

    fn receive(&mut self, message: KeeperMessage) {
        self.has_changed = true;
        match message {
            KeeperMessage::Submitted(request) => self.arrive(request),
            KeeperMessage::Hinted(hint, _credit) => self.hint(hint),
            KeeperMessage::Released { bank, slots, fenced } => {
                self.release(bank, &slots, fenced);
                // Now, so that what they evict does not depend on whether another release has arrived yet.
                self.admit_queued();
            }
            KeeperMessage::Resize => self.resize(),
            KeeperMessage::Read(load, outcome) => self.end_read(load, outcome),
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
            self.has_changed |= self.poll_fences()?;
        }
        self.has_changed |= self.drop_cancelled();
        // Before any completion, so that its caller sees the counts.
        self.count_hints();
        self.has_changed |= self.end_acquires();
        if !take(&mut self.has_changed) {
            return Ok(false);
        }
        self.admit_queued();
        self.retire_slots();
        // `start_uploads` sets it again if it still holds.
        self.awaits_fence = false;
        self.direct_reads.withdraw_unwanted(&self.store);
        if !self.waiting.is_empty() || !self.hints.is_empty() {
            self.start_loads(outbox);
        }
        self.hints.look_ahead.set_busy(!self.waiting.is_empty(), || self.shared.profiler.now());
        Ok(true)
    }

    fn waits_for(&self) -> Wait<'_> {
        if self.awaits_fence {
            Wait::Device
        } else if self.queued.is_empty() {
            Wait::Messages
        } else {
            Wait::Until(self.shared.profiler.now() + CANCEL_POLL)
        }
    }

    fn take_over(&mut self, undelivered: &mut KeeperMessage) {
        if let KeeperMessage::Released { fenced, .. } = undelivered {
            self.fenced_releases.extend(fenced.take());
        }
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
