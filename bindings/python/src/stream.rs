//! Which CUDA stream a call works in.

use std::ptr::with_exposed_provenance_mut;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use understage::{CudaStream, Device};

use crate::Object;
use crate::error::require;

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
        let Device::Cuda(ordinal) = device else {
            require!(given.is_none(), "a stream is given, which needs {what} on a GPU");
            return Ok(None);
        };
        let object = match given {
            Some(given) => Some(given.clone().unbind()),
            None => current_in_torch(py, ordinal)?,
        };
        let handle = object.as_ref().map_or(Ok(0), |object| handle_of(object.bind(py)))?;
        Ok(Some(Self { handle, _owner: object }))
    }

    pub fn raw(&self) -> CudaStream {
        // SAFETY: a stream object lives as long as this. A bare handle is the caller's to keep.
        unsafe { CudaStream::from_raw(with_exposed_provenance_mut(self.handle)) }
    }

    /// DLPack calls the default stream 1.
    pub fn for_dlpack(&self) -> usize {
        self.handle.max(1)
    }
}

/// torch's current stream, if torch is using CUDA. This never imports torch, nor starts its CUDA.
fn current_in_torch(py: Python<'_>, ordinal: usize) -> PyResult<Option<Py<PyAny>>> {
    let cuda = py.import("sys")?.getattr("modules")?.call_method1("get", ("torch.cuda",))?;
    if cuda.is_none() || !cuda.call_method0("is_initialized")?.is_truthy()? {
        return Ok(None);
    }
    Ok(Some(cuda.call_method1("current_stream", (ordinal,))?.unbind()))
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
        PyTypeError::new_err(format!("stream is {stream:?}, expected a CUDA stream or its handle"))
    })
}
