//! The actors' inboxes: bounded lock-free queues, with one wake-up for each thread.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;

use super::handshake::{ClosedFlag, SleepFlag};
use super::scheduler::{Scheduler, Wakeup};
use crate::actor::{
    Batch, DeduperMessage, HasherMessage, KeeperMessage, MAX_GATES, MAX_HINTS, Message, Outbox,
    ReaderMessage, UploaderMessage,
};
use crate::config::{Pipeline, Role};
use crate::error::{Error, Result};

/// A thread's wake-up, which costs a sender nothing unless that thread is asleep.
pub(super) struct Waker {
    asleep: SleepFlag,
    wakeup: Box<dyn Wakeup>,
}

impl Waker {
    fn new(scheduler: &dyn Scheduler) -> Result<Self> {
        Ok(Self { asleep: SleepFlag::default(), wakeup: scheduler.wakeup()? })
    }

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

/// Calls a worker that has offered its actors to the callers. It cannot watch their inboxes meanwhile, because a
/// caller's own messages pass through those.
pub(super) struct Summons {
    is_raised: AtomicBool,
    pub waker: Waker,
}

impl Summons {
    pub fn raise(&self) {
        self.is_raised.swap(true, Ordering::AcqRel);
        self.waker.wake();
    }

    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Ordering::Acquire)
    }

    /// Afterwards the worker sees every message that it was summoned for.
    pub fn answer(&self) {
        if self.is_raised() {
            self.is_raised.swap(false, Ordering::AcqRel);
        }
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
    pub(super) summons: Summons,
    closed: ClosedFlag,
    /// The first leak among the releases that came too late for the lease-keeper.
    leak: OnceLock<Error>,
}

impl Router {
    pub fn new(pipeline: &Pipeline, capacities: Capacities, scheduler: &dyn Scheduler) -> Result<Self> {
        let queues = pipeline.queues();
        // Submits and blocking calls each have that many.
        let requests = 2 * queues.requests;
        // Each gate has a batch of its own.
        let batches = capacities.batches + MAX_GATES;
        let loads = capacities.loads;
        let threads = pipeline.thread_count().max(1);
        // A lease stops counting against queues.leases when its release is sent, not when that is handled.
        // So the inbox can hold that many releases, each in two parts, and as many acquires that were admitted meanwhile.
        // It also holds one request to resize.
        let keeper_room = 3 * queues.leases + loads + MAX_HINTS + 1;
        Ok(Self {
            hasher: Inboxes::new(pipeline, Role::Hasher, requests + batches + MAX_HINTS),
            deduper: Inboxes::new(pipeline, Role::Deduper, batches),
            lease_keeper: Inboxes::new(pipeline, Role::LeaseKeeper, keeper_room),
            reader: Inboxes::new(pipeline, Role::Reader, batches + loads),
            decoder: Inboxes::new(pipeline, Role::Decoder, batches),
            uploader: Inboxes::new(pipeline, Role::Uploader, batches + loads),
            wakers: (0..threads).map(|_| Waker::new(scheduler)).collect::<Result<_>>()?,
            summons: Summons { is_raised: AtomicBool::new(false), waker: Waker::new(scheduler)? },
            closed: ClosedFlag::default(),
            leak: OnceLock::new(),
        })
    }

    /// Hands an admitted request to its first actor.
    pub fn submit(&self, message: Message) {
        let thread = self.push(message);
        self.summons.raise();
        self.wakers[thread].wake();
        if self.closed.needs_discarding() {
            self.discard();
        }
    }

    pub(super) fn wake_all(&self) {
        self.wakers.iter().chain([&self.summons.waker]).for_each(Waker::wake);
    }

    /// Returns the thread to wake.
    fn push(&self, message: Message) -> usize {
        match message {
            Message::Hasher(message) => self.hasher.push(message),
            Message::Deduper(message) => self.deduper.push(message),
            Message::LeaseKeeper(message) => self.lease_keeper.push(message),
            Message::Reader(work) => self.reader.push(work),
            Message::Decoder(batch) => self.decoder.push(batch),
            Message::Uploader(work) => self.uploader.push(work),
        }
    }

    /// Drops every message from now on, once the actors are gone.
    pub(super) fn close(&self) {
        self.closed.close();
        self.discard();
    }

    /// Fails if a message that it dropped had to leak its memory.
    pub(super) fn check_leaks(&self) -> Result<()> {
        self.leak.get().map_or(Ok(()), |leak| Err(leak.clone()))
    }

    /// Drops the queued messages. None of them has I/O in flight, but a release waits for its stream.
    fn discard(&self) {
        while let Some(message) = self.lease_keeper.replicas[0].queue.pop() {
            if let KeeperMessage::Released { fenced: Some(mut fenced), .. } = message
                && let Err(leak) = fenced.wait()
            {
                tracing::error!("{leak}");
                self.leak.get_or_init(|| leak);
            }
        }
        self.uploader.discard();
        self.decoder.discard();
        self.reader.discard();
        self.deduper.discard();
        self.hasher.discard();
    }
}

impl Outbox for Router {
    fn send(&self, message: Message) {
        let thread = self.push(message);
        self.wakers[thread].wake();
    }
}
