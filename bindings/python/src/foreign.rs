//! The caller's arrays and tensors, borrowed through DLPack.

use dlpark::ffi::{DLDataType, DLDataTypeCode};
use dlpark::{AllocationDeleter, DlpackFlags};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use understage::{Buffer, Device, Dtype};

use crate::Object;
use crate::array::Element;
use crate::error::{refusal, require};
use crate::stream::Stream;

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
    _hold: AllocationDeleter,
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

impl Foreign {
    pub fn borrow(object: &Object<'_>, device: Device, stream: Option<Stream>) -> PyResult<Self> {
        let options = PyDict::new(object.py());
        if let Some(stream) = &stream {
            options.set_item("stream", stream.for_dlpack())?;
        }
        options.set_item("max_version", (1, 0))?;
        let capsule = object.call_method("__dlpack__", (), Some(&options)).or_else(|cause| {
            if !cause.is_instance_of::<PyTypeError>(object.py()) {
                return Err(cause);
            }
            options.del_item("max_version")?;
            object.call_method("__dlpack__", (), Some(&options))
        })?;
        let imported = dlpark::python::from_dlpack(capsule.as_borrowed(), None, None)?;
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
            _hold: imported.into_deleter(),
        })
    }

    /// Borrows the argument called `name`, to write to it.
    pub fn destination(object: &Object<'_>, stream: Option<&Object<'_>>, name: &str) -> PyResult<Self> {
        if !object.hasattr("__dlpack__")? {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!("{name} is a {kind}, expected an array or a tensor")));
        }
        let device =
            device_of(object)?.ok_or_else(|| refusal!("{name} is neither on the host nor on CUDA"))?;
        let stream = Stream::choose(object.py(), stream, device, name)?;
        // NumPy does not export the bfloat16 of ml_dtypes.
        let is_numpy_bf16 =
            object.hasattr("__array_interface__")? && object.getattr("dtype")?.str()? == "bfloat16";
        let object = if is_numpy_bf16 { &object.call_method1("view", ("uint16",))? } else { object };
        let borrowed = Self::borrow(object, device, stream)?;
        require!(!borrowed.is_read_only, "{name} is read-only");
        Ok(borrowed)
    }

    pub fn values(&self) -> usize {
        self.shape.iter().product()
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
    pub fn row_dtype(&self, wanted: Option<Dtype>) -> PyResult<Dtype> {
        const BF16_BITS: DLDataType = DLDataType::scalar(DLDataTypeCode(1), 16);
        let holds = |dtype: &Dtype| {
            self.dtype.matches(Element::of(*dtype).dlpack())
                || (*dtype == Dtype::Bf16 && self.dtype.matches(BF16_BITS))
        };
        let found = [Dtype::F32, Dtype::Bf16, Dtype::Raw].into_iter().find(holds).ok_or_else(|| {
            refusal!("out has another type than float32, bfloat16 (or uint16 for its bits) and uint8")
        })?;
        let name = Element::of(found).name;
        let expected = Element::of(wanted.unwrap_or(found)).name;
        require!(name == expected, "out holds {name}, expected {expected}");
        Ok(found)
    }

    /// Checks that it holds `lines` lines of `line_values` each, with gaps only between the lines. Returns
    /// the bytes from the start of one line to the next.
    pub fn line_stride(&self, lines: usize, line_values: usize, name: &str) -> PyResult<usize> {
        let shape = &self.shape;
        let strides = &self.strides;
        require!(
            self.values() == lines * line_values,
            "{name} has shape {shape:?}, expected {lines} x {line_values} values"
        );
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
