//! Takes the core's `tracing` events to `logging.getLogger("understage")`.
//!
//! An engine's thread must never wait for the GIL: its holder may be waiting for that thread, or the
//! interpreter may be exiting. So events wait in a queue. They are delivered when a call into the core returns,
//! or by a pending call, which the interpreter runs on its main thread.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tracing::Level;
use understage::unstable::log::Forwarder;

use crate::lock;
use crate::process::ProcessOwned;

/// Further events are only counted until these have been delivered.
const MAX_WAITING_EVENTS: usize = 256;

/// The queue of this process or, until its first use after a fork, of the parent. No queue is ever freed.
static QUEUE: AtomicPtr<ProcessOwned<Mutex<Queue>>> = AtomicPtr::new(null_mut());
/// Spares most calls a look at the queue.
static MAY_HAVE_EVENTS: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Queue {
    entries: Vec<Entry>,
    dropped: usize,
    has_pending_call: bool,
    /// A pending call must not be added once the interpreter has begun to exit.
    is_exiting: bool,
}

struct Entry {
    level: Level,
    message: String,
}

/// A forked child gets a new queue. The parent's may be locked, and its events are the parent's to log.
fn queue() -> &'static Mutex<Queue> {
    loop {
        let current = QUEUE.load(Acquire);
        // SAFETY: it is null or a leaked box.
        if let Some(queue) = unsafe { current.as_ref() }
            && !queue.is_inherited()
        {
            return queue;
        }
        let new = Box::leak(Box::new(ProcessOwned::new(Mutex::default())));
        // If another thread came first, its queue is used.
        let _ = QUEUE.compare_exchange(current, new, AcqRel, Acquire);
    }
}

/// Sets the subscriber of this extension's own copy of `tracing`, which no other library sees.
pub fn start(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    // Exit handlers run last to first. This import registers the one that closes the log's handlers.
    py.import("logging")?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(finish, module)?,))?;
    // It fails only if this has been done before.
    let _ = tracing::subscriber::set_global_default(Forwarder(enqueue));
    Ok(())
}

#[pyfunction]
fn finish(py: Python<'_>) {
    lock(queue()).is_exiting = true;
    deliver(py);
}

/// Logs the events that are waiting.
pub fn deliver(py: Python<'_>) {
    if !MAY_HAVE_EVENTS.load(Acquire) {
        return;
    }
    for entry in take_entries() {
        match log(py, entry) {
            Ok(()) => {}
            Err(failure) if failure.is_instance_of::<PyException>(py) => failure.write_unraisable(py, None),
            Err(interruption) => raise_later(py, interruption),
        }
    }
}

fn take_entries() -> Vec<Entry> {
    let mut queue = lock(queue());
    MAY_HAVE_EVENTS.store(false, Release);
    let mut entries = std::mem::take(&mut queue.entries);
    let dropped = std::mem::take(&mut queue.dropped);
    if dropped > 0 {
        let message = format!("{dropped} events were dropped while {MAX_WAITING_EVENTS} waited to be logged");
        entries.push(Entry { level: Level::WARN, message });
    }
    entries
}

fn log(py: Python<'_>, Entry { level, message }: Entry) -> PyResult<()> {
    let method = match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        Level::DEBUG | Level::TRACE => "debug",
    };
    let logger = py.import("logging")?.call_method1("getLogger", ("understage",))?;
    logger.call_method1(method, (message,)).map(drop)
}

/// Ctrl-C arrived while a handler ran. The call that is delivering may have a result that must not be lost, so
/// a pending call raises it.
fn raise_later(py: Python<'_>, interruption: PyErr) {
    extern "C" fn raise(interruption: *mut c_void) -> c_int {
        // SAFETY: it is the box made below, and a pending call runs once.
        let interruption = unsafe { Box::from_raw(interruption.cast::<PyErr>()) };
        Python::try_attach(|py| interruption.restore(py)).map_or(0, |()| -1)
    }
    let interruption = Box::into_raw(Box::new(interruption));
    // SAFETY: this thread is attached, so the interpreter is alive.
    if unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), interruption.cast()) } != 0 {
        // SAFETY: the call was refused, so the box is still ours.
        unsafe { Box::from_raw(interruption) }.write_unraisable(py, None);
    }
}

extern "C" fn deliver_on_main_thread(_: *mut c_void) -> c_int {
    lock(queue()).has_pending_call = false;
    Python::try_attach(deliver);
    0
}

fn enqueue(level: Level, message: String) {
    let mut queue = lock(queue());
    if queue.entries.len() < MAX_WAITING_EVENTS {
        queue.entries.push(Entry { level, message });
    } else {
        queue.dropped += 1;
    }
    MAY_HAVE_EVENTS.store(true, Release);
    if !queue.has_pending_call && !queue.is_exiting {
        // SAFETY: the call needs no GIL. The interpreter is alive, because its exit waits for our lock.
        let status = unsafe { pyo3::ffi::Py_AddPendingCall(Some(deliver_on_main_thread), null_mut()) };
        queue.has_pending_call = status == 0;
    }
}
