//! What an engine hands back.

use std::fmt;
use std::path::PathBuf;

use super::{Lease, SlotArray, SlotPool};
use crate::codec::DecoderKind;
use crate::config::{Backend, Device, ReaderKind};
use crate::error::{Error, Result};
use crate::memory::Buffer;

/// Names an admitted request within its engine. Dropping it cancels nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub(super) u64);

impl From<Ticket> for u64 {
    /// It is never 0.
    fn from(ticket: Ticket) -> Self {
        ticket.0
    }
}

impl From<u64> for Ticket {
    /// A number that no submit gave has no completion.
    fn from(number: u64) -> Self {
        Self(number)
    }
}

/// The end of a request. Every write for it has finished or, [on a stream](crate::Gather::on_stream), comes
/// before whatever is enqueued there next.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Completion {
    /// What the submit returned.
    pub ticket: Ticket,
    /// After an error, the destination's contents mean nothing.
    pub result: Result<()>,
    /// The destination of a request for rows, whatever the result. It is missing only if it had to be leaked.
    pub buffer: Option<Buffer>,
    /// The lease of an acquire that succeeded.
    pub lease: Option<Lease>,
}

/// Why [`Engine::try_wait_for`](crate::Engine::try_wait_for) has no completion to give.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitError {
    /// The request is still running. Wait again.
    TimedOut,
    /// The ticket's completion has been taken already, or this engine never gave that ticket.
    UnknownTicket,
    /// This process is a forked child of the one that opened the engine.
    Forked,
}

impl fmt::Display for WaitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TimedOut => "the request did not complete in time",
            Self::UnknownTicket => {
                "the ticket's completion has been taken already, or there is no such ticket"
            }
            Self::Forked => "the engine belongs to the process from which this one was forked",
        })
    }
}

impl std::error::Error for WaitError {}

/// A request for rows that was not admitted, with its destination untouched, or a blocking one that failed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rejected {
    /// Why. If its kind is [`Busy`](crate::ErrorKind::Busy), the same request may succeed later.
    pub error: Error,
    /// The destination.
    pub buffer: Buffer,
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Rejected {}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}

/// What an engine settled on when it opened. Only a later fallback from direct I/O changes it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EngineInfo {
    /// The pipeline's name.
    pub pipeline: String,
    /// Where slots and the engine's buffers live.
    pub device: Device,
    /// Where tables' rows come from.
    pub backend: Backend,
    /// The reader in use, never `Auto`.
    pub reader: ReaderKind,
    /// Whether every file is read without the page cache.
    pub direct_io: bool,
    /// The coarsest alignment that a file's reads need, in bytes.
    pub alignment: usize,
    /// The host decoder in use, never `Auto`.
    pub decoder: DecoderKind,
    /// The node of the threads and of host memory.
    pub numa_node: usize,
    /// All the host memory in the plan.
    pub host_bytes: u64,
    /// Device memory in the plan.
    pub device_bytes: u64,
    /// The row cache's share of the host memory.
    pub cache_bytes: u64,
    /// Where packed slots are. They stay allocated until the engine is closed or dropped, even if it has stopped.
    pub slot_arrays: Vec<SlotArray>,
    /// How many slots there are, and which layers share them.
    pub slot_pools: Vec<SlotPool>,
    /// The mirrors' files that share the reads now.
    pub mirrors: Vec<PathBuf>,
    /// Files with holes, the fallbacks that it took while it opened, placement that failed,
    /// the first later fallback from direct I/O, and the first mirror that was dropped.
    pub warnings: Vec<String>,
}
