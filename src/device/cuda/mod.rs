//! A CUDA device: its primary context, our streams, and memory on it.

mod driver;
mod link;

use std::ffi::{CStr, CString};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUmodule, CUstream};

use driver::{Driver, call};
pub(super) use link::CudaLink;

use crate::error::{Result, ensure, error};
use crate::memory::{Buffer, DeviceMemory, HostPin, Pages};

const PTX: &str = include_str!("expand_rows.ptx");
const STREAM_NON_BLOCKING: u32 = 1;
const REGISTER_DEVICE_MAP: u32 = 2;

/// A stream of ours. They are separate so that a decode step does not queue behind bulk copies.
#[derive(Clone, Copy)]
enum Lane {
    Decode,
    Prefill,
    /// Copies that the caller waits for.
    Blocking,
}

/// Every allocation, pin and event holds this, so the streams and context are released last.
pub(crate) struct Gpu {
    pub ordinal: usize,
    driver: Driver,
    device: CUdevice,
    context: CUcontext,
    module: CUmodule,
    kernel: CUfunction,
    streams: [CUstream; 3],
}

// SAFETY: the driver's handles may be used from any thread that has made their context current.
unsafe impl Send for Gpu {}
// SAFETY: as for `Send`; the driver does its own locking.
unsafe impl Sync for Gpu {}

/// Restores the thread's previous context on drop.
struct Current<'a>(&'a Driver);

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: pops the context that `Gpu::enter` pushed on this thread.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let driver = Driver::load()?;
        let (mut count, mut device, mut context) = (0, 0, null_mut());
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
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        // From here on, the drop releases whatever has been made.
        let mut gpu = Self {
            ordinal,
            driver,
            device,
            context,
            module: null_mut(),
            kernel: null_mut(),
            streams: [null_mut(); 3],
        };
        let ptx =
            CString::new(PTX).map_err(|cause| error!(Device, "the built-in PTX is damaged: {cause}"))?;
        let current = Self::push(&gpu.driver, context)?;
        // SAFETY: the context is current, the strings end in NUL, and the outputs are our fields.
        unsafe {
            call!(gpu.driver, cuModuleLoadData(&mut gpu.module, ptx.as_ptr().cast()))?;
            call!(gpu.driver, cuModuleGetFunction(&mut gpu.kernel, gpu.module, c"expand_rows".as_ptr()))?;
            for stream in &mut gpu.streams {
                call!(gpu.driver, cuStreamCreate(stream, STREAM_NON_BLOCKING))?;
            }
        }
        drop(current);
        Ok(Arc::new(gpu))
    }

    fn push(driver: &Driver, context: CUcontext) -> Result<Current<'_>> {
        // SAFETY: we hold a reference to the context.
        unsafe { call!(driver, cuCtxPushCurrent_v2(context)) }.map(|()| Current(driver))
    }

    fn enter(&self) -> Result<Current<'_>> {
        Self::push(&self.driver, self.context)
    }

    fn stream(&self, lane: Lane) -> CUstream {
        self.streams[lane as usize]
    }

    /// Runs `enqueue` on the blocking lane, and waits for the device even if it fails.
    fn blocking(&self, enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        let (_current, stream) = (self.enter()?, self.stream(Lane::Blocking));
        let enqueued = enqueue(stream);
        // SAFETY: the stream is ours and its context is current.
        enqueued.and(unsafe { call!(self.driver, cuStreamSynchronize(stream)) })
    }

    /// As sysfs spells it.
    pub fn pci_address(&self) -> Result<String> {
        let mut text = [0u8; 32];
        // SAFETY: the driver writes at most the 31 bytes that it is offered.
        unsafe { call!(self.driver, cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, self.device))? };
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let (_current, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: the context is current, and the outputs are locals.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free as u64)
    }

    /// Zeroed, like host pages.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let (_current, mut address) = (self.enter()?, 0);
        // SAFETY: the context is current, and the output is a local.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, len.max(1))) }
            .map_err(|cause| error!(Device, "cannot allocate {len} bytes of device memory: {cause}"))?;
        let memory = GpuMemory { gpu: self.clone(), address, len };
        // SAFETY: clears the allocation just made.
        self.blocking(|stream| unsafe {
            call!(self.driver, cuMemsetD8Async(address, 0, len.max(1), stream))
        })?;
        Ok(Buffer::from_device(Box::new(memory)))
    }

    /// Page-locks `pages` until the result is dropped, which must happen before they are unmapped.
    pub fn pin(self: &Arc<Self>, pages: &Pages) -> Result<Box<dyn HostPin>> {
        let (_current, start) = (self.enter()?, with_exposed_provenance_mut(pages.address()));
        // SAFETY: the context is current, and the range is mapped.
        unsafe { call!(self.driver, cuMemHostRegister_v2(start, pages.len(), REGISTER_DEVICE_MAP)) }
            .map_err(|cause| error!(Device, "cannot pin {} bytes of host memory: {cause}", pages.len()))?;
        let mut pin = Pin { gpu: self.clone(), address: pages.address(), mapped: 0 };
        // SAFETY: the range has just been registered, and the output is our field.
        unsafe { call!(self.driver, cuMemHostGetDevicePointer_v2(&mut pin.mapped, start, 0))? };
        Ok(Box::new(pin))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let current = self.enter();
        // SAFETY: the handles are ours, and nothing else holds this value, so nothing uses them.
        unsafe {
            for stream in self.streams.into_iter().filter(|stream| !stream.is_null()) {
                (self.driver.cuStreamDestroy_v2)(stream);
            }
            if !self.module.is_null() {
                (self.driver.cuModuleUnload)(self.module);
            }
            drop(current);
            (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device);
        }
    }
}

struct Pin {
    gpu: Arc<Gpu>,
    address: usize,
    mapped: u64,
}

impl HostPin for Pin {
    fn mapped_address(&self) -> usize {
        self.mapped as usize
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _current = self.gpu.enter();
        // SAFETY: registered by `Gpu::pin`. A copy in flight would still hold the buffer.
        unsafe { (self.gpu.driver.cuMemHostUnregister)(with_exposed_provenance_mut(self.address)) };
    }
}

struct GpuMemory {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
}

impl DeviceMemory for GpuMemory {
    fn ordinal(&self) -> usize {
        self.gpu.ordinal
    }

    fn address(&self) -> usize {
        self.address as usize
    }

    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let (to, from) = (out.as_mut_ptr().cast(), self.address + offset as u64);
        // SAFETY: `out` stays borrowed until the copy has ended, and the driver checks the source.
        self.gpu.blocking(|stream| unsafe {
            call!(self.gpu.driver, cuMemcpyDtoHAsync_v2(to, from, out.len(), stream))
        })
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        let _current = self.gpu.enter();
        // SAFETY: allocated by `Gpu::allocate`. Work in flight would still hold a window onto it.
        unsafe { (self.gpu.driver.cuMemFree_v2)(self.address) };
    }
}
