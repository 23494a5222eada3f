//! Events, and how they synchronise our work with that on the application's streams.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::{CUevent, CUstream};

use super::driver::{NOT_READY, call};
use super::{Gpu, raw_stream};
use crate::device::{Fence, Stream, StreamSync};
use crate::error::{Result, ensure, error};
use crate::lock::lock;

const EVENT_DISABLE_TIMING: u32 = 2;
/// What the default stream answers while a stream that synchronises with it is being captured.
const CAPTURE_IMPLICIT: u32 = 906;

/// The event of an [`EventSync`]. It becomes `None` when the engine closes.
type SyncEvent = Mutex<Option<Event>>;

pub(super) struct EventPool {
    /// `None` once the engine has closed.
    idle: Mutex<Option<Vec<CUevent>>>,
    /// The events of requests on a stream. A completion that nobody takes would keep its event until after
    /// the engine's memory is freed, so closing takes them back.
    in_requests: Mutex<Vec<Weak<SyncEvent>>>,
}

impl EventPool {
    pub fn new() -> Self {
        Self { idle: Mutex::new(Some(Vec::new())), in_requests: Mutex::default() }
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
    pub fn event(self: &Arc<Self>) -> Result<Event> {
        let mut handle = lock(&self.events.idle).as_mut().and_then(Vec::pop).unwrap_or(null_mut());
        if handle.is_null() {
            let _current = self.enter()?;
            // SAFETY: the context is current, and the output is a local.
            unsafe { call!(self.driver, cuEventCreate(&mut handle, EVENT_DISABLE_TIMING))? };
        }
        Ok(Event { gpu: self.clone(), handle })
    }

    /// From now on, an event is destroyed when it is dropped.
    pub fn destroy_idle_events(&self) {
        let idle = lock(&self.events.idle).take();
        for handle in idle.into_iter().flatten() {
            self.destroy_event(handle);
        }
    }

    /// Every transfer must have ended, so that no stream needs to wait for these any more.
    pub fn take_back_request_events(&self) {
        let events = std::mem::take(&mut *lock(&self.events.in_requests));
        for event in events.iter().filter_map(Weak::upgrade) {
            *lock(&event) = None;
        }
    }

    fn destroy_event(&self, handle: CUevent) {
        let _current = self.enter();
        // SAFETY: the event is ours, and is destroyed once. A stream that waits for it is not affected.
        unsafe { (self.driver.cuEventDestroy_v2)(handle) };
    }

    /// Fails if `stream` is being captured. A graph would repeat `what` at every launch, long after its
    /// memory and events are gone.
    pub fn refuse_capture(&self, stream: Stream, what: &str) -> Result<()> {
        let _current = self.enter()?;
        let mut capture = 0;
        // SAFETY: the application vouches for the stream, and the output is a local.
        let status = unsafe { (self.driver.cuStreamIsCapturing)(raw_stream(stream), &mut capture) };
        ensure!(
            capture == 0 && status != CAPTURE_IMPLICIT,
            Request,
            "{what} cannot be captured into a graph; call it outside the capture"
        );
        self.driver.check("cuStreamIsCapturing", status)
    }

    /// Records an event at the end of what the stream holds now. If that fails, it waits for the stream
    /// instead, and returns `None`.
    fn mark(self: &Arc<Self>, stream: Stream) -> Result<Option<Event>> {
        if let Ok(event) = self.event()
            && event.record(raw_stream(stream)).is_ok()
        {
            return Ok(Some(event));
        }
        self.synchronize(stream)?;
        Ok(None)
    }

    pub fn fence(self: &Arc<Self>, stream: Stream) -> Result<Option<Box<dyn Fence>>> {
        self.refuse_capture(stream, "a lease's release")?;
        Ok(self.mark(stream)?.map(|event| Box::new(event) as Box<dyn Fence>))
    }

    /// [`Fence::wait`], for either kind of fence.
    pub fn wait_for_fence(&self, fence: &mut dyn Fence) -> Result<()> {
        let mut outcome = None;
        self.wait_until(|| {
            outcome = fence.outcome();
            outcome.is_some()
        });
        outcome.unwrap_or_else(|| {
            Err(error!(Device, "a stream did not pass a lease's release within {:?}", self.timeout))
        })
    }

    pub fn sync_with(self: &Arc<Self>, stream: Stream) -> Result<Option<Box<dyn StreamSync>>> {
        self.refuse_capture(stream, "a request on a stream")?;
        let Some(event) = self.mark(stream)? else { return Ok(None) };
        let event = Arc::new(Mutex::new(Some(event)));
        let mut in_requests = lock(&self.events.in_requests);
        in_requests.retain(|event| event.strong_count() > 0);
        in_requests.push(Arc::downgrade(&event));
        Ok(Some(Box::new(EventSync { stream, event })))
    }
}

impl Event {
    pub fn record(&self, stream: CUstream) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is ours, and the stream is ours or vouched for.
        unsafe { call!(self.gpu.driver, cuEventRecord(self.handle, stream)) }
    }

    /// Makes `stream` wait for the point at which this was last recorded.
    fn block(&self, stream: CUstream) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is ours, and the stream is ours or vouched for.
        unsafe { call!(self.gpu.driver, cuStreamWaitEvent(stream, self.handle, 0)) }
    }

    /// `None` while its stream has not reached it.
    pub fn query(&self) -> Option<Result<()>> {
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
    fn outcome(&mut self) -> Option<Result<()>> {
        // A failed query says nothing about the stream, so the only safe answer is to wait.
        if self.query()?.is_err() {
            self.synchronize();
        }
        Some(Ok(()))
    }

    fn wait(&mut self) -> Result<()> {
        self.gpu.clone().wait_for_fence(self)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.gpu.must_leak() {
            return;
        }
        match &mut *lock(&self.gpu.events.idle) {
            Some(idle) => idle.push(self.handle),
            None => self.gpu.destroy_event(self.handle),
        }
    }
}

/// One event links the streams. It is recorded on the application's stream at the submit. Each write waits
/// for it, and then records it again on our stream, so in the end it stands for all of them.
struct EventSync {
    stream: Stream,
    event: Arc<SyncEvent>,
}

impl EventSync {
    fn with_event(&self, action: impl FnOnce(&Event) -> Result<()>) -> Result<()> {
        lock(&self.event).as_ref().map_or(Ok(()), action)
    }
}

impl StreamSync for EventSync {
    fn before_write(&self, ours: Stream) -> Result<()> {
        self.with_event(|event| event.block(raw_stream(ours)))
    }

    fn after_write(&self, ours: Stream) -> Result<()> {
        self.with_event(|event| event.record(raw_stream(ours)))
    }

    fn hand_over(&self) -> Result<()> {
        self.with_event(|event| {
            let allowed = event.gpu.refuse_capture(self.stream, "the completion of a request on a stream");
            let outcome = allowed.and_then(|()| event.block(raw_stream(self.stream)));
            if outcome.is_err() {
                event.synchronize();
            }
            outcome
        })
    }
}
