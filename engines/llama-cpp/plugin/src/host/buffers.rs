//! Makes the CPU's buffers take memory only while they need it, for as long as a model is served.
//!
//! llama.cpp fills a context's cache with zeros at once, and keeps the pages of its largest batch for good. Both would
//! cost slots. So zeros are left to the kernel, and a working buffer is emptied after a prompt.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};

use anyhow::{Result, ensure};
use understage::unstable::sys::pages::{discard, zero_lazily};

use super::{Handle, Object, ggml, layout, word};
use crate::lock;

type Allocate = unsafe extern "C" fn(Handle, usize) -> Handle;

static IS_ON: AtomicBool = AtomicBool::new(false);
/// The CPU's own function.
static ALLOCATE: OnceLock<Allocate> = OnceLock::new();
/// Counts the layers that have computed a prompt.
static PROMPT_WORK: AtomicU64 = AtomicU64::new(0);
/// For each working buffer, that count when it was last empty.
static EMPTIED_AT: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());

/// The bytes of the buffers that one thread has made.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub allocated: u64,
    /// Those of them that were filled with zeros, as a context's cache is.
    pub cleared: u64,
}

thread_local! {
    static TALLY: Cell<Tally> = const { Cell::new(Tally { allocated: 0, cleared: 0 }) };
}

/// It holds for the buffers that are made from now on.
pub fn set_lazy(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
    // SAFETY: the entry has that signature, and so has ours.
    ALLOCATE.get_or_init(|| unsafe {
        let cpu = (ggml().backend_cpu_buffer_type)();
        std::mem::transmute::<usize, Allocate>(Object::replace(
            cpu,
            layout().buffer_type.allocate,
            word!(allocate),
        ))
    });
}

/// What `work` has made.
pub fn tally<T>(work: impl FnOnce() -> T) -> (T, Tally) {
    TALLY.take();
    (work(), TALLY.take())
}

pub fn note_prompt() {
    PROMPT_WORK.fetch_add(1, Relaxed);
}

unsafe extern "C" fn allocate(buffer_type: Handle, bytes: usize) -> Handle {
    // SAFETY: these are that function's own arguments.
    let buffer = unsafe { ALLOCATE.wait()(buffer_type, bytes) };
    if !buffer.is_null() && IS_ON.load(Relaxed) {
        TALLY.set(Tally { allocated: TALLY.get().allocated + bytes as u64, ..TALLY.get() });
        lock(&EMPTIED_AT).remove(&(buffer as usize));
        // SAFETY: the buffer is new, and the functions have those entries' signatures. The CPU's has no `reset`.
        unsafe {
            Object::replace(buffer, layout().buffer.clear, word!(clear));
            Object::replace(buffer, layout().buffer.reset, word!(reset));
        }
    }
    buffer
}

/// # Safety
///
/// The buffer is valid.
unsafe fn addresses(buffer: Handle) -> Range<usize> {
    // SAFETY: the caller's promise.
    let (start, len) =
        unsafe { ((ggml().backend_buffer_get_base)(buffer), (ggml().backend_buffer_get_size)(buffer)) };
    start.expose_provenance()..start.addr() + len
}

unsafe extern "C" fn clear(buffer: Handle, value: u8) {
    // SAFETY: ggml passes a buffer from `allocate`, whose memory is the heap's, and wants all of it overwritten.
    unsafe {
        let addresses = addresses(buffer);
        TALLY.set(Tally { cleared: TALLY.get().cleared + addresses.len() as u64, ..TALLY.get() });
        match value {
            0 => zero_lazily(addresses),
            _ => std::ptr::with_exposed_provenance_mut::<u8>(addresses.start)
                .write_bytes(value, addresses.len()),
        }
    }
}

/// ggml calls this before it places a new graph in a working buffer, so nothing there is needed any more.
unsafe extern "C" fn reset(buffer: Handle) {
    let now = PROMPT_WORK.load(Relaxed);
    if lock(&EMPTIED_AT).insert(buffer as usize, now).is_some_and(|then| then != now) {
        // SAFETY: ggml passes a buffer from `allocate`, whose memory is the heap's.
        let _ = unsafe { discard(addresses(buffer)) };
    }
}

/// Gives a CPU buffer another type.
///
/// # Safety
///
/// It is null, or a CPU buffer that nothing uses yet.
pub unsafe fn relabel(buffer: Handle, buffer_type: Handle) -> Result<Handle> {
    ensure!(!buffer.is_null(), "ggml could not allocate a buffer");
    // SAFETY: the caller's promise.
    unsafe { Object::replace(buffer, layout().buffer.buffer_type, buffer_type as usize) };
    Ok(buffer)
}
