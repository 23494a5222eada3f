//! Memory on a CUDA device, and host memory that is registered with it.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUstream;

use super::driver::call;
use super::{Gpu, raw_stream};
use crate::config::Device;
use crate::device::Stream;
use crate::error::{Result, error};
use crate::memory::{Buffer, DeviceMemory, Registration};

const REGISTER_DEVICE_MAP: u32 = 2;

/// The device memory that all engines in this process have allocated and not freed.
pub(crate) static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);

impl Gpu {
    pub fn allocate_filled(self: &Arc<Self>, len: usize, byte: u8) -> Result<Buffer> {
        let _current = self.enter()?;
        let mut address = 0;
        // SAFETY: the context is current, and the output is a local.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, len.max(1))) }
            .map_err(|cause| error!(Device, "cannot allocate {len} bytes of device memory: {cause}"))?;
        ALLOCATED_BYTES.fetch_add(len, Relaxed);
        let memory = GpuMemory { gpu: self.clone(), address, len };
        // SAFETY: fills the allocation just made.
        self.blocking(|stream| unsafe {
            call!(self.driver, cuMemsetD8Async(address, byte, len.max(1), stream))
        })?;
        Ok(Buffer::from_device(Box::new(memory)))
    }

    /// Lets the GPU use `memory` until the result is dropped, which must happen before it is freed.
    pub fn register(self: &Arc<Self>, memory: &mut [u8]) -> Result<Box<dyn Registration>> {
        let _current = self.enter()?;
        let len = memory.len();
        let start = memory.as_mut_ptr().cast();
        // SAFETY: the context is current, and the range is mapped.
        unsafe { call!(self.driver, cuMemHostRegister_v2(start, len, REGISTER_DEVICE_MAP)) }
            .map_err(|cause| error!(Device, "cannot register {len} bytes of host memory: {cause}"))?;
        let mut registered = Registered { gpu: self.clone(), address: start.expose_provenance(), mapped: 0 };
        // SAFETY: the range has just been registered, and the output is our field.
        unsafe { call!(self.driver, cuMemHostGetDevicePointer_v2(&mut registered.mapped, start, 0))? };
        Ok(Box::new(registered))
    }

    /// Enqueues a copy of a few bytes on a stream of the application's. They are not registered, so the
    /// driver has taken its own copy of them when this returns.
    pub fn write_on(&self, stream: Stream, from: Vec<u8>, to: &mut Buffer) -> Result<()> {
        let _current = self.enter()?;
        self.refuse_capture(stream, "an acquire on a stream")?;
        if from.is_empty() {
            return Ok(());
        }
        // SAFETY: the context is current. The application vouches for the stream, and freeing the destination
        // waits for the device.
        unsafe { self.copy(&from, to, raw_stream(stream)) }
    }

    /// # Safety
    /// The context is current, and both ends are kept untouched until the stream has passed the copy.
    pub(super) unsafe fn copy(&self, from: &[u8], to: &mut Buffer, stream: CUstream) -> Result<()> {
        assert!(from.len() <= to.len(), "a copy fits its destination");
        // SAFETY: the bounds hold, and the caller keeps both ends.
        unsafe {
            call!(
                self.driver,
                cuMemcpyHtoDAsync_v2(to.address() as u64, from.as_ptr().cast(), from.len(), stream)
            )
        }
    }
}

struct Registered {
    gpu: Arc<Gpu>,
    address: usize,
    mapped: u64,
}

impl Registration for Registered {
    fn mapped_address(&self) -> usize {
        self.mapped as usize
    }

    fn must_leak(&self) -> bool {
        self.gpu.must_leak()
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let Ok(_current) = self.gpu.enter() else { return };
        // SAFETY: registered by `Gpu::register`. A copy in flight would still hold the buffer.
        unsafe { (self.gpu.driver.cuMemHostUnregister)(with_exposed_provenance_mut(self.address)) };
    }
}

struct GpuMemory {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
}

impl DeviceMemory for GpuMemory {
    fn device(&self) -> Device {
        Device::Cuda(self.gpu.ordinal)
    }

    fn address(&self) -> usize {
        self.address as usize
    }

    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let to = out.as_mut_ptr().cast();
        let from = self.address + offset as u64;
        // SAFETY: `out` stays borrowed until the copy has ended, and the driver checks the source.
        self.gpu.blocking(|stream| unsafe {
            call!(self.gpu.driver, cuMemcpyDtoHAsync_v2(to, from, out.len(), stream))
        })
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        if self.gpu.must_leak() {
            return;
        }
        let Ok(_current) = self.gpu.enter() else { return };
        // SAFETY: allocated by `Gpu::allocate_filled`. Work in flight would still hold a window onto it.
        if unsafe { call!(self.gpu.driver, cuMemFree_v2(self.address)) }.is_ok() {
            ALLOCATED_BYTES.fetch_sub(self.len, Relaxed);
        }
    }
}
