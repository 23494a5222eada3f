//! An engine's life, its statistics and its completions.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use understage::{Completion, Engine};

use crate::checkpoint::understage_checkpoint;
use crate::experts::understage_lease;
use crate::opening::understage_options;
use crate::plan::{slot_array, understage_slot_array};
use crate::pointer::{Out, borrow, free, optional};
use crate::status::understage_status::UNDERSTAGE_ERROR_NOT_READY;
use crate::status::{Failure, Result, guard, understage_status};
use crate::tagged::{report, tagged};
use crate::text::Strings;

/// Serves one checkpoint's rows and experts.
pub struct understage_engine {
    /// Waves share it, so that C may free the two in either order.
    pub(crate) engine: Arc<Engine>,
    strings: Strings,
    warnings: Vec<*const c_char>,
}

/// What an engine settled on when it opened. The strings are spelt as in a configuration file.
#[repr(C)]
pub struct understage_engine_info {
    pub struct_size: usize,
    pub pipeline: *const c_char,
    /// "host" or "cuda:N".
    pub device: *const c_char,
    pub backend: *const c_char,
    pub reader: *const c_char,
    pub decoder: *const c_char,
    /// 1 if every file is read without the page cache.
    pub direct_io: u64,
    /// The coarsest alignment that a file's reads need, in bytes.
    pub alignment: usize,
    pub numa_node: usize,
    pub host_bytes: u64,
    pub device_bytes: u64,
    /// The row cache's share of the host memory.
    pub cache_bytes: u64,
    pub slot_array_count: usize,
    /// Fallbacks taken, and placement that failed.
    pub warnings: *const *const c_char,
    pub warning_count: usize,
}

/// Totals since an engine opened.
#[repr(C)]
pub struct understage_stats {
    pub struct_size: usize,
    /// Reads issued, after merging. Reading tables into memory at the start does not count.
    pub reads: u64,
    /// Bytes that those reads asked for, with their alignment padding.
    pub bytes_read: u64,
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

tagged!(understage_engine_info, warning_count);
tagged!(understage_stats, experts_read);

/// As a timeout, which is otherwise in microseconds.
pub const UNDERSTAGE_FOREVER: i64 = -1;

impl Drop for understage_engine {
    fn drop(&mut self) {
        // The header tells those who want the error to shut down first.
        let _ = self.engine.shutdown();
    }
}

/// The pointer must be null or a live handle.
pub(crate) unsafe fn engine_of<'a>(handle: *const understage_engine) -> Result<&'a Arc<Engine>> {
    // SAFETY: the caller vouches for it.
    Ok(&unsafe { borrow(handle, "engine") }?.engine)
}

/// Plans its memory, refuses with the numbers if that does not fit, then allocates and starts. `options`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_open(
    checkpoint: *const understage_checkpoint,
    options: *const understage_options,
    engine: *mut *mut understage_engine,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let (out, handle) = (Out::new(engine, "engine")?, borrow(checkpoint, "checkpoint")?);
        let engine = Arc::new(understage_options::read(options)?.open(&handle.checkpoint)?);
        let strings = Strings::default();
        out.give(understage_engine { warnings: strings.keep_all(&engine.info().warnings), engine, strings });
        Ok(())
    })
}

/// The modes in use, the memory planned, and any warnings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_describe(
    engine: *const understage_engine,
    info: *mut understage_engine_info,
) -> understage_status {
    let describe = |understage_engine { engine, strings, warnings }: &understage_engine| {
        let info = engine.info();
        Ok(understage_engine_info {
            struct_size: 0,
            pipeline: strings.keep(&info.pipeline),
            device: strings.keep(info.device.to_string()),
            backend: strings.keep(info.backend.to_string()),
            reader: strings.keep(info.reader.to_string()),
            decoder: strings.keep(info.decoder.to_string()),
            direct_io: info.direct_io.into(),
            alignment: info.alignment,
            numa_node: info.numa_node,
            host_bytes: info.host_bytes,
            device_bytes: info.device_bytes,
            cache_bytes: info.cache_bytes,
            slot_array_count: info.slot_arrays.len(),
            warnings: warnings.as_ptr(),
            warning_count: warnings.len(),
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report((engine, "engine"), (info, "info"), describe) }
}

/// Where the expert slots are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_slot_array(
    engine: *const understage_engine,
    index: usize,
    array: *mut understage_slot_array,
) -> understage_status {
    let describe = |handle: &understage_engine| slot_array(&handle.engine.info().slot_arrays, index);
    // SAFETY: the header's rules for pointers.
    unsafe { report((engine, "engine"), (array, "array"), describe) }
}

/// Reading them costs a few loads, and stops nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_stats(
    engine: *const understage_engine,
    stats: *mut understage_stats,
) -> understage_status {
    let describe = |handle: &understage_engine| {
        let stats = handle.engine.stats();
        Ok(understage_stats {
            struct_size: 0,
            reads: stats.reads,
            bytes_read: stats.bytes_read,
            rows_from_cache: stats.rows_from_cache,
            expert_requests: stats.expert_requests,
            expert_misses: stats.expert_misses,
            expert_staging_hits: stats.expert_staging_hits,
            experts_read: stats.experts_read,
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report((engine, "engine"), (stats, "stats"), describe) }
}

/// Fails if the files that it reads have changed since the checkpoint was opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_verify(engine: *const understage_engine) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| Ok(unsafe { engine_of(engine) }?.verify()?))
}

/// Drops the work that has not started, and waits for what has. Calls in progress on other threads return,
/// and later requests fail with UNDERSTAGE_ERROR_STOPPED. After a success no destination is written to. A
/// failure means that the kernel or the GPU never answered, and that their memory was leaked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_shutdown(engine: *const understage_engine) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| Ok(unsafe { engine_of(engine) }?.shutdown()?))
}

/// Shuts it down first, if you have not. Completions that nobody took are dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_free(engine: *mut understage_engine) {
    // SAFETY: the header's rules for handles.
    unsafe { free(engine) }
}

fn timeout(microseconds: i64) -> Result<Duration> {
    match u64::try_from(microseconds) {
        Ok(microseconds) => Ok(Duration::from_micros(microseconds)),
        Err(_) if microseconds == UNDERSTAGE_FOREVER => Ok(Duration::MAX),
        Err(_) => Err(Failure::argument(format_args!(
            "timeout_us is {microseconds}, expected at least 0, or UNDERSTAGE_FOREVER"
        ))),
    }
}

fn deliver(completion: Completion, out: Option<Out<*mut understage_lease>>) -> Result<()> {
    completion.result?;
    if let Some((out, lease)) = out.zip(completion.lease) {
        out.give(understage_lease(lease));
    }
    Ok(())
}

/// Takes the oldest completion, and returns its request's status. A `timeout_us` of 0 polls.
///
/// `ticket` says whose it was. It is 0 if none was taken, as after UNDERSTAGE_ERROR_NOT_READY. `lease` gets
/// the lease of an acquire that succeeded, and else NULL. If `lease` is itself NULL, that lease is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_wait(
    engine: *const understage_engine,
    timeout_us: i64,
    ticket: *mut u64,
    lease: *mut *mut understage_lease,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let (ticket, lease, engine) = unsafe {
            (Out::new(ticket, "ticket"), optional(lease, || Out::new(lease, "lease")), engine_of(engine))
        };
        let (ticket, lease) = (ticket?, lease?);
        let completion = engine?
            .wait(timeout(timeout_us)?)
            .ok_or_else(|| Failure::new(UNDERSTAGE_ERROR_NOT_READY, "no request has completed"))?;
        ticket.set(completion.ticket.into());
        deliver(completion, lease)
    })
}

/// The same for one ticket. If its completion has been taken already, the status is at once
/// UNDERSTAGE_ERROR_NOT_READY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_wait_for(
    engine: *const understage_engine,
    ticket: u64,
    timeout_us: i64,
    lease: *mut *mut understage_lease,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let (lease, engine) = unsafe { (optional(lease, || Out::new(lease, "lease"))?, engine_of(engine)?) };
        let completion = engine.wait_for(ticket.into(), timeout(timeout_us)?).ok_or_else(|| {
            let message = format_args!("ticket {ticket} has not completed, or its completion was taken");
            Failure::new(UNDERSTAGE_ERROR_NOT_READY, message)
        })?;
        deliver(completion, lease)
    })
}

/// An eventfd that is readable while a completion is ready, or -1 after a failure. Watch it, but neither read
/// nor close it. It lasts until the engine is freed. The inline pipeline has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_completion_fd(engine: *const understage_engine, fd: *mut c_int) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(fd, "fd")?;
        out.set(-1);
        out.set(engine_of(engine)?.completion_fd()?.as_raw_fd());
        Ok(())
    })
}
