//! Finds out whether a graph can wait at a gate, by running one whose flag is down.
//!
//! Some drivers refuse the operations on memory that a replay uses. One has been reported to capture a wait
//! with success and then not to wait, so no status code can answer the question.

use std::ptr::null_mut;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, TryLockError};
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::{CUgraphExec, CUstream};

use super::Gpu;
use super::driver::{CAPTURE_MODE_RELAXED, NOT_READY, STREAM_NON_BLOCKING, call};
use super::poll::{POLL_INTERVAL, poll_until};
use crate::device::doorbell::WORD;
use crate::device::{Doorbell, Mismatch};
use crate::error::{Error, Result, ensure, error};
use crate::sys::thread::spawn_scoped;

/// How long the flag stays down once the replay has arrived. A replay that does not wait takes microseconds.
const HOLD: Duration = Duration::from_millis(5);
const STEP: u32 = 1;

/// A probe holds this for writing while it captures. Engines can share a context, so it is the process's.
static CAPTURING: RwLock<()> = RwLock::new(());

/// Keeps probes from capturing until the result is dropped. A wait for a whole context needs that, because
/// the driver refuses it during any capture.
pub(super) fn hold_off_captures() -> RwLockReadGuard<'static, ()> {
    CAPTURING.read().unwrap_or_else(PoisonError::into_inner)
}

pub(super) enum Verdict {
    Waits,
    CannotWait(Error),
    /// The graph has not ended, and may still use its memory.
    Stuck,
}

/// Captures what `record` enqueues, which is one replay, and launches it.
///
/// # Safety
/// After [`Verdict::Stuck`], the doorbell and all that the replay uses must never be freed.
pub(super) unsafe fn probe(
    gpu: &Gpu,
    doorbell: &Doorbell,
    record: impl FnOnce(CUstream) -> Result<()>,
) -> Verdict {
    let prepared = gpu.enter().and_then(|current| Ok((current, Trial::capture(gpu, record)?)));
    let (_current, trial) = match prepared {
        Ok(prepared) => prepared,
        Err(cause) => return Verdict::CannotWait(cause),
    };
    let launched = trial.launch(doorbell);
    if !poll_until(gpu.timeout, POLL_INTERVAL, || trial.has_ended()) {
        return Verdict::Stuck;
    }
    let outcome = trial.finish(doorbell).and(launched);
    let is_early = doorbell.take_mismatches().contains(&Mismatch::FlagDown);
    doorbell.reset();
    match outcome {
        Ok(()) if is_early => Verdict::CannotWait(error!(
            Device,
            "this CUDA driver captures a wait, but its graph does not wait"
        )),
        Ok(()) => Verdict::Waits,
        Err(cause) => Verdict::CannotWait(cause),
    }
}

/// A graph and a stream for it. The context is current for as long as this lives.
struct Trial<'a> {
    gpu: &'a Gpu,
    /// Nothing else uses it, so the capture takes in no other thread's work. It does not synchronise with the
    /// default stream, which therefore stays usable.
    stream: CUstream,
    graph: CUgraphExec,
}

impl<'a> Trial<'a> {
    fn capture(gpu: &'a Gpu, record: impl FnOnce(CUstream) -> Result<()>) -> Result<Self> {
        let driver = &gpu.driver;
        let mut stream = null_mut();
        // SAFETY: the context is current, and the output is a local.
        unsafe { call!(driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))? };
        let mut trial = Self { gpu, stream, graph: null_mut() };

        let mut capturing = None;
        let may_capture = poll_until(gpu.timeout, POLL_INTERVAL, || {
            capturing = match CAPTURING.try_write() {
                Ok(guard) => Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            };
            capturing.is_some()
        });
        ensure!(may_capture, Device, "another gate's drop waited for the GPU for over {:?}", gpu.timeout);

        let mut captured = null_mut();
        // SAFETY: the stream is ours, the outputs are ours, and the captured graph is destroyed once.
        unsafe {
            // In this mode the capture forbids the application's threads no allocation or query.
            call!(driver, cuStreamBeginCapture_v2(stream, CAPTURE_MODE_RELAXED))?;
            let recorded = record(stream);
            let ended = call!(driver, cuStreamEndCapture(stream, &mut captured));
            drop(capturing);
            let instantiated = recorded
                .and(ended)
                .and_then(|()| call!(driver, cuGraphInstantiateWithFlags(&mut trial.graph, captured, 0)));
            if !captured.is_null() {
                (driver.cuGraphDestroy)(captured);
            }
            instantiated?;
        }
        Ok(trial)
    }

    /// Launches the graph with the flag down. The flag has been raised when this returns, whatever happened.
    fn launch(&self, doorbell: &Doorbell) -> Result<()> {
        let gpu = self.gpu;
        let mut has_arrived = false;
        doorbell.announce(STEP);
        thread::scope(|scope| {
            // A launch may not return until its graph has run, so another thread raises the flag.
            let raise_late = || {
                has_arrived =
                    poll_until(gpu.timeout, POLL_INTERVAL, || doorbell.has_changed_since_announcing(STEP));
                thread::sleep(HOLD);
                doorbell.raise(STEP, Some(0));
            };
            spawn_scoped(scope, "us-gate-probe", raise_late)
                .map_err(|cause| error!(Io, "cannot start a thread for a gate's trial graph: {cause}"))?;
            // SAFETY: both are ours, and `probe` or its caller keeps the graph's memory until it has run.
            let launched = unsafe { call!(gpu.driver, cuGraphLaunch(self.graph, self.stream)) };
            if launched.is_err() {
                // This ends the other thread's wait.
                doorbell.raise(STEP, Some(0));
            }
            launched
        })?;
        ensure!(has_arrived, Device, "a gate's trial graph did not start within {:?}", gpu.timeout);
        Ok(())
    }

    fn has_ended(&self) -> bool {
        // SAFETY: the stream is ours. A fault is for `finish` to report.
        unsafe { (self.gpu.driver.cuStreamQuery)(self.stream) != NOT_READY }
    }

    /// Also tries the write that a submit makes, which is outside any graph.
    fn finish(&self, doorbell: &Doorbell) -> Result<()> {
        let driver = &self.gpu.driver;
        let word = doorbell.mapped_address(WORD) as u64;
        // SAFETY: the stream is ours, the word is registered, and the write is waited for.
        unsafe {
            let written = call!(driver, cuStreamWriteValue64_v2(self.stream, word, 0, 0));
            written.and(call!(driver, cuStreamSynchronize(self.stream)))
        }
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        // SAFETY: both are ours. The driver lets a launch that is under way finish.
        unsafe {
            if !self.graph.is_null() {
                (self.gpu.driver.cuGraphExecDestroy)(self.graph);
            }
            (self.gpu.driver.cuStreamDestroy_v2)(self.stream);
        }
    }
}
