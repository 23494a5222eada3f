//! Owns the expert slots and their staging. It pins an acquire's slots at once or refuses it, starts
//! loads for the misses, and grants the lease when all have landed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{Span, debug_span};

use super::{Actor, Backlog, Catalog, Job, Load, Message, Outbox, Work};
use crate::error::{Result, error};
use crate::io::plan::plane_reads;
use crate::memory::Buffer;
use crate::memory::slots::{Claim, Planes, Shortage, SlotTable, State};

/// Acquires and releases share one queue, so victims depend on their order and not on timing.
pub(crate) enum KeeperMessage {
    Submitted(AcquireJob),
    Released { bank: usize, slots: Vec<u32> },
    Ended(Load, Result<()>),
}

pub(crate) struct AcquireJob {
    pub bank: usize,
    pub ids: Vec<u32>,
    /// The distinct ids, ascending.
    pub experts: Vec<u32>,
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
struct Waiter {
    span: Span,
    /// A slot for each distinct expert.
    slots: Vec<u32>,
    request: AcquireJob,
}

pub(crate) struct LeaseKeeper {
    catalog: Arc<Catalog>,
    waiting: Backlog<Waiter>,
    // The slots go before the staging, in the order of unwinding.
    banks: Vec<SlotTable>,
    staging: Vec<Buffer>,
}

impl LeaseKeeper {
    pub fn new(catalog: Arc<Catalog>, banks: Vec<SlotTable>, staging: Vec<Buffer>) -> Self {
        Self { catalog, waiting: Backlog::new(), banks, staging }
    }

    fn claim(&mut self, request: AcquireJob) {
        if request.job.is_abandoned() {
            return;
        }
        let layer = self.catalog.checkpoint.banks()[request.bank].layer();
        let span = debug_span!(parent: None, "acquire", ticket = request.job.ticket, layer, experts = request.experts.len());
        match span.in_scope(|| self.banks[request.bank].claim(&request.experts)) {
            Ok(Claim { slots, misses }) => {
                self.catalog.counters.expert_requests.fetch_add(slots.len() as u64, Relaxed);
                self.catalog.counters.expert_misses.fetch_add(misses as u64, Relaxed);
                self.waiting.push(request.job.priority, Waiter { span, slots, request });
            }
            // Only the host can free those slots, and it may be waiting for this very acquire.
            Err(Shortage { missing, evictable }) => request.job.fail(error!(
                Capacity,
                "layer {layer} must load {missing} experts, but leases and other acquires leave {evictable} slots \
                 to load them into; drop a lease or raise experts.slots"
            )),
        }
    }

    fn end_load(&mut self, Load { bank, slot, staging, planes, .. }: Load, outcome: Result<()>) {
        self.staging.push(staging);
        self.banks[bank].end_load(slot, planes, outcome.is_ok());
        if let Err(error) = outcome {
            let needed_it =
                |waiter: &&mut Waiter| waiter.request.bank == bank && waiter.slots.contains(&slot);
            self.waiting
                .iter_mut()
                .filter(needed_it)
                .for_each(|waiter| waiter.request.job.fail(error.clone()));
        }
    }

    fn start_loads(&mut self, outbox: &dyn Outbox) -> bool {
        let mut started = false;
        for waiter in self.waiting.iter_mut().filter(|waiter| !waiter.request.job.is_abandoned()) {
            let (bank, priority) = (waiter.request.bank, waiter.request.job.priority);
            for &slot in &waiter.slots {
                if self.banks[bank].state(slot) == State::Queued {
                    let Some(staging) = self.staging.pop() else { return started };
                    let (expert, planes) = self.banks[bank].begin_load(slot);
                    let reads =
                        plane_reads(&self.catalog.checkpoint.banks()[bank], expert, &self.catalog.files);
                    let span = debug_span!(parent: &waiter.span, "load", expert, slot);
                    outbox.send(Message::Reader(Work::Expert(Load {
                        bank,
                        slot,
                        priority,
                        reads,
                        staging,
                        planes,
                        span,
                    })));
                    started = true;
                }
            }
        }
        started
    }
}

impl Waiter {
    /// Grants the lease or gives up the pins, if the time has come, and says whether it has.
    fn settle(&mut self, table: &mut SlotTable) -> bool {
        let AcquireJob { bank, ids, experts, job } = &mut self.request;
        let mut states = self.slots.iter().map(|&slot| table.state(slot));
        if job.is_abandoned() {
            // After the completion, the host may count on these slots being evictable.
            let quiet = states.all(|state| state != State::Loading);
            if quiet {
                table.unpin(&self.slots);
            }
            return quiet;
        }
        let ready = states.all(|state| state == State::Ready);
        if ready {
            let slots =
                ids.iter().map(|id| self.slots[experts.partition_point(|expert| expert < id)]).collect();
            let mut held: Vec<_> = self.slots.iter().map(|&slot| (slot, table.share(slot))).collect();
            held.sort_unstable_by_key(|(slot, _)| *slot);
            job.grant(Grant { bank: *bank, ids: std::mem::take(ids), slots, held });
        }
        ready
    }
}

impl Actor for LeaseKeeper {
    type Input = KeeperMessage;

    fn receive(&mut self, message: KeeperMessage) {
        match message {
            KeeperMessage::Submitted(request) => self.claim(request),
            KeeperMessage::Released { bank, slots } => self.banks[bank].unpin(&slots),
            KeeperMessage::Ended(load, outcome) => self.end_load(load, outcome),
        }
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let settled = self.waiting.retain(|waiter| !waiter.settle(&mut self.banks[waiter.request.bank]));
        Ok(self.start_loads(outbox) || settled)
    }
}
