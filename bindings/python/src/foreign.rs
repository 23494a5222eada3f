//! The caller's arrays and tensors, borrowed through DLPack.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use dlpark::ffi::{DLDataType, DLDataTypeCode};
use dlpark::{AllocationDeleter, DlpackFlags};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use understage::{Buffer, Device};

use crate::Object;
use crate::array::{Array, RowType, product};
use crate::error::{refusal, require, unless_refused};
use crate::kind::Kind;
use crate::stream::Stream;
use crate::torch::TorchCuda;

/// A borrowed array or tensor. Its memory stays allocated for as long as this lives.
pub struct Foreign {
    pub address: usize,
    pub device: Device,
    pub dtype: DLDataType,
    pub shape: Vec<usize>,
    /// Counted in values, not in bytes.
    strides: Vec<i64>,
    is_read_only: bool,
    /// On a GPU, the stream in which the memory is ready.
    pub stream: Option<Stream>,
    /// `None` for an array of our own.
    _hold: Option<AllocationDeleter>,
}

/// Where the memory of a DLPack object is, or `None` for a kind of device that we cannot reach.
pub fn device_of(object: &Object<'_>) -> PyResult<Option<Device>> {
    const CPU: u32 = 1;
    const CUDA: u32 = 2;
    const CUDA_HOST: u32 = 3;
    Ok(match object.call_method0("__dlpack_device__")?.extract()? {
        (CPU | CUDA_HOST, _) => Some(Device::Host),
        (CUDA, ordinal) => Some(Device::Cuda(ordinal)),
        _ => None,
    })
}

/// Asks for an object's capsule. Its memory is then ready for work on `stream`.
fn export<'py>(object: &Object<'py>, stream: Option<i64>) -> PyResult<Object<'py>> {
    let py = object.py();
    let options = PyDict::new(py);
    if let Some(stream) = stream {
        options.set_item("stream", stream)?;
    }
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    object.call_method(intern!(py, "__dlpack__"), (), Some(&options)).or_else(|cause| {
        if !cause.is_instance_of::<PyTypeError>(py) {
            return Err(cause);
        }
        options.del_item("max_version")?;
        object.call_method("__dlpack__", (), Some(&options))
    })
}

fn export_on<'py>(object: &Object<'py>, device: Device, stream: &Stream) -> PyResult<Object<'py>> {
    if let Device::Cuda(ordinal) = device
        && let Some(torch) = TorchCuda::of_tensor(object)?
    {
        let stream = stream.for_torch(&torch, ordinal)?;
        // torch exports only the tensors of the thread's current GPU.
        return torch.on_device(ordinal, || export(object, Some(stream)));
    }
    export(object, Some(stream.for_dlpack()))
}

impl Foreign {
    /// For memory that no stream is working on.
    pub fn borrow(object: &Object<'_>, device: Device) -> PyResult<Self> {
        Self::import(&export(object, None)?, device, None)
    }

    /// Borrows a NumPy array, or a torch tensor on the host, without running any Python code. It is `None` for
    /// anything else, and for one that cannot be exported as it is.
    pub fn borrow_quickly(object: &Object<'_>) -> PyResult<Option<Self>> {
        let py = object.py();
        // This route leaves out the checks of torch's `__dlpack__`.
        let is_plain_tensor = || {
            let is_plain = object.getattr(intern!(py, "is_cpu"))?.is_truthy()?
                && !object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
                && !object.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
            PyResult::Ok(is_plain)
        };
        match Kind::of(object)? {
            Kind::NumPy => unless_refused(py, Self::borrow(object, Device::Host)),
            Kind::Torch if unless_refused(py, is_plain_tensor())? == Some(true) => {
                unless_refused(py, Self::import(object, Device::Host, None))
            }
            _ => Ok(None),
        }
    }

    /// Describes an array of our own. The caller keeps that for as long as this.
    pub fn of_array(array: &Array) -> Self {
        let mut strides = vec![1; array.shape.len()];
        for dimension in (1..strides.len()).rev() {
            strides[dimension - 1] = strides[dimension] * array.shape[dimension] as i64;
        }
        Self {
            address: array.address,
            device: array.device,
            dtype: array.element.dlpack(),
            shape: array.shape.clone(),
            strides,
            is_read_only: array.is_read_only,
            stream: None,
            _hold: None,
        }
    }

    /// `source` is a capsule, or an object that gives one.
    fn import(source: &Object<'_>, device: Device, stream: Option<Stream>) -> PyResult<Self> {
        let imported = dlpark::python::from_dlpack(source.as_borrowed(), None, None)?;
        let invalid = |cause| PyBufferError::new_err(format!("invalid DLPack tensor: {cause}"));
        let tensor = imported.validate().map_err(invalid)?;
        Ok(Self {
            address: tensor.data_ptr().expose_provenance() + tensor.byte_offset() as usize,
            device,
            dtype: tensor.dtype(),
            shape: tensor.shape().iter().map(|&len| len as usize).collect(),
            strides: tensor.strides_or_compact().map_err(invalid)?.into_owned(),
            is_read_only: imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED),
            stream,
            _hold: Some(imported.into_deleter()),
        })
    }

    pub fn check_kind(object: &Object<'_>, name: &str) -> PyResult<()> {
        if !object.hasattr("__dlpack__")? {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!("{name} is a {kind}, expected an array or a tensor")));
        }
        Ok(())
    }

    /// Borrows the argument called `name`, to write to it.
    pub fn destination(object: &Object<'_>, stream: Option<&Object<'_>>, name: &str) -> PyResult<Self> {
        if stream.is_none()
            && let Some(borrowed) = Self::borrow_quickly(object)?.filter(|array| !array.is_read_only)
        {
            return Ok(borrowed);
        }
        Self::check_kind(object, name)?;
        let device =
            device_of(object)?.ok_or_else(|| refusal!("{name} is neither on the host nor on CUDA"))?;
        let stream = Stream::choose(object.py(), stream, device, name)?;
        // NumPy does not export the bfloat16 of ml_dtypes.
        let is_numpy_bf16 = (Kind::of(object)? == Kind::NumPy || object.hasattr("__array_interface__")?)
            && object.getattr("dtype")?.getattr("type")?.getattr("__name__")?.eq("bfloat16")?;
        let object = if is_numpy_bf16 { &object.call_method1("view", ("uint16",))? } else { object };
        let borrowed = match stream {
            Some(stream) => Self::import(&export_on(object, device, &stream)?, device, Some(stream))?,
            None => Self::borrow(object, device)?,
        };
        require!(!borrowed.is_read_only, "{name} is read-only");
        Ok(borrowed)
    }

    pub fn values(&self) -> usize {
        product(&self.shape)
    }

    /// The addresses of a packed array's bytes.
    fn span(&self) -> Range<usize> {
        self.address..self.address + self.values() * self.dtype.element_size()
    }

    /// Both are packed.
    pub fn overlaps(&self, other: &Self) -> bool {
        let [own, theirs] = [self.span(), other.span()];
        self.device == other.device && own.start.max(theirs.start) < own.end.min(theirs.end)
    }

    /// # Safety
    /// It is packed and on the host, and nothing writes to it meanwhile.
    pub unsafe fn bytes(&self) -> &[u8] {
        match self.span().len() {
            0 => &[],
            // SAFETY: the exporter vouches for the memory.
            len => unsafe { std::slice::from_raw_parts(with_exposed_provenance(self.address), len) },
        }
    }

    /// # Safety
    /// It is a destination that is packed, on the host and not empty. Nothing else uses it meanwhile.
    #[allow(clippy::mut_from_ref, reason = "the memory is the exporter's, and no part of this")]
    pub unsafe fn bytes_mut(&self) -> &mut [u8] {
        // SAFETY: the exporter vouches for the memory.
        unsafe {
            std::slice::from_raw_parts_mut(with_exposed_provenance_mut(self.address), self.span().len())
        }
    }

    /// Whether the dimensions from `first` on have no gaps.
    pub fn is_packed_from(&self, first: usize) -> bool {
        let mut step = 1;
        let mut dimensions = self.shape.iter().zip(&self.strides).skip(first).rev();
        self.values() == 0
            || dimensions.all(|(&len, &stride)| {
                let follows = len == 1 || stride == step;
                step *= len as i64;
                follows
            })
    }

    /// The type of rows that this array can hold. If `wanted` is given, it must be that type.
    pub fn row_type(&self, wanted: Option<RowType>) -> PyResult<RowType> {
        const BF16_BITS: DLDataType = DLDataType::scalar(DLDataTypeCode(1), 16);
        let holds = |row_type: &RowType| {
            self.dtype.matches(row_type.element.dlpack())
                || (*row_type == RowType::BF16 && self.dtype.matches(BF16_BITS))
        };
        let found = [RowType::F32, RowType::BF16, RowType::RAW].into_iter().find(holds).ok_or_else(|| {
            refusal!("out has another type than float32, bfloat16 (or uint16 for its bits) and uint8")
        })?;
        let name = found.element.name;
        let expected = wanted.unwrap_or(found).element.name;
        require!(name == expected, "out holds {name}, expected {expected}");
        Ok(found)
    }

    /// Refuses an array that is too small, before the request's ids are converted.
    pub fn check_room(&self, lines: usize, line_values: usize, name: &str) -> PyResult<()> {
        if self.values() < lines.saturating_mul(line_values) {
            return Err(self.wrong_size(lines, line_values, name));
        }
        Ok(())
    }

    fn wrong_size(&self, lines: usize, line_values: usize, name: &str) -> PyErr {
        refusal!("{name} has shape {:?}, expected {lines} x {line_values} values", self.shape)
    }

    /// Checks that it holds `lines` lines of `line_values` each, with gaps only between the lines. Returns
    /// the bytes from the start of one line to the next.
    pub fn line_stride(&self, lines: usize, line_values: usize, name: &str) -> PyResult<usize> {
        let shape = &self.shape;
        let strides = &self.strides;
        if self.values() != lines.saturating_mul(line_values) {
            return Err(self.wrong_size(lines, line_values, name));
        }
        let is_packed = self.is_packed_from(0);
        require!(
            is_packed || (shape[0] == lines && self.is_packed_from(1) && strides[0] >= line_values as i64),
            "{name} has shape {shape:?} and strides {strides:?}, expected gaps only between its {lines} lines"
        );
        Ok(if is_packed { line_values } else { strides[0] as usize } * self.dtype.element_size())
    }

    /// A buffer from its first value to its last. [`Self::line_stride`] must have accepted its layout.
    ///
    /// # Safety
    /// This must live for as long as the engine has the buffer.
    pub unsafe fn buffer(&self) -> Buffer {
        if self.values() == 0 {
            return Vec::new().into();
        }
        let dimensions = self.shape.iter().zip(&self.strides);
        let last: usize = dimensions.map(|(&len, &stride)| (len - 1) * stride as usize).sum();
        let len = last + 1;
        // SAFETY: the exporter vouches for the memory, and the caller keeps the export.
        unsafe { Buffer::from_raw_parts(self.address, len * self.dtype.element_size(), self.device) }
    }
}
