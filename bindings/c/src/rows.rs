//! Requests for table rows.

use std::ffi::c_void;

use understage::{Buffer, CudaStream, Device, Engine, Gather, Rows};

use crate::cancel::{token, understage_cancel_token};
use crate::engine::{engine_of, understage_engine};
use crate::opening::understage_memory;
use crate::pointer::{Out, array, selection};
use crate::request::{
    Sequences, UNDERSTAGE_ON_STREAM, UNDERSTAGE_OUT_ON_GPU, With, dtype, flags, priority, stride,
    understage_sequence,
};
use crate::status::{Result, guard, require, understage_status};
use crate::tagged::{read, tagged};

/// Table rows for tokens, written as [token][table][head][value]. The tokens of several sequences follow
/// each other.
#[repr(C)]
pub struct understage_gather_request {
    pub struct_size: usize,
    pub sequences: *const understage_sequence,
    pub sequence_count: usize,
    pub dtype: u32,
    pub priority: u32,
    /// Only these tables, in this order. NULL means all.
    pub tables: *const usize,
    pub table_count: usize,
    /// Only these heads, in this order. NULL means all.
    pub heads: *const usize,
    pub head_count: usize,
    /// The destination. It is the engine's until the completion has been taken, and on a stream until the
    /// stream has got that far. After an error its contents mean nothing.
    pub out: *mut c_void,
    pub out_bytes: usize,
    /// Bytes from one token's rows to the next token's, or 0 for packed. The bytes between are left alone.
    pub stride: usize,
    /// UNDERSTAGE_OUT_ON_GPU and UNDERSTAGE_ON_STREAM.
    pub flags: u64,
    /// A `CUstream` or `cudaStream_t` of the engine's context, which must outlive the request.
    pub stream: *mut c_void,
    /// May be NULL.
    pub cancel: *const understage_cancel_token,
}

/// Table rows by id, written as [id][value]. The fields from `out` on are as in a gather.
#[repr(C)]
pub struct understage_rows_request {
    pub struct_size: usize,
    pub table: usize,
    pub ids: *const u64,
    pub id_count: usize,
    pub dtype: u32,
    pub priority: u32,
    pub out: *mut c_void,
    pub out_bytes: usize,
    pub stride: usize,
    pub flags: u64,
    pub stream: *mut c_void,
    pub cancel: *const understage_cancel_token,
}

tagged!(understage_gather_request, cancel);
tagged!(understage_rows_request, cancel);

/// Where rows go. The memory is checked only by the calls that write to it.
struct Destination {
    memory: understage_memory,
    is_on_gpu: bool,
    stream: Option<CudaStream>,
}

impl Destination {
    /// The memory and the stream must be what the header asks for.
    unsafe fn new(address: *mut c_void, bytes: usize, set_flags: u64, stream: *mut c_void) -> Result<Self> {
        let [is_on_gpu, is_on_stream] = flags(set_flags, [UNDERSTAGE_OUT_ON_GPU, UNDERSTAGE_ON_STREAM])?;
        require!(
            is_on_stream || stream.is_null(),
            "stream is set, expected UNDERSTAGE_ON_STREAM in flags too"
        );
        // SAFETY: the caller vouches for it.
        let stream = is_on_stream.then(|| unsafe { CudaStream::from_raw(stream) });
        Ok(Self { memory: understage_memory { address, bytes }, is_on_gpu, stream })
    }

    fn buffer(&self, engine: &Engine) -> Result<Buffer> {
        let device = if self.is_on_gpu { engine.device() } else { Device::Host };
        require!(
            !self.is_on_gpu || device != Device::Host,
            "UNDERSTAGE_OUT_ON_GPU needs an engine on a GPU, but device is \"host\""
        );
        // SAFETY: the caller of `new` vouched for it.
        unsafe { self.memory.buffer(device, "out") }
    }
}

/// Translates a request for `action`. The request and its fields must follow the header's rules for pointers.
unsafe fn with_gather<T>(
    engine: *const understage_engine,
    request: *const understage_gather_request,
    action: impl FnOnce(&Engine, &Gather<'_>, Destination) -> Result<T>,
) -> Result<T> {
    // SAFETY: see above.
    unsafe {
        let engine = engine_of(engine)?;
        let from = read(request, "request")?;
        let destination = Destination::new(from.out, from.out_bytes, from.flags, from.stream)?;
        let sequences = Sequences::new(from.sequences, from.sequence_count, "sequences")?;
        let sequences = sequences.list();
        let gather = Gather::new(&sequences, dtype(from.dtype)?)
            .with(selection(from.tables, from.table_count, "tables")?, Gather::tables)
            .with(selection(from.heads, from.head_count, "heads")?, Gather::heads)
            .with(stride(from.stride), Gather::stride)
            .with(priority(from.priority)?, Gather::priority)
            .with(token(from.cancel)?, Gather::cancel_on)
            .with(destination.stream, Gather::on_stream);
        action(engine, &gather, destination)
    }
}

/// The same for rows by id.
unsafe fn with_rows<T>(
    engine: *const understage_engine,
    request: *const understage_rows_request,
    action: impl FnOnce(&Engine, &Rows<'_>, Destination) -> Result<T>,
) -> Result<T> {
    // SAFETY: see above.
    unsafe {
        let engine = engine_of(engine)?;
        let from = read(request, "request")?;
        let destination = Destination::new(from.out, from.out_bytes, from.flags, from.stream)?;
        let rows = Rows::new(from.table, array(from.ids, from.id_count, "ids")?, dtype(from.dtype)?)
            .with(stride(from.stride), Rows::stride)
            .with(priority(from.priority)?, Rows::priority)
            .with(token(from.cancel)?, Rows::cancel_on)
            .with(destination.stream, Rows::on_stream);
        action(engine, &rows, destination)
    }
}

/// The smallest `out_bytes` that a gather needs. Its `out` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gather_bytes(
    engine: *const understage_engine,
    request: *const understage_gather_request,
    bytes: *mut usize,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        // `bytes` may point into the request, so it is not cleared until the request has been read.
        let len = with_gather(engine, request, |engine, gather, _| Ok(engine.gather_len(gather)?))?;
        Out::new(bytes, "bytes")?.set(len);
        Ok(())
    })
}

/// Gathers, and waits. No other call sees its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gather(
    engine: *const understage_engine,
    request: *const understage_gather_request,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        with_gather(engine, request, |engine, gather, out| {
            Ok(engine.gather_into(gather, out.buffer(engine)?).map(drop)?)
        })
    })
}

/// Starts a gather. If this succeeds, the ticket is not 0 and gets exactly one completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_submit_gather(
    engine: *const understage_engine,
    request: *const understage_gather_request,
    ticket: *mut u64,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let ticket = Out::new(ticket, "ticket")?;
        with_gather(engine, request, |engine, gather, out| {
            ticket.set(engine.submit_gather(gather, out.buffer(engine)?)?.into());
            Ok(())
        })
    })
}

/// Says that these tokens may be gathered soon. Their rows are read into the cache while the disk is idle. A
/// hint has no completion, may be dropped, and does not use `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_hint_gather(
    engine: *const understage_engine,
    request: *const understage_gather_request,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe { with_gather(engine, request, |engine, gather, _| Ok(engine.hint_gather(gather)?)) })
}

/// Fetches rows by id, and waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_rows(
    engine: *const understage_engine,
    request: *const understage_rows_request,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        with_rows(engine, request, |engine, rows, out| {
            Ok(engine.rows_into(rows, out.buffer(engine)?).map(drop)?)
        })
    })
}

/// Starts a request for rows by id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_submit_rows(
    engine: *const understage_engine,
    request: *const understage_rows_request,
    ticket: *mut u64,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let ticket = Out::new(ticket, "ticket")?;
        with_rows(engine, request, |engine, rows, out| {
            ticket.set(engine.submit_rows(rows, out.buffer(engine)?)?.into());
            Ok(())
        })
    })
}

/// Says that these rows may be fetched soon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_hint_rows(
    engine: *const understage_engine,
    request: *const understage_rows_request,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe { with_rows(engine, request, |engine, rows, _| Ok(engine.hint_rows(rows)?)) })
}
