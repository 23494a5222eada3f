//! The actors' inboxes: bounded lock-free queues, with one wake-up for each thread.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;

use super::handshake::{ClosedFlag, SleepFlag};
use super::scheduler::{Scheduler, Wakeup};
use crate::actor::{
    Batch, DeduperMessage, HasherMessage, KeeperMessage, MAX_GATES, MAX_HINTS, Message, Outbox,
    ReaderMessage, UploaderMessage,
};
use crate::config::{Pipeline, Role};
use crate::error::Result;

/// A thread's wake-up, which costs a sender nothing unless that thread is asleep.
pub(super) struct Waker {
    asleep: SleepFlag,
    wakeup: Box<dyn Wakeup>,
}

impl Waker {
    pub fn wake(&self) {
        if self.asleep.needs_waking() {
            self.wakeup.wake();
        }
    }

    /// Unless `has_work`, sleeps until it is woken, `disk` is readable, or the timeout has passed.
    pub fn sleep_unless(
        &self,
        has_work: impl FnOnce() -> bool,
        disk: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) {
        self.asleep.sleep_unless(has_work, || self.wakeup.sleep(disk, timeout));
    }
}

pub(crate) struct Inbox<T> {
    pub(super) queue: ArrayQueue<T>,
    /// The thread that serves it, as an index into the router's wakers.
    pub(super) thread: usize,
}

/// The inboxes of one role's replicas, which take messages in turn.
pub(crate) struct Inboxes<T> {
    pub replicas: Vec<Arc<Inbox<T>>>,
    turn: AtomicUsize,
}

impl<T> Inboxes<T> {
    fn new(pipeline: &Pipeline, role: Role, capacity: usize) -> Self {
        let before = pipeline.threads().iter().take_while(|thread| !thread.actors.contains(&role));
        let first: usize = before.map(|thread| thread.replicas).sum();
        let inbox =
            |replica| Arc::new(Inbox { queue: ArrayQueue::new(capacity.max(1)), thread: first + replica });
        Self { replicas: (0..pipeline.replicas(role)).map(inbox).collect(), turn: AtomicUsize::new(0) }
    }

    /// Returns the thread to wake.
    fn push(&self, message: T) -> usize {
        let inbox = &self.replicas[self.turn.fetch_add(1, Ordering::Relaxed) % self.replicas.len()];
        let pushed = inbox.queue.push(message);
        assert!(pushed.is_ok(), "admission reserved room in every inbox");
        inbox.thread
    }

    fn discard(&self) {
        for inbox in &self.replicas {
            while inbox.queue.pop().is_some() {}
        }
    }
}

/// How many of the things that travel between actors exist.
pub(crate) struct Capacities {
    pub batches: usize,
    pub loads: usize,
}

pub(crate) struct Router {
    pub hasher: Inboxes<HasherMessage>,
    pub deduper: Inboxes<DeduperMessage>,
    pub lease_keeper: Inboxes<KeeperMessage>,
    pub reader: Inboxes<ReaderMessage>,
    pub decoder: Inboxes<Batch>,
    pub uploader: Inboxes<UploaderMessage>,
    /// One for each thread, or one for whichever caller is driving.
    pub(super) wakers: Vec<Waker>,
    closed: ClosedFlag,
}

impl Router {
    pub fn new(pipeline: &Pipeline, capacities: Capacities, scheduler: &dyn Scheduler) -> Result<Self> {
        let queues = pipeline.queues();
        // Each gate has a batch of its own.
        let batches = capacities.batches + MAX_GATES;
        let loads = capacities.loads;
        let threads = pipeline.thread_count().max(1);
        let waker = |_| Ok(Waker { asleep: SleepFlag::default(), wakeup: scheduler.wakeup()? });
        // A lease stops counting against queues.leases when its release is sent, not when that is handled.
        // So the releases in the inbox can outnumber queues.leases, by the acquires admitted meanwhile.
        let keeper_room = queues.leases + 2 * queues.requests + loads + MAX_HINTS;
        Ok(Self {
            hasher: Inboxes::new(pipeline, Role::Hasher, queues.requests + batches + MAX_HINTS),
            deduper: Inboxes::new(pipeline, Role::Deduper, batches),
            lease_keeper: Inboxes::new(pipeline, Role::LeaseKeeper, keeper_room),
            reader: Inboxes::new(pipeline, Role::Reader, batches + loads),
            decoder: Inboxes::new(pipeline, Role::Decoder, batches),
            uploader: Inboxes::new(pipeline, Role::Uploader, batches + loads),
            wakers: (0..threads).map(waker).collect::<Result<_>>()?,
            closed: ClosedFlag::default(),
        })
    }

    /// Hands an admitted request to its first actor.
    pub fn submit(&self, message: Message) {
        self.send(message);
        if self.closed.needs_discarding() {
            self.discard();
        }
    }

    pub(super) fn wake_all(&self) {
        self.wakers.iter().for_each(Waker::wake);
    }

    /// Drops every message from now on, once the actors are gone.
    pub(super) fn close(&self) {
        self.closed.close();
        self.discard();
    }

    /// Drops the queued messages. That is safe at any time, because none of them has I/O in flight.
    fn discard(&self) {
        self.lease_keeper.discard();
        self.uploader.discard();
        self.decoder.discard();
        self.reader.discard();
        self.deduper.discard();
        self.hasher.discard();
    }
}

impl Outbox for Router {
    fn send(&self, message: Message) {
        let thread = match message {
            Message::Hasher(message) => self.hasher.push(message),
            Message::Deduper(message) => self.deduper.push(message),
            Message::LeaseKeeper(message) => self.lease_keeper.push(message),
            Message::Reader(work) => self.reader.push(work),
            Message::Decoder(batch) => self.decoder.push(batch),
            Message::Uploader(work) => self.uploader.push(work),
        };
        self.wakers[thread].wake();
    }
}
