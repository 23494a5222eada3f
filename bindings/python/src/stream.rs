//! Which CUDA stream a call works in.

use std::ptr::with_exposed_provenance_mut;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use understage::{CudaStream, Device};

use crate::Object;
use crate::error::{require, unknown_device};
use crate::text::quoted;
use crate::torch::TorchCuda;

/// CUDA and DLPack have the same numbers for these two.
const LEGACY_DEFAULT: usize = 1;
const PER_THREAD_DEFAULT: usize = 2;
/// Tells DLPack's exporter that no stream has to wait.
const NO_WAIT: i64 = -1;

pub struct Stream {
    handle: usize,
    /// Keeps the Python object alive, because freeing it may destroy the stream.
    _owner: Option<Py<PyAny>>,
}

impl Stream {
    /// For memory on a GPU: the stream given, else torch's current one, else the default stream.
    /// `what` names the memory.
    pub fn choose(
        py: Python<'_>,
        given: Option<&Object<'_>>,
        device: Device,
        what: &str,
    ) -> PyResult<Option<Self>> {
        let ordinal = match device {
            Device::Cuda(ordinal) => ordinal,
            Device::Host => {
                require!(given.is_none(), "a stream is given, which needs {what} on a GPU");
                return Ok(None);
            }
            other => return Err(unknown_device(other)),
        };
        let object = match given {
            Some(given) => Some(given.clone()),
            None => TorchCuda::in_use(py)?.map(|torch| torch.current_stream(ordinal)).transpose()?,
        };
        let handle = object.as_ref().map_or(Ok(0), handle_of)?;
        Ok(Some(Self { handle, _owner: object.map(Bound::unbind) }))
    }

    pub fn raw(&self) -> CudaStream {
        // SAFETY: a stream object lives as long as this. A bare handle is the caller's to keep.
        unsafe { CudaStream::from_raw(with_exposed_provenance_mut(self.handle)) }
    }

    /// The `stream` of `__dlpack__`, which has no 0.
    pub fn for_dlpack(&self) -> i64 {
        self.handle.max(LEGACY_DEFAULT) as i64
    }

    /// The same for a torch tensor on GPU `ordinal`. torch refuses the per-thread default stream.
    pub fn for_torch(&self, torch: &TorchCuda<'_>, ordinal: usize) -> PyResult<i64> {
        if self.handle != PER_THREAD_DEFAULT {
            return Ok(self.for_dlpack());
        }
        if handle_of(&torch.current_stream(ordinal)?)? == PER_THREAD_DEFAULT {
            return Ok(NO_WAIT);
        }
        // torch makes the legacy default stream wait for the tensor, and CUDA makes ours wait for that stream.
        Ok(LEGACY_DEFAULT as i64)
    }
}

fn handle_of(stream: &Object<'_>) -> PyResult<usize> {
    if let Ok(handle) = stream.extract() {
        return Ok(handle);
    }
    if let Some(protocol) = stream.getattr_opt("__cuda_stream__")? {
        return protocol.call0()?.get_item(1)?.extract();
    }
    // Older releases of torch and CuPy.
    let handle = stream.getattr("cuda_stream").or_else(|_| stream.getattr("ptr"));
    handle.and_then(|handle| handle.extract()).map_err(|_| {
        PyTypeError::new_err(format!("stream is {}, expected a CUDA stream or its handle", quoted(stream)))
    })
}
