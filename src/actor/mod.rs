//! The six actors. Each is a state machine: messages in, messages out. The runtime gives them threads and
//! inboxes. The disk, the device and the clock are handed in behind traits.

mod batch;
mod counters;
mod credit;
mod decoder;
mod deduper;
mod disk_cache;
mod hasher;
mod job;
mod lease_keeper;
mod load;
mod reader;
mod row_request;
mod uploader;
mod urgency;
mod workspace;

use std::os::fd::BorrowedFd;
use std::time::Instant;

pub(crate) use batch::{Batch, Output, Share};
pub(crate) use counters::Counters;
pub(crate) use credit::{Credit, Credits, MAX_GATES, MAX_HINTS};
pub(crate) use decoder::Decoder;
pub(crate) use deduper::{Deduper, DeduperMessage};
pub(crate) use disk_cache::{CacheIndex, CacheRecords};
pub(crate) use hasher::{Hasher, HasherMessage, RowJob};
pub(crate) use job::{Finished, Job, JobSink, OnStream};
pub(crate) use lease_keeper::{
    AcquireJob, AcquireKind, FencedRelease, Grant, Hint, HintKind, KeeperMessage, LeaseKeeper,
    MAX_DIRECT_READS, Patience, Resize, SlotAccess, SlotSizes, SlotStore, StagingCache, Stripe,
};
pub(crate) use load::{Fill, Load};
pub(crate) use reader::{KeepAlive, ReadLimits, Reader, ReaderMessage};
pub(crate) use row_request::{Heads, Input, RowRequest};
pub(crate) use uploader::{Uploader, UploaderMessage};
use urgency::PriorityQueue;
pub(crate) use urgency::{SharedUrgency, Urgency};
pub(crate) use workspace::Workspace;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::io::{ChangeCheck, Files};
use crate::memory::resident::Resident;
use crate::profile::{Profiler, StageTimer};

pub(crate) trait Actor: Send + 'static {
    type Input: Send;

    fn receive(&mut self, message: Self::Input);

    /// Does a bounded piece of work without waiting, and says whether it did any. After `false`, its thread
    /// may sleep until a message arrives or what [`Self::waits_for`] names has happened.
    ///
    /// An error stops the engine. A request's own errors go to its job instead.
    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool>;

    /// What, besides a message, can give an idle actor work.
    fn waits_for(&self) -> Wait<'_> {
        Wait::Messages
    }

    /// Takes from a message whatever [`Self::unwind`] has to wait for. The message will not be received.
    fn take_over(&mut self, _undelivered: &mut Self::Input) {}

    /// Waits until the kernel and the device have let go of this actor's memory. No step follows.
    fn unwind(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) enum Wait<'a> {
    /// Nothing else.
    Messages,
    /// A read's end, which makes this descriptor readable.
    Disk(BorrowedFd<'a>),
    /// The device. It wakes nobody, so it is polled.
    Device,
    Until(Instant),
}

/// A message, under the actor that it is for.
pub(crate) enum Message {
    Hasher(HasherMessage),
    Deduper(DeduperMessage),
    LeaseKeeper(KeeperMessage),
    Reader(ReaderMessage),
    Decoder(Batch),
    Uploader(UploaderMessage),
}

/// Sending never blocks or fails: every inbox has room for all that can be on its way to it.
pub(crate) trait Outbox {
    fn send(&self, message: Message);
}

/// What every actor may use.
pub(crate) struct SharedState {
    pub checkpoint: Checkpoint,
    pub files: Files,
    pub change_check: ChangeCheck,
    pub resident: Resident,
    pub disk_cache: Option<CacheRecords>,
    pub slot_sizes: SlotSizes,
    pub counters: Counters,
    pub profiler: Profiler,
}

impl SharedState {
    /// Fails if a file has changed. It takes the time from a timer that has just been set, which saves asking
    /// the clock again.
    fn check_files(&self, timer: &StageTimer) -> Result<()> {
        self.change_check.run_if_due(&self.files, timer.queued())
    }
}
