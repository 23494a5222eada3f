//! Events, and how they order our work with that on the host's streams.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{CUevent, CUstream};

use super::Gpu;
use super::driver::{NOT_READY, call};
use crate::device::Fence;
use crate::error::{Result, ensure};

const EVENT_DISABLE_TIMING: u32 = 2;
/// What the default stream answers while a stream that takes turns with it is being captured.
const CAPTURE_IMPLICIT: u32 = 906;

/// One of the host's CUDA streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CudaStream(usize);

impl CudaStream {
    /// `handle` is a `CUstream` or `cudaStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// The stream must belong to the engine's context. It must outlive every call, request and lease
    /// that it is given to.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    pub(super) fn handle(self) -> CUstream {
        with_exposed_provenance_mut(self.0)
    }
}

/// Events that are not in use, or `None` once the engine has closed.
pub(super) struct EventPool(Mutex<Option<Vec<CUevent>>>);

impl EventPool {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Vec<CUevent>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Event {
    gpu: Arc<Gpu>,
    handle: CUevent,
}

// SAFETY: an event may be used from any thread that has made its context current.
unsafe impl Send for Event {}
// SAFETY: as for `Send`; the driver does its own locking.
unsafe impl Sync for Event {}

impl Gpu {
    pub(super) fn event(self: &Arc<Self>) -> Result<Event> {
        let mut handle = self.events.lock().as_mut().and_then(Vec::pop).unwrap_or(null_mut());
        if handle.is_null() {
            let _current = self.enter()?;
            // SAFETY: the context is current, and the output is a local.
            unsafe { call!(self.driver, cuEventCreate(&mut handle, EVENT_DISABLE_TIMING))? };
        }
        Ok(Event { gpu: self.clone(), handle })
    }

    /// From now on, an event is destroyed when it is dropped.
    pub(super) fn destroy_idle_events(&self) {
        let idle = self.events.lock().take();
        idle.into_iter().flatten().for_each(|handle| self.destroy_event(handle));
    }

    fn destroy_event(&self, handle: CUevent) {
        let _current = self.enter();
        // SAFETY: the event is ours, and is destroyed once. A stream that waits for it is not affected.
        unsafe { (self.driver.cuEventDestroy_v2)(handle) };
    }

    /// A graph would repeat what is meant to happen once, long after its memory and events are gone.
    pub(super) fn refuse_capture(&self, stream: CudaStream, what: &str) -> Result<()> {
        let (_current, mut capture) = (self.enter()?, 0);
        // SAFETY: the host vouches for the stream, and the output is a local. Any other fault is for the
        // next call to report.
        let status = unsafe { (self.driver.cuStreamIsCapturing)(stream.handle(), &mut capture) };
        ensure!(
            capture == 0 && status != CAPTURE_IMPLICIT,
            Request,
            "{what} cannot be captured into a graph; call it outside the capture"
        );
        Ok(())
    }

    /// An event at the end of what the stream holds now. Where none can be had, this waits for the stream.
    fn mark(self: &Arc<Self>, stream: CudaStream) -> Result<Option<Event>> {
        let marked = self.event().and_then(|event| event.record(stream.handle()).map(|()| event));
        marked.map(Some).or_else(|_| self.synchronize(stream).map(|()| None))
    }

    /// `None` if the stream has passed this point already.
    pub fn fence(self: &Arc<Self>, stream: CudaStream) -> Result<Option<Box<dyn Fence>>> {
        self.refuse_capture(stream, "a lease's release")?;
        Ok(self.mark(stream)?.map(|event| Box::new(event) as Box<dyn Fence>))
    }

    /// `None` if the request needs no ordering, because the stream has been waited for.
    pub fn order_after(
        self: &Arc<Self>,
        stream: CudaStream,
        completes_early: bool,
    ) -> Result<Option<StreamOrder>> {
        self.refuse_capture(stream, "a request on a stream")?;
        Ok(self.mark(stream)?.map(|event| StreamOrder { stream, event, completes_early }))
    }
}

impl Event {
    pub fn record(&self, stream: CUstream) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is ours, and the stream is ours or vouched for.
        unsafe { call!(self.gpu.driver, cuEventRecord(self.handle, stream)) }
    }

    /// Makes `stream` wait for the latest record.
    pub fn hold(&self, stream: CUstream) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is ours, and the stream is ours or vouched for.
        unsafe { call!(self.gpu.driver, cuStreamWaitEvent(stream, self.handle, 0)) }
    }

    /// `None` while its stream has not reached it.
    pub fn outcome(&self) -> Option<Result<()>> {
        let _current = self.gpu.enter();
        // SAFETY: the event is ours.
        let status = unsafe { (self.gpu.driver.cuEventQuery)(self.handle) };
        (status != NOT_READY).then(|| self.gpu.driver.check("cuEventQuery", status))
    }

    fn synchronize(&self) {
        let _current = self.gpu.enter();
        // SAFETY: the event is ours. If this fails, the context is dead and runs nothing.
        unsafe { (self.gpu.driver.cuEventSynchronize)(self.handle) };
    }
}

impl Fence for Event {
    fn has_passed(&self) -> bool {
        let outcome = self.outcome();
        if let Some(Err(_)) = outcome {
            self.synchronize();
        }
        outcome.is_some()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        match &mut *self.gpu.events.lock() {
            Some(idle) => idle.push(self.handle),
            None => self.gpu.destroy_event(self.handle),
        }
    }
}

/// Places a request's writes in a stream of the host's. Its event is recorded there at the submit, and
/// then on our stream after each write, which has waited for it.
pub(crate) struct StreamOrder {
    stream: CudaStream,
    pub(super) event: Event,
    /// The request completes when its writes are enqueued. Its destination is then the host's to keep.
    pub completes_early: bool,
}

impl StreamOrder {
    /// Makes the host's stream wait for the writes. After an error they have finished.
    pub fn hand_over(&self) -> Result<()> {
        let allowed = self.event.gpu.refuse_capture(self.stream, "the completion of a request on a stream");
        allowed.and_then(|()| self.event.hold(self.stream.handle())).inspect_err(|_| self.event.synchronize())
    }
}
