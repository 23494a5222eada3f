//! An open GPU: a context on it, our streams and our kernel.

use std::ffi::{CStr, CString};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUmodule, CUstream};

use super::driver::{ATTRIBUTE_INTEGRATED, CAPTURE_MODE_RELAXED, Driver, STREAM_NON_BLOCKING, call};
use super::event::EventPool;
use super::poll::{POLL_INTERVAL, poll_until};
use super::probe::hold_off_captures;
use super::raw_stream;
use crate::device::Stream;
use crate::error::{Result, ensure, error};
use crate::lock::lock;
use crate::sys::ForkMark;

const PTX: &str = include_str!("expand_rows.ptx");
const ATTRIBUTE_USES_HOST_PAGE_TABLES: u32 = 100;

/// A stream of ours. They are separate so that a decode step does not queue behind bulk copies.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Decode,
    Prefill,
    /// Copies that the caller waits for.
    Blocking,
}

/// Every allocation, registration and event holds this, so the streams and context are released last.
pub(super) struct Gpu {
    pub ordinal: usize,
    pub driver: Driver,
    device: CUdevice,
    context: CUcontext,
    /// The context is the device's primary one, to which we hold a reference. Otherwise it is the
    /// application's.
    is_primary: bool,
    module: CUmodule,
    pub kernel: CUfunction,
    streams: [CUstream; 3],
    /// The streams from [`Self::add_stream`].
    added_streams: Mutex<Vec<CUstream>>,
    pub events: EventPool,
    /// Context fences take turns, so that only one of their allocations exists at a time.
    pub context_fence_turn: Mutex<()>,
    /// Whether the engine's uploader waits for each transfer.
    pub uploads_are_synchronous: AtomicBool,
    /// How long closing waits for the GPU.
    pub timeout: Duration,
    /// Whether such a wait has timed out.
    has_timed_out: AtomicBool,
    origin: ForkMark,
}

// SAFETY: the driver's handles may be used from any thread that has made their context current.
unsafe impl Send for Gpu {}
// SAFETY: as for `Send`; the driver does its own locking.
unsafe impl Sync for Gpu {}

/// Restores the thread's previous context and capture mode on drop.
pub(super) struct Current<'a> {
    driver: &'a Driver,
    capture_mode: u32,
}

impl<'a> Current<'a> {
    /// `context` must be alive.
    fn push(driver: &'a Driver, context: CUcontext) -> Result<Self> {
        let mut capture_mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the context is alive, and the mode is a local. In any other mode, asking about our own
        // events would spoil a graph that some thread of the application is capturing.
        unsafe {
            call!(driver, cuCtxPushCurrent_v2(context))?;
            (driver.cuThreadExchangeStreamCaptureMode)(&mut capture_mode);
        }
        Ok(Self { driver, capture_mode })
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: undoes what `push` did on this thread.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            (self.driver.cuCtxPopCurrent_v2)(&mut null_mut());
        }
    }
}

impl Gpu {
    /// `given_context` is a `CUcontext` that outlives the result.
    pub fn open(ordinal: usize, given_context: Option<usize>, timeout: Duration) -> Result<Arc<Self>> {
        let driver = Driver::load()?;
        let mut count = 0;
        let mut device = 0;
        let mut context = given_context.map_or(null_mut(), with_exposed_provenance_mut);
        // SAFETY: each pointer is to a local of the type that the call writes.
        unsafe {
            call!(driver, cuInit(0))?;
            call!(driver, cuDeviceGetCount(&mut count))?;
            ensure!(
                ordinal < count as usize,
                Device,
                "device is \"cuda:{ordinal}\", but the driver reports {count} devices"
            );
            call!(driver, cuDeviceGet(&mut device, ordinal as i32))?;
            if given_context.is_none() {
                call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
            }
        }
        // From here on, the drop releases whatever has been made.
        let mut gpu = Self {
            ordinal,
            driver,
            device,
            context,
            is_primary: given_context.is_none(),
            module: null_mut(),
            kernel: null_mut(),
            streams: [null_mut(); 3],
            added_streams: Mutex::default(),
            events: EventPool::new(),
            context_fence_turn: Mutex::default(),
            uploads_are_synchronous: false.into(),
            timeout,
            has_timed_out: false.into(),
            origin: ForkMark::new(),
        };
        let ptx =
            CString::new(PTX).map_err(|cause| error!(Device, "the built-in PTX is damaged: {cause}"))?;
        let current = Current::push(&gpu.driver, context)?;
        let mut owner = 0;
        // SAFETY: the context is current, the strings end in NUL, and the outputs are ours.
        unsafe {
            call!(gpu.driver, cuCtxGetDevice(&mut owner))?;
            ensure!(
                owner == device,
                Config,
                "device is \"cuda:{ordinal}\", but the given context is on device {owner}"
            );
            call!(gpu.driver, cuModuleLoadData(&mut gpu.module, ptx.as_ptr().cast()))?;
            call!(gpu.driver, cuModuleGetFunction(&mut gpu.kernel, gpu.module, c"expand_rows".as_ptr()))?;
            for stream in &mut gpu.streams {
                call!(gpu.driver, cuStreamCreate(stream, STREAM_NON_BLOCKING))?;
            }
        }
        drop(current);
        Ok(Arc::new(gpu))
    }

    /// Makes the context current on this thread, until the result is dropped. It fails in a forked child,
    /// which must not call the driver.
    pub fn enter(&self) -> Result<Current<'_>> {
        ensure!(
            !self.origin.is_in_child(),
            Stopped,
            "the CUDA context belongs to process {}, from which this one was forked",
            self.origin.process()
        );
        Current::push(&self.driver, self.context)
    }

    pub fn stream(&self, lane: Lane) -> CUstream {
        self.streams[lane as usize]
    }

    /// Makes another stream of ours, which lasts as long as the others.
    pub fn add_stream(&self) -> Result<CUstream> {
        let _current = self.enter()?;
        let mut stream = null_mut();
        // SAFETY: the context is current, and the output is a local.
        unsafe { call!(self.driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))? };
        lock(&self.added_streams).push(stream);
        Ok(stream)
    }

    /// Runs `enqueue` on the blocking lane, and waits for the device even if it fails.
    pub fn blocking(&self, enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        let _current = self.enter()?;
        let stream = self.stream(Lane::Blocking);
        let enqueued = enqueue(stream);
        // SAFETY: the stream is ours and its context is current.
        enqueued.and(unsafe { call!(self.driver, cuStreamSynchronize(stream)) })
    }

    /// Waits for a stream of the application's.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the application vouches for the stream, and its context is current.
        unsafe { call!(self.driver, cuStreamSynchronize(raw_stream(stream))) }
    }

    /// Waits for all the work in the context, the application's too.
    pub fn synchronize_all(&self) -> Result<()> {
        let _current = self.enter()?;
        let _no_probes = hold_off_captures();
        // SAFETY: the context is current.
        unsafe { call!(self.driver, cuCtxSynchronize()) }
    }

    /// Polls until `is_done`, and says whether that came before the timeout. Once one wait has timed out, the
    /// later ones only look.
    pub fn wait_until(&self, mut is_done: impl FnMut() -> bool) -> bool {
        if self.has_timed_out.load(Relaxed) {
            return is_done();
        }
        let is_in_time = poll_until(self.timeout, POLL_INTERVAL, is_done);
        self.has_timed_out.fetch_or(!is_in_time, Relaxed);
        is_in_time
    }

    /// Whether a drop must leak what it has from the driver. A forked child may not call the driver. After a
    /// timeout, a free would wait for the work that has not ended.
    pub fn must_leak(&self) -> bool {
        self.origin.is_in_child() || self.has_timed_out.load(Relaxed)
    }

    pub fn pci_address(&self) -> Result<String> {
        let mut text = [0u8; 32];
        // SAFETY: the driver writes at most the 31 bytes that it is offered.
        unsafe { call!(self.driver, cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, self.device))? };
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
    }

    pub fn is_integrated(&self) -> Result<bool> {
        Ok(self.driver.attribute(ATTRIBUTE_INTEGRATED, self.device)? != 0)
    }

    pub fn uses_host_page_tables(&self) -> Result<bool> {
        Ok(self.driver.attribute(ATTRIBUTE_USES_HOST_PAGE_TABLES, self.device)? != 0)
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let _current = self.enter()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the context is current, and the outputs are locals.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free as u64)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.must_leak() {
            return;
        }
        self.destroy_idle_events();
        let added_streams = std::mem::take(&mut *lock(&self.added_streams));
        let current = self.enter();
        // SAFETY: the handles are ours, and nothing else holds this value, so nothing uses them.
        unsafe {
            for stream in self.streams.into_iter().filter(|stream| !stream.is_null()).chain(added_streams) {
                (self.driver.cuStreamDestroy_v2)(stream);
            }
            if !self.module.is_null() {
                (self.driver.cuModuleUnload)(self.module);
            }
            drop(current);
            if self.is_primary {
                (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device);
            }
        }
    }
}
