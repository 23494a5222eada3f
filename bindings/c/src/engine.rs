//! Opening, describing and closing an engine.

use std::ffi::c_char;
use std::sync::Arc;

use understage::Engine;

use crate::checkpoint::understage_checkpoint;
use crate::opening::understage_options;
use crate::plan::{slot_array, slot_pool, understage_slot_array, understage_slot_pool};
use crate::pointer::{Out, borrow, optional, take};
use crate::status::{Result, guard, understage_status};
use crate::tagged::{report, tagged};
use crate::text::Strings;

/// Serves one checkpoint's rows and experts.
pub struct understage_engine {
    /// Waves share it, so that C may free the two in either order.
    pub(crate) engine: Arc<Engine>,
    pub(crate) strings: Strings,
}

/// What an engine settled on when it opened. Only a later fallback from direct I/O changes it. The strings are
/// spelt as in a configuration file.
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
    /// See understage_engine_profile.
    pub stage_count: usize,
    /// Fallbacks taken, and placement that failed.
    pub warnings: *const *const c_char,
    pub warning_count: usize,
    pub slot_pool_count: usize,
}

tagged!(understage_engine_info, warning_count);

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
        let out = Out::new(engine, "engine")?;
        let handle = borrow(checkpoint, "checkpoint")?;
        let engine = Arc::new(understage_options::read(options)?.open(&handle.checkpoint)?);
        out.give(understage_engine { engine, strings: Strings::default() });
        Ok(())
    })
}

/// The modes in use, the memory planned, and any warnings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_describe(
    engine: *const understage_engine,
    info: *mut understage_engine_info,
) -> understage_status {
    let describe = |understage_engine { engine, strings }: &understage_engine| {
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
            stage_count: engine.profile().len(),
            warnings: strings.keep_list(&info.warnings),
            warning_count: info.warnings.len(),
            slot_pool_count: info.slot_pools.len(),
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(engine, "engine", info, "info", describe) }
}

/// How many slots there are, and which layers share them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_slot_pool(
    engine: *const understage_engine,
    index: usize,
    pool: *mut understage_slot_pool,
) -> understage_status {
    let describe = |handle: &understage_engine| slot_pool(&handle.engine.info().slot_pools, index);
    // SAFETY: the header's rules for pointers.
    unsafe { report(engine, "engine", pool, "pool", describe) }
}

/// Where packed slots are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_slot_array(
    engine: *const understage_engine,
    index: usize,
    array: *mut understage_slot_array,
) -> understage_status {
    let describe = |handle: &understage_engine| slot_array(&handle.engine.info().slot_arrays, index);
    // SAFETY: the header's rules for pointers.
    unsafe { report(engine, "engine", array, "array", describe) }
}

/// Fails if the files that it reads have changed since the checkpoint was opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_verify(engine: *const understage_engine) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| Ok(unsafe { engine_of(engine) }?.verify()?))
}

/// Lets the expert slots take up to `bytes`: never less than one token needs, nor more than the engine opened with.
/// No address changes. The least valuable experts are evicted, and the memory of the slots that go is given back.
/// It does not wait: a slot goes once it is neither leased nor being read into. The slots must be in the engine's own
/// host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_resize_slots(
    engine: *const understage_engine,
    bytes: u64,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| Ok(unsafe { engine_of(engine) }?.resize_slots(bytes).map(drop)?))
}

/// Gives the memory of the expert slots that are in use now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_slot_bytes(
    engine: *const understage_engine,
    bytes: *mut u64,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        Out::new(bytes, "bytes")?.set(engine_of(engine)?.slot_bytes());
        Ok(())
    })
}

/// Refuses all later requests and ends the open ones, without waiting. Their completions can still be taken,
/// and calls that block on other threads return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_shutdown(engine: *const understage_engine) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        unsafe { engine_of(engine) }?.shutdown();
        Ok(())
    })
}

/// Shuts it down, waits for the work that has started, and drops the completions that nobody took. The engine
/// is freed even if this fails. A failure means that the kernel or the GPU never answered. The memory that
/// they may still write to is then leaked, and you should leak your destinations and slot memory likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_free(engine: *mut understage_engine) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for handles.
        let Some(handle) = optional(engine, || unsafe { take(engine, "engine") })? else { return Ok(()) };
        Ok(handle.engine.join()?)
    })
}
