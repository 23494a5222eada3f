//! What an engine hands back.

use std::fmt;

use super::{Lease, SlotArray};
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
    /// The destination of a request for rows, whatever the result.
    pub buffer: Option<Buffer>,
    /// The lease of an acquire that succeeded.
    pub lease: Option<Lease>,
}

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

/// What an engine settled on when it opened.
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
    /// Host memory in the plan: staging, slots and reads in flight.
    pub host_bytes: u64,
    /// Device memory in the plan.
    pub device_bytes: u64,
    /// The row cache's share of the host memory.
    pub cache_bytes: u64,
    /// Where the expert slots are.
    pub slot_arrays: Vec<SlotArray>,
    /// The fallbacks that it took while it opened, and placement that failed. Later ones are only `tracing`
    /// events.
    pub warnings: Vec<String>,
}

/// Totals since an engine opened.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Reads issued, after merging. Reading tables into memory at the start does not count.
    pub reads: u64,
    /// Bytes that those reads asked for, with their alignment padding.
    pub bytes_read: u64,
    /// Reads for `io.keep_alive_ms`, which are not among the others.
    pub keep_alive_reads: u64,
    /// Rows that were found in the cache. Repeats within a batch count once.
    pub rows_from_cache: u64,
    /// Experts acquired. Repeats within one acquire count once.
    pub expert_requests: u64,
    /// Those that were neither in a slot nor on their way to one.
    pub expert_misses: u64,
    /// Misses that needed no read of their own, thanks to a hint or to the host cache.
    pub expert_staging_hits: u64,
    /// Experts whose reading began, for a miss or for a hint.
    pub experts_read: u64,
}
