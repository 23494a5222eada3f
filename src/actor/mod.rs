//! The six actors. Each is a state machine: messages in, messages out. Threads and queues belong to
//! the runtime, and the disk and the device are handed in behind traits.

mod batch;
mod credit;
mod decoder;
mod deduper;
mod hasher;
mod job;
mod lease_keeper;
mod load;
mod order;
mod reader;
mod uploader;
mod urgency;

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

pub(crate) use batch::{Batch, Output, Workspace};
pub(crate) use credit::{Credit, Credits, MOST_GATES, MOST_HINTS};
pub(crate) use decoder::Decoder;
pub(crate) use deduper::{Deduper, DeduperMessage};
pub(crate) use hasher::{Hasher, HasherMessage, RowJob};
pub(crate) use job::{Finished, Job, JobSink};
pub(crate) use lease_keeper::{AcquireJob, Drain, Grant, KeeperMessage, LeaseKeeper, Portion, Shelf, Store};
pub(crate) use load::{Fill, Load};
pub(crate) use order::{Heads, Input, RowOrder};
pub(crate) use reader::{KeepAlive, ReadLimits, Reader, Reading};
pub(crate) use uploader::{Upload, Uploader};
use urgency::Backlog;
pub(crate) use urgency::{Demand, Urgency};

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::io::Files;
use crate::memory::resident::Resident;
use crate::profile::Profiler;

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
    Until(Instant),
}

/// A message, under the actor that it is for.
pub(crate) enum Message {
    Hasher(HasherMessage),
    Deduper(DeduperMessage),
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
    pub profiler: Profiler,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub reads: AtomicU64,
    pub bytes_read: AtomicU64,
    pub keep_alive_reads: AtomicU64,
    pub rows_from_cache: AtomicU64,
    pub expert_requests: AtomicU64,
    pub expert_misses: AtomicU64,
    pub expert_staging_hits: AtomicU64,
    pub experts_read: AtomicU64,
}
