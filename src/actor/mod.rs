//! The six actors. Each is a state machine: messages in, messages out. Threads and queues belong to
//! the runtime, and the disk and the device are handed in behind traits.

mod batch;
mod decoder;
mod deduper;
mod hasher;
mod hint;
mod job;
mod lease_keeper;
mod load;
mod reader;
mod uploader;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;

pub(crate) use batch::{Batch, Input, RowOrder, Workspace};
pub(crate) use decoder::Decoder;
pub(crate) use deduper::Deduper;
pub(crate) use hasher::{Hasher, HasherMessage, RowJob};
pub(crate) use hint::{HINTS_IN_FLIGHT, HintCredit, HintCredits};
pub(crate) use job::{Finished, Job, JobSink};
pub(crate) use lease_keeper::{AcquireJob, Grant, KeeperMessage, LeaseKeeper, Portion, Shelf, Store};
pub(crate) use load::{Demand, Fill, Load, Urgency};
pub(crate) use reader::{ReadLimits, Reader, Reading};
pub(crate) use uploader::{Upload, Uploader};

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::io::Files;
use crate::memory::resident::Resident;
use crate::request::Priority;

pub(crate) trait Actor: Send + 'static {
    type Input: Send;

    fn receive(&mut self, message: Self::Input);

    /// Does a bounded piece of work without waiting, and says whether it did any. An error stops
    /// the engine; a request's own errors go to its job.
    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool>;

    /// What, besides a message, can give an idle actor work.
    fn waits_for(&self) -> Wait<'_> {
        Wait::Messages
    }

    /// Waits until the kernel and the device have let go of this actor's memory. No step follows.
    fn unwind(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) enum Wait<'a> {
    Messages,
    Readable(BorrowedFd<'a>),
    /// Something that can only be polled.
    Device,
}

/// A message, under the actor that it is for.
pub(crate) enum Message {
    Hasher(HasherMessage),
    Deduper(Batch),
    LeaseKeeper(KeeperMessage),
    Reader(Reading),
    Decoder(Batch),
    Uploader(Upload),
}

/// Sending never blocks or fails: every inbox has room for all that can be on its way to it.
pub(crate) trait Outbox {
    fn send(&self, message: Message);
}

/// What every actor may look at.
pub(crate) struct Catalog {
    pub checkpoint: Checkpoint,
    pub files: Files,
    pub resident: Resident,
    pub counters: Counters,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub reads: AtomicU64,
    pub bytes_read: AtomicU64,
    pub expert_requests: AtomicU64,
    pub expert_misses: AtomicU64,
    pub expert_staging_hits: AtomicU64,
    pub experts_read: AtomicU64,
}

/// First in, first out within a priority; decode before prefill.
struct Backlog<T>([VecDeque<T>; 2]);

impl<T> Backlog<T> {
    fn new() -> Self {
        Self([VecDeque::new(), VecDeque::new()])
    }

    fn lane(&mut self, priority: Priority) -> &mut VecDeque<T> {
        &mut self.0[priority as usize]
    }

    fn push(&mut self, priority: Priority, item: T) {
        self.lane(priority).push_back(item);
    }

    fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }

    fn pop(&mut self) -> Option<T> {
        self.0.iter_mut().find_map(VecDeque::pop_front)
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }

    /// Says whether it removed anything.
    fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) -> bool {
        let mut removed = false;
        for lane in &mut self.0 {
            let before = lane.len();
            lane.retain_mut(&mut keep);
            removed |= lane.len() < before;
        }
        removed
    }
}
