//! An NVIDIA GPU as an [`Accelerator`], through the CUDA driver.

mod context_fence;
mod copy_queue;
pub(crate) mod driver;
mod event;
mod gate;
mod gpu;
mod kernel;
pub(crate) mod memory;
mod poll;
mod probe;

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use context_fence::ContextFence;
use copy_queue::CudaCopyQueue;
use cudarc::driver::sys::CUstream;
use gate::CudaGate;
use gpu::{Gpu, Lane};

use super::{Accelerator, CopyQueue, DeviceGate, DeviceOptions, Fence, GateSpec, Stream, StreamSync};
use crate::checkpoint::Table;
use crate::error::Result;
use crate::memory::{Buffer, Registration};

/// One of the application's CUDA streams.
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

    pub(crate) fn handle(self) -> Stream {
        Stream(self.0)
    }
}

fn raw_stream(stream: Stream) -> CUstream {
    with_exposed_provenance_mut(stream.0)
}

pub(super) struct Cuda(Arc<Gpu>);

impl Cuda {
    pub fn open(ordinal: usize, options: DeviceOptions) -> Result<Self> {
        Gpu::open(ordinal, options.context, options.timeout).map(Self)
    }
}

impl Accelerator for Cuda {
    fn pci_address(&self) -> Result<String> {
        self.0.pci_address()
    }

    fn is_integrated(&self) -> Result<bool> {
        self.0.is_integrated()
    }

    fn free_bytes(&self) -> Result<u64> {
        self.0.free_bytes()
    }

    fn allocate(&self, len: usize) -> Result<Buffer> {
        self.0.allocate_filled(len, 0)
    }

    fn register(&self, memory: &mut [u8]) -> Result<Box<dyn Registration>> {
        self.0.register(memory)
    }

    fn registering_locks(&self) -> Result<bool> {
        // A GPU that uses the host's page tables can follow a page that moves, so its driver does not lock any.
        Ok(!self.0.uses_host_page_tables()?)
    }

    fn copy_queue(
        &self,
        capacity: usize,
        tables: &[Table],
        warnings: &mut Vec<String>,
    ) -> Result<Box<dyn CopyQueue>> {
        Ok(Box::new(CudaCopyQueue::new(&self.0, capacity, tables, warnings)?))
    }

    fn fence(&self, stream: Stream) -> Result<Option<Box<dyn Fence>>> {
        self.0.fence(stream)
    }

    fn fence_all_streams(&self) -> Box<dyn Fence> {
        Box::new(ContextFence::start(&self.0))
    }

    fn sync_with(&self, stream: Stream) -> Result<Option<Box<dyn StreamSync>>> {
        self.0.sync_with(stream)
    }

    fn write_on(&self, stream: Stream, bytes: Vec<u8>, to: &mut Buffer) -> Result<()> {
        self.0.write_on(stream, bytes, to)
    }

    fn gate(&self, spec: GateSpec<'_>) -> Result<Arc<dyn DeviceGate>> {
        Ok(Arc::new(CudaGate::new(&self.0, spec)?))
    }
}
