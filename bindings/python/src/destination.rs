//! Where a request's rows go.

use std::sync::Arc;

use pyo3::prelude::*;
use understage::{Buffer, Device, Engine};

use crate::array::{Array, Element, product};
use crate::error::OrRaise;
use crate::foreign::Foreign;
use crate::gil;
use crate::integers::reserve;
use crate::shared::Core;

/// A result of up to this many bytes on the host comes from the heap, which is faster than mapping pages and touching
/// each for the first time. A larger one gets huge pages.
const FEW_BYTES: usize = 4 << 20;
/// Some libraries copy an array that is aligned less well.
const RESULT_ALIGNMENT: usize = 256;

/// The caller's `out`, or a new array.
pub struct Destination {
    pub result: Py<PyAny>,
    pub memory: Foreign,
}

pub fn allocate(py: Python<'_>, engine: &Engine, len: usize) -> PyResult<Buffer> {
    if len <= FEW_BYTES && engine.device() == Device::Host {
        let mut bytes = Vec::new();
        reserve(&mut bytes, len + RESULT_ALIGNMENT, "the result")?;
        bytes.resize(len + RESULT_ALIGNMENT, 0);
        return Ok(bytes.into());
    }
    gil::released(py, || engine.buffer(len.max(1))).or_raise()
}

impl Destination {
    /// An array in `buffer`, if that is large enough.
    pub fn new(
        py: Python<'_>,
        engine: &Core,
        buffer: Buffer,
        shape: Vec<usize>,
        element: Element,
    ) -> PyResult<Self> {
        let len = product(&shape).saturating_mul(element.bytes);
        // Lengths do not tell all of an array of lists, or of a list that changed meanwhile.
        let start = |buffer: &Buffer| buffer.address().next_multiple_of(RESULT_ALIGNMENT);
        let room = (buffer.address() + buffer.len()).saturating_sub(start(&buffer));
        let buffer =
            if room < len { allocate(py, engine, len.saturating_add(RESULT_ALIGNMENT))? } else { buffer };
        let address = start(&buffer);
        let device = engine.device();
        // A forked child may free host memory, but must not call a device's driver.
        let owner: Arc<dyn Send + Sync> =
            if device == Device::Host { Arc::new(buffer) } else { Arc::new(engine.sibling(buffer)) };
        let array = Array { owner, address, device, element, shape, is_read_only: false };
        // Without a stream, the completion comes after the last write has finished.
        Ok(Self { memory: Foreign::of_array(&array), result: Py::new(py, array)?.into_any() })
    }
}
