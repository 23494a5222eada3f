//! The actors' inboxes: bounded lock-free queues, with one wake-up for each thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;

use super::handshake::{ClosedFlag, SleepFlag};
use crate::actor::{
    Batch, DeduperMessage, HasherMessage, KeeperMessage, MOST_GATES, MOST_HINTS, Message, Outbox, Reading,
    Upload,
};
use crate::config::{Pipeline, Role};
use crate::error::Result;
use crate::io::{Signal, wait_readable};

pub(super) struct Waker {
    asleep: SleepFlag,
    signal: Signal,
}

impl Waker {
    pub fn wake(&self) {
        if self.asleep.needs_waking() {
            self.signal.raise();
        }
    }

    /// Sleeps unless `has_work`, until woken, `disk` is readable, or the timeout passes.
    pub fn sleep(
        &self,
        has_work: impl FnOnce() -> bool,
        disk: Option<std::os::fd::BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) {
        self.asleep.sleep_unless(has_work, || {
            if wait_readable(self.signal.fd(), disk, timeout) {
                self.signal.clear();
            }
        });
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
        assert!(inbox.queue.push(message).is_ok(), "admission reserved room in every inbox");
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
    pub reader: Inboxes<Reading>,
    pub decoder: Inboxes<Batch>,
    pub uploader: Inboxes<Upload>,
    /// One for each thread, or one for whichever caller is driving.
    pub(super) wakers: Vec<Waker>,
    closed: ClosedFlag,
}

impl Router {
    pub fn new(pipeline: &Pipeline, Capacities { batches, loads }: Capacities) -> Result<Self> {
        // Each gate has a batch of its own.
        let (queues, batches) = (pipeline.queues(), batches + MOST_GATES);
        let threads = pipeline.thread_count().max(1);
        let waker = |_| Ok(Waker { asleep: SleepFlag::default(), signal: Signal::new()? });
        // A lease's credit returns when its release is sent, not when it is handled, so releases
        // can outnumber leases by the acquires that were admitted meanwhile.
        let keeper_room = queues.leases + 2 * queues.requests + loads + MOST_HINTS;
        Ok(Self {
            hasher: Inboxes::new(pipeline, Role::Hasher, queues.requests + batches + MOST_HINTS),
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
        if self.closed.needs_sweeping() {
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

    /// No queued message has I/O in flight.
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
