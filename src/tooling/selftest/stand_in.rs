//! A stand-in for the CUDA side of an application: a context, streams, memory, graphs and a kernel of its
//! own. Like a real application it keeps its context current on its thread, so none of this is `Send`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUfunction, CUgraphExec, CUmodule, CUstream};

use crate::config::Device;
use crate::device::CudaStream;
use crate::device::cuda::driver::{
    ATTRIBUTE_INTEGRATED, Driver, NOT_READY, STREAM_NON_BLOCKING, call, driver_calls,
};
use crate::device::cuda::memory::ALLOCATED_BYTES;
use crate::engine::{Gate, OpenOptions};
use crate::error::{Result, ensure};
use crate::memory::Buffer;

const PTX: &str = concat!(include_str!("read_slots.ptx"), "\0");
/// The strictest mode, and PyTorch's default: a forbidden call on any thread invalidates the capture.
const CAPTURE_MODE_GLOBAL: u32 = 0;
const ATTRIBUTE_COMPUTE_MODE: u32 = 20;
/// The device takes only one context at a time.
const COMPUTE_MODE_EXCLUSIVE_PROCESS: c_int = 3;
const THREADS: u32 = 256;

driver_calls! {
    AppCalls:
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuCtxCreate_v2(*mut CUcontext, c_uint, CUdevice);
    cuCtxDestroy_v2(CUcontext);
    cuCtxGetCurrent(*mut CUcontext);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
}

/// As `call!`, for the calls that only an application makes.
macro_rules! app_call {
    ($app:expr, $name:ident($($argument:expr),*)) => {
        $app.driver.check(stringify!($name), ($app.calls.$name)($($argument),*))
    };
}

/// Mirrors the struct in read_slots.cu.
#[repr(C)]
#[derive(Default)]
struct ReadArguments {
    slots: u64,
    array: u64,
    out: u64,
    plane_bytes: u64,
    nanoseconds: u64,
}

/// Owns a CUDA context. Every engine opened in that context, with its buffers, gates and leases, must be
/// dropped before this is.
pub(crate) struct StandIn {
    driver: Driver,
    calls: AppCalls,
    ordinal: usize,
    device: CUdevice,
    context: CUcontext,
    /// The context is the device's primary one, and not a new one.
    is_primary: bool,
    module: CUmodule,
    kernel: CUfunction,
}

pub(crate) struct Stream<'a> {
    app: &'a StandIn,
    handle: CUstream,
}

/// Device memory. Dropping it waits for the device.
pub(crate) struct Memory<'a> {
    app: &'a StandIn,
    whole: Span,
}

/// A range of a [`Memory`] or of a slot array. That memory must outlive the work that uses the range.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    address: u64,
    len: usize,
}

pub(crate) struct Graph<'a> {
    app: &'a StandIn,
    handle: CUgraphExec,
}

impl StandIn {
    pub fn new(ordinal: usize) -> Result<Self> {
        let mut app = Self {
            driver: Driver::load()?,
            calls: AppCalls::load()?,
            ordinal,
            device: 0,
            context: null_mut(),
            is_primary: false,
            module: null_mut(),
            kernel: null_mut(),
        };
        let mut count = 0;
        // SAFETY: the outputs are ours, the strings end in NUL, and the context is made current.
        unsafe {
            call!(app.driver, cuInit(0))?;
            call!(app.driver, cuDeviceGetCount(&mut count))?;
            ensure!(
                ordinal < count as usize,
                Device,
                "device is \"cuda:{ordinal}\", but the driver reports {count} devices"
            );
            call!(app.driver, cuDeviceGet(&mut app.device, ordinal as i32))?;
            // Some checks open their engines in the primary context, so there may be no room for another.
            app.is_primary =
                app.driver.attribute(ATTRIBUTE_COMPUTE_MODE, app.device)? == COMPUTE_MODE_EXCLUSIVE_PROCESS;
            if app.is_primary {
                call!(app.driver, cuDevicePrimaryCtxRetain(&mut app.context, app.device))?;
                call!(app.driver, cuCtxPushCurrent_v2(app.context))?;
            } else {
                app_call!(app, cuCtxCreate_v2(&mut app.context, 0, app.device))?;
            }
            call!(app.driver, cuModuleLoadData(&mut app.module, PTX.as_ptr().cast()))?;
            call!(app.driver, cuModuleGetFunction(&mut app.kernel, app.module, c"read_slots".as_ptr()))?;
        }
        Ok(app)
    }

    pub fn describe(&self) -> Result<String> {
        let mut name = [0u8; 128];
        let mut version = 0;
        // SAFETY: the driver writes at most the 127 bytes that it is offered, and to a local.
        unsafe {
            app_call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 127, self.device))?;
            app_call!(self, cuDriverGetVersion(&mut version))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        Ok(format!("{name}, CUDA {}.{} driver", version / 1000, version % 1000 / 10))
    }

    pub fn open_options(&self) -> OpenOptions<'static> {
        // SAFETY: the context outlives the engine, which the checks drop before the stand-in.
        unsafe { OpenOptions::new().cuda_context(self.context.cast()) }
    }

    pub fn is_current(&self) -> Result<bool> {
        let mut current = null_mut();
        // SAFETY: the output is a local.
        unsafe { app_call!(self, cuCtxGetCurrent(&mut current))? };
        Ok(current == self.context)
    }

    /// The memory in use on the whole device, which other processes change too. An integrated GPU's driver counts
    /// the page cache as used, so there it is the engines' own count.
    pub fn used_bytes(&self) -> Result<usize> {
        if self.driver.attribute(ATTRIBUTE_INTEGRATED, self.device)? != 0 {
            return Ok(ALLOCATED_BYTES.load(Relaxed));
        }
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the outputs are locals.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(total.saturating_sub(free))
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        let mut handle = null_mut();
        // SAFETY: the output is a local.
        unsafe { call!(self.driver, cuStreamCreate(&mut handle, STREAM_NON_BLOCKING))? };
        Ok(Stream { app: self, handle })
    }

    pub fn default_stream(&self) -> Stream<'_> {
        Stream { app: self, handle: null_mut() }
    }

    pub fn memory(&self, len: usize) -> Result<Memory<'_>> {
        let mut address = 0;
        // SAFETY: the output is a local.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, len))? };
        Ok(Memory { app: self, whole: Span { address, len } })
    }

    /// Wraps `span` as a buffer. The engine must be done with it before the memory is dropped.
    pub fn lend(&self, span: Span) -> Buffer {
        // SAFETY: the span is device memory, which only work on a stream ever touches.
        unsafe { Buffer::from_raw_parts(span.address as usize, span.len, Device::Cuda(self.ordinal)) }
    }
}

impl Span {
    pub fn new(address: usize, len: usize) -> Self {
        Self { address: address as u64, len }
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a part lies inside its span");
        Self { address: self.address + offset as u64, len }
    }

    /// Part number `index`, if the span is cut into parts of `len` bytes.
    pub fn nth(self, index: usize, len: usize) -> Self {
        self.part(index * len, len)
    }
}

impl Memory<'_> {
    pub fn all(&self) -> Span {
        self.whole
    }
}

impl<'a> Stream<'a> {
    pub fn raw(&self) -> CudaStream {
        // SAFETY: the checks make their streams before their engines, which are therefore dropped first.
        unsafe { CudaStream::from_raw(self.handle.cast()) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { call!(self.app.driver, cuStreamSynchronize(self.handle)) }
    }

    pub fn is_busy(&self) -> Result<bool> {
        // SAFETY: the stream is ours.
        let status = unsafe { (self.app.driver.cuStreamQuery)(self.handle) };
        if status == NOT_READY {
            return Ok(true);
        }
        self.app.driver.check("cuStreamQuery", status)?;
        Ok(false)
    }

    pub fn fill(&self, to: Span, byte: u8) -> Result<()> {
        // SAFETY: the span is device memory.
        unsafe { call!(self.app.driver, cuMemsetD8Async(to.address, byte, to.len, self.handle)) }
    }

    pub fn copy(&self, from: Span, to: Span) -> Result<()> {
        // SAFETY: both are device memory, and long enough.
        unsafe {
            app_call!(
                self.app,
                cuMemcpyDtoDAsync_v2(to.part(0, from.len).address, from.address, from.len, self.handle)
            )
        }
    }

    /// Copies `words` to the device, and waits for the stream.
    pub fn write_words(&self, words: &[u32], to: Span) -> Result<()> {
        let to = to.part(0, size_of_val(words));
        // SAFETY: the destination is long enough, and the source is kept until the copy has ended.
        let enqueued = unsafe {
            call!(
                self.app.driver,
                cuMemcpyHtoDAsync_v2(to.address, words.as_ptr().cast(), to.len, self.handle)
            )
        };
        enqueued.and(self.synchronize())
    }

    /// Waits for the stream, and copies `from` to the host.
    pub fn read(&self, from: Span) -> Result<Vec<u8>> {
        // A copy to pageable memory might wait inside the driver, with its locks held.
        self.synchronize()?;
        let mut bytes = vec![0; from.len];
        // SAFETY: the destination is long enough, and is kept until the copy has ended.
        let enqueued = unsafe {
            call!(
                self.app.driver,
                cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from.address, from.len, self.handle)
            )
        };
        enqueued.and(self.synchronize())?;
        Ok(bytes)
    }

    /// Enqueues a copy to the gate's buffer of late tokens. `from` must not exceed the gate's capacity.
    pub fn send_late_tokens(&self, from: Span, gate: &Gate) -> Result<()> {
        let to = with_exposed_provenance_mut(gate.late_tokens());
        // SAFETY: the gate has the room, and waits for the device before it frees that.
        unsafe { call!(self.app.driver, cuMemcpyDtoHAsync_v2(to, from.address, from.len, self.handle)) }
    }

    /// The gate and `to` must outlive the graph's launches.
    pub fn record(&self, gate: &Gate, to: Span, tokens: usize, stride: Option<usize>) -> Result<()> {
        // SAFETY: the caller keeps both, and dropping either waits for the device.
        unsafe { gate.record(self.raw(), &self.app.lend(to), tokens, stride) }
    }

    /// Keeps the stream busy, as the layers of a model would.
    pub fn stall(&self, time: Duration) -> Result<()> {
        self.launch(1, 1, ReadArguments { nanoseconds: time.as_nanos() as u64, ..ReadArguments::default() })
    }

    /// Enqueues a kernel that spins for `time`, and then copies planes of `array` to `to`. `slots` holds
    /// their slot numbers, as i32s.
    pub fn read_slots(&self, slots: Span, array: Span, to: Span, time: Duration) -> Result<()> {
        let count = slots.len / size_of::<i32>();
        let arguments = ReadArguments {
            slots: slots.address,
            array: array.address,
            out: to.address,
            plane_bytes: (to.len / count) as u64,
            nanoseconds: time.as_nanos() as u64,
        };
        self.launch(count as u32, THREADS, arguments)
    }

    fn launch(&self, blocks: u32, threads: u32, mut arguments: ReadArguments) -> Result<()> {
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        let parameters = parameters.as_mut_ptr();
        let kernel = self.app.kernel;
        let stream = self.handle;
        // SAFETY: the addresses are the device's, and the driver copies the arguments during the launch.
        unsafe {
            call!(
                self.app.driver,
                cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, null_mut())
            )
        }
    }

    pub fn capture<E: From<crate::Error>>(
        &self,
        body: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph<'a>, E> {
        let app = self.app;
        let mut graph = null_mut();
        let mut handle = null_mut();
        // SAFETY: the stream is ours, the outputs are locals, and the graph is destroyed once.
        unsafe {
            call!(app.driver, cuStreamBeginCapture_v2(self.handle, CAPTURE_MODE_GLOBAL))?;
            let recorded = body();
            let made = call!(app.driver, cuStreamEndCapture(self.handle, &mut graph))
                .and_then(|()| call!(app.driver, cuGraphInstantiateWithFlags(&mut handle, graph, 0)))
                .map(|()| Graph { app, handle });
            if !graph.is_null() {
                (app.driver.cuGraphDestroy)(graph);
            }
            recorded?;
            Ok(made?)
        }
    }

    pub fn replay(&self, graph: &Graph<'_>) -> Result<()> {
        // SAFETY: both are ours.
        unsafe { call!(self.app.driver, cuGraphLaunch(graph.handle, self.handle)) }
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours. Launches that are under way are not affected.
        unsafe { (self.app.driver.cuGraphExecDestroy)(self.handle) };
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the call waits for the work that uses it.
        unsafe { (self.app.driver.cuMemFree_v2)(self.whole.address) };
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: it is ours. What it holds still runs.
            unsafe { (self.app.driver.cuStreamDestroy_v2)(self.handle) };
        }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: both are ours, and everything that borrows from this value is gone.
        unsafe {
            if !self.module.is_null() {
                (self.driver.cuModuleUnload)(self.module);
            }
            if self.context.is_null() {
                return;
            }
            if self.is_primary {
                (self.driver.cuCtxPopCurrent_v2)(&mut null_mut());
                (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device);
            } else {
                (self.calls.cuCtxDestroy_v2)(self.context);
            }
        }
    }
}
