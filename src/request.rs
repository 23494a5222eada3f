//! What an application asks for. Requests borrow their input, and submitting copies it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::codec::Dtype;
use crate::device::{CudaStream, Stream};
use crate::hash::Sequence;

/// Which work goes first. The default is `Decode` for requests of at most
/// [`RowConfig::decode_tokens`](crate::RowConfig::decode_tokens) tokens, else `Prefill`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// A step that someone is waiting for.
    Decode,
    /// Bulk work, which yields to `Decode` at every stage.
    Prefill,
}

/// Withdraws interest in every request that carries a clone of it.
///
/// Work that has not started is dropped, and work that has is awaited. The request still gets its
/// one completion, which is a success if it had already finished.
#[derive(Debug, Clone, Default)]
pub struct CancelToken {
    flag: Arc<AtomicBool>,
    /// The flag of a token whose cancellation cancels this one too.
    parent: Option<Arc<AtomicBool>>,
}

impl CancelToken {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cancels for good.
    pub fn cancel(&self) {
        self.flag.store(true, Ordering::Release);
    }

    /// Whether any clone has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        std::iter::once(&self.flag).chain(&self.parent).any(|flag| flag.load(Ordering::Acquire))
    }

    /// A token that is cancelled with an application's, and also on its own.
    pub(crate) fn child_of(parent: Option<&Self>) -> Self {
        Self { flag: Arc::default(), parent: parent.map(|parent| parent.flag.clone()) }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Scheduling<'a> {
    pub priority: Option<Priority>,
    pub cancel: Option<&'a CancelToken>,
}

impl Scheduling<'_> {
    /// The priority that was asked for. Without one, a request up to `decode_size` counts as decode.
    pub fn priority_for(&self, size: usize, decode_size: usize) -> Priority {
        self.priority.unwrap_or(if size <= decode_size { Priority::Decode } else { Priority::Prefill })
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Destination {
    pub stride: Option<usize>,
    pub stream: Option<Stream>,
}

/// Table rows for tokens, written as `[token][table][head][value]`. The tokens of several
/// sequences follow each other.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Gather<'a> {
    pub(crate) sequences: &'a [Sequence<'a>],
    pub(crate) dtype: Dtype,
    pub(crate) tables: Option<&'a [usize]>,
    pub(crate) heads: Option<&'a [usize]>,
    pub(crate) destination: Destination,
    pub(crate) scheduling: Scheduling<'a>,
}

impl<'a> Gather<'a> {
    /// Every head of every table, packed.
    pub fn new(sequences: &'a [Sequence<'a>], dtype: Dtype) -> Self {
        Self {
            sequences,
            dtype,
            tables: None,
            heads: None,
            destination: Destination::default(),
            scheduling: Scheduling::default(),
        }
    }

    /// Only these tables, in this order, as indices into
    /// [`Checkpoint::tables`](crate::Checkpoint::tables).
    pub fn tables(mut self, tables: &'a [usize]) -> Self {
        self.tables = Some(tables);
        self
    }

    /// Only these heads, in this order. The others are not read.
    pub fn heads(mut self, heads: &'a [usize]) -> Self {
        self.heads = Some(heads);
        self
    }

    /// Bytes from one token's rows to the next token's. The bytes between are left alone.
    pub fn stride(mut self, bytes: usize) -> Self {
        self.destination.stride = Some(bytes);
        self
    }
}

/// Table rows by id, written as `[id][value]`, for engines that hash for themselves.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Rows<'a> {
    pub(crate) table: usize,
    pub(crate) ids: &'a [u64],
    pub(crate) dtype: Dtype,
    pub(crate) destination: Destination,
    pub(crate) scheduling: Scheduling<'a>,
}

impl<'a> Rows<'a> {
    /// `table` is an index into [`Checkpoint::tables`](crate::Checkpoint::tables).
    pub fn new(table: usize, ids: &'a [u64], dtype: Dtype) -> Self {
        Self { table, ids, dtype, destination: Destination::default(), scheduling: Scheduling::default() }
    }

    /// Bytes from one row to the next. The bytes between are left alone.
    pub fn stride(mut self, bytes: usize) -> Self {
        self.destination.stride = Some(bytes);
        self
    }
}

/// A lease on all of some experts of one layer, or on none.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Acquire<'a> {
    pub(crate) layer: u32,
    pub(crate) ids: &'a [u32],
    pub(crate) chunk_experts: bool,
    pub(crate) waits_for_slots: bool,
    pub(crate) in_landing_order: bool,
    pub(crate) borrows_pool: bool,
    pub(crate) elsewhere: &'a [u32],
    pub(crate) scheduling: Scheduling<'a>,
}

impl<'a> Acquire<'a> {
    /// An id that names no expert, such as an engine's padding. It is -1 as an i32. Its slot is this value too.
    pub const NONE: u32 = u32::MAX;

    /// `layer` is the model's number for it, [`ExpertBank::layer`](crate::ExpertBank::layer).
    /// The ids may repeat and may cover many tokens. Give them token after token: the eviction
    /// policy learns from that.
    pub fn new(layer: u32, ids: &'a [u32]) -> Self {
        Self {
            layer,
            ids,
            chunk_experts: false,
            waits_for_slots: false,
            in_landing_order: false,
            borrows_pool: false,
            elsewhere: &[],
            scheduling: Scheduling::default(),
        }
    }

    /// From the layer's [chunk bank](crate::Checkpoint::chunk_banks) instead. The ids are then that
    /// bank's own.
    pub fn chunk_experts(mut self) -> Self {
        self.chunk_experts = true;
        self
    }

    /// Waits, first come first served, while others hold the slots that it needs. Without this it fails then.
    ///
    /// A blocking call does not wait if its thread has taken a lease that still exists, because that could
    /// deadlock. A submit always waits, so go on dropping leases meanwhile, or cancel it.
    pub fn wait_for_slots(mut self) -> Self {
        self.waits_for_slots = true;
        self
    }

    /// For [waves](crate::Engine::waves): hands the experts over as they land, and not by ascending id. In decode
    /// each miss is then a wave of its own, up to 32 waves.
    pub fn in_landing_order(mut self) -> Self {
        self.in_landing_order = true;
        self
    }

    /// For a prefill's [waves](crate::Engine::waves): loads ahead into all the slots, and not just a quarter of
    /// them. That may evict what decode was using.
    pub fn borrow_pool(mut self) -> Self {
        self.borrows_pool = true;
        self
    }

    /// For waves: all the experts of this layer that the caller has in a [`Tier`](crate::unstable::Tier), ascending.
    /// They are in no wave. Until the layer's next acquire they are not read ahead, and are the first to be evicted.
    /// It is for the plug-in, and is no part of the API.
    #[doc(hidden)]
    pub fn held_elsewhere(mut self, ids: &'a [u32]) -> Self {
        self.elsewhere = ids;
        self
    }
}

macro_rules! scheduling_options {
    ($($request:ident),+) => {$(
        impl<'a> $request<'a> {
            /// Overrides the priority that the request's size implies.
            pub fn priority(mut self, priority: Priority) -> Self {
                self.scheduling.priority = Some(priority);
                self
            }

            /// Gives the request up when `token` is cancelled.
            pub fn cancel_on(mut self, token: &'a CancelToken) -> Self {
                self.scheduling.cancel = Some(token);
                self
            }
        }
    )+};
}

scheduling_options!(Gather, Rows, Acquire);

macro_rules! stream_option {
    ($($request:ident),+) => {$(
        impl $request<'_> {
            /// Places the writes to a GPU's buffer in one of the application's streams. They come after the
            /// work that the stream holds at the submit, and before any that is enqueued once the completion
            /// has been taken. Neither call may fall inside a capture.
            ///
            /// With a destination [that the application allocated](crate::Buffer::from_raw_parts), the completion comes
            /// as soon as the writes are enqueued, and the CPU never waits for the GPU.
            pub fn on_stream(mut self, stream: CudaStream) -> Self {
                self.destination.stream = Some(stream.handle());
                self
            }
        }
    )+};
}

stream_option!(Gather, Rows);
