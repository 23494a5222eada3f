//! Our memory, offered to others through DLPack.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice};
use dlpark::metadata::Dynamic;
use dlpark::python::{ExportAbi, ExportRequest};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use understage::{Device, Dtype, Plane, Table};

use crate::Object;
use crate::error::unknown_device;

/// A type of value, under NumPy's name for it.
#[derive(Clone, Copy, PartialEq)]
pub struct Element {
    pub name: &'static str,
    code: u8,
    pub bytes: usize,
}

impl Element {
    pub const INT32: Self = Self::new("int32", 0, 4);
    pub const INT64: Self = Self::new("int64", 0, 8);
    const UINT8: Self = Self::new("uint8", 1, 1);
    const FLOAT32: Self = Self::new("float32", 2, 4);
    const BFLOAT16: Self = Self::new("bfloat16", 4, 2);

    /// `code` is DLPack's type code.
    const fn new(name: &'static str, code: u8, bytes: usize) -> Self {
        Self { name, code, bytes }
    }

    fn stored_as(encoding: &str) -> Option<Self> {
        Some(match encoding {
            "BF16" => Self::BFLOAT16,
            "F32" => Self::FLOAT32,
            "F16" => Self::new("float16", 2, 2),
            "F8_E4M3" => Self::new("float8_e4m3fn", 10, 1),
            "I8" => Self::new("int8", 0, 1),
            _ => return None,
        })
    }

    pub fn dlpack(self) -> DLDataType {
        DLDataType::scalar(DLDataTypeCode(self.code), 8 * self.bytes as u8)
    }

    /// The type and shape in which one expert's plane is shown: as values or, if its type has no DLPack form,
    /// as rows of bytes.
    pub fn with_shape_of(plane: &Plane) -> (Self, Vec<usize>) {
        let mut shape: Vec<usize> = plane.shape().iter().map(|&len| len as usize).collect();
        let fits = |element: &Self| shape.iter().product::<usize>() * element.bytes == plane.bytes();
        if let Some(element) = Self::stored_as(plane.encoding()).filter(fits) {
            return (element, shape);
        }
        shape.pop();
        let rows = shape.iter().product::<usize>();
        if rows == 0 || !plane.bytes().is_multiple_of(rows) {
            return (Self::UINT8, vec![plane.bytes()]);
        }
        shape.push(plane.bytes() / rows);
        (Self::UINT8, shape)
    }
}

/// The form in which rows are served, and the type of their values.
#[derive(Clone, Copy, PartialEq)]
pub struct RowType {
    pub dtype: Dtype,
    pub element: Element,
}

impl RowType {
    pub const F32: Self = Self { dtype: Dtype::F32, element: Element::FLOAT32 };
    pub const BF16: Self = Self { dtype: Dtype::Bf16, element: Element::BFLOAT16 };
    pub const RAW: Self = Self { dtype: Dtype::Raw, element: Element::UINT8 };

    /// The values in one of the table's rows.
    pub fn width(self, table: &Table) -> usize {
        table.row_bytes(self.dtype) / self.element.bytes
    }
}

/// A packed array in host or CUDA memory. Take it with `from_dlpack`, or with `numpy.asarray`.
#[pyclass(frozen, module = "understage")]
#[derive(Clone)]
pub struct Array {
    /// Keeps the memory allocated. Any thread may drop it, with or without the GIL.
    pub owner: Arc<dyn Send + Sync>,
    #[pyo3(get)]
    pub address: usize,
    pub device: Device,
    pub element: Element,
    pub shape: Vec<usize>,
    pub is_read_only: bool,
}

impl Array {
    fn dlpack_device(&self) -> PyResult<DLDevice> {
        match self.device {
            Device::Host => Ok(DLDevice::CPU),
            Device::Cuda(ordinal) => Ok(DLDevice::cuda(ordinal as i32)),
            other => Err(unknown_device(other)),
        }
    }

    fn export<M: ManagedTensorBase>(&self, flags: DlpackFlags) -> PyResult<Managed<M>> {
        let refuse = |cause: &dyn std::fmt::Display| PyBufferError::new_err(cause.to_string());
        let shape: Vec<i64> = self.shape.iter().map(|&len| len as i64).collect();
        let mut tensor = Dynamic::compact(shape)
            .initialize_as::<M>(Box::new(self.owner.clone()))
            .map_err(|cause| refuse(&cause))?;
        tensor.set_data(with_exposed_provenance_mut(self.address));
        tensor.set_dtype(self.element.dlpack()).set_device(self.dlpack_device()?);
        if !flags.is_empty() {
            tensor.set_flags(flags).map_err(|cause| refuse(&cause))?;
        }
        // SAFETY: the shape and type describe the memory, and the tensor holds its owner.
        Ok(unsafe { tensor.finish() })
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.element.name
    }

    #[getter]
    fn device(&self) -> String {
        self.device.to_string()
    }

    #[getter]
    pub fn nbytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.element.bytes
    }

    /// The same memory as uint8, for libraries that lack its type.
    fn as_bytes(&self) -> Self {
        let mut shape = self.shape.clone();
        let last = shape.pop().unwrap_or(1);
        shape.push(last * self.element.bytes);
        Self { element: Element::UINT8, shape, ..self.clone() }
    }

    /// No stream has to wait: an array is handed out only when its writes have finished.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Object<'py>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = ExportRequest::parse(stream, max_version, dl_device, copy)?;
        let mut flags = DlpackFlags::empty();
        flags.set(DlpackFlags::READ_ONLY, self.is_read_only && request.abi() == ExportAbi::Versioned);
        request.export_zero_copy(
            py,
            self.dlpack_device()?,
            flags,
            || self.export(flags),
            || self.export(flags),
        )
    }

    fn __dlpack_device__(&self) -> PyResult<(u32, i32)> {
        let device = self.dlpack_device()?;
        Ok((device.device_type.0, device.device_id))
    }

    /// NumPy's `from_dlpack` refuses the types of `ml_dtypes`, such as bfloat16. So this exports bytes, and
    /// views them as the right type.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Object<'py>>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        if self.device != Device::Host {
            return Err(PyBufferError::new_err(format!("this array is on {}, not on the host", self.device)));
        }
        let numpy = py.import("numpy")?;
        let name = self.element.name;
        let element = numpy.getattr(name).or_else(|_| py.import("ml_dtypes")?.getattr(name))?;
        let view = numpy.call_method1("from_dlpack", (self.as_bytes(),))?.call_method1("view", (element,))?;
        let view = view.call_method1("reshape", (self.shape(py)?,))?;
        numpy.call_method1(if copy == Some(true) { "array" } else { "asarray" }, (view, dtype))
    }

    fn __repr__(&self) -> String {
        format!("<understage.Array {:?} of {} on {}>", self.shape, self.element.name, self.device)
    }
}

/// It saturates, so that a size which cannot be is refused like any other that is too large.
pub fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &len| product.saturating_mul(len))
}
