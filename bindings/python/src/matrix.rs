//! Decoding quantised matrices.

use std::ops::Range;
use std::sync::OnceLock;

use pyo3::prelude::*;
use understage::{Device, Dtype, QuantisedMatrix};

use crate::array::RowType;
use crate::error::{OrRaise, refusal, require};
use crate::foreign::{Foreign, device_of};
use crate::text::Name;
use crate::{Object, gil, openmp};

/// A thread is not worth waking for fewer values.
const MIN_VALUES_PER_THREAD: usize = 1 << 16;

/// The arguments of `decode_matrix` that describe the matrix, in their order.
#[derive(FromPyObject)]
pub struct Described<'py>(Object<'py>, Object<'py>, Name, Name, [usize; 2], f32, f32);

/// Fills `out`, a BF16 or f32 matrix, with each code times its block's scale. Everything is in host memory.
#[pyfunction]
#[pyo3(signature = (
    codes, scales, *, out, code_encoding, scale_encoding, block, multiplier=1.0, divisor=1.0, threads=1
))]
pub fn decode_matrix<'py>(
    codes: Object<'py>,
    scales: Object<'py>,
    out: &Object<'py>,
    code_encoding: Name,
    scale_encoding: Name,
    block: [usize; 2],
    multiplier: f32,
    divisor: f32,
    threads: u16,
) -> PyResult<()> {
    let matrix = Described(codes, scales, code_encoding, scale_encoding, block, multiplier, divisor);
    decode_stacked(vec![matrix], out, threads)
}

/// The same for matrices that each fill an equal share of `out`'s rows, such as a gate and an up projection.
#[pyfunction(name = "_decode_stacked")]
pub fn decode_stacked(matrices: Vec<Described<'_>>, out: &Object<'_>, threads: u16) -> PyResult<()> {
    let py = out.py();
    let out = Foreign::destination(out, None, "out")?;
    check_layout(&out, "out")?;
    let row_type = out.row_type(None)?;
    require!(row_type != RowType::RAW, "out holds uint8, expected float32 or bfloat16");
    let is_valid = |shape: &[usize; 2]| !shape.contains(&0) && shape[0].is_multiple_of(matrices.len());
    let shape = <[usize; 2]>::try_from(&out.shape[..]).ok().filter(is_valid);
    let [rows, columns] =
        shape.ok_or_else(|| refusal!("out has shape {:?}, expected rows and columns", out.shape))?;

    let borrow = |Described(codes, scales, ..): &Described<'_>| {
        Ok([source(codes, "codes", &out)?, source(scales, "scales", &out)?])
    };
    let sources = matrices.iter().map(borrow).collect::<PyResult<Vec<_>>>()?;
    let mut stack = Stack { matrices: Vec::new(), rows_each: rows / matrices.len(), dtype: row_type.dtype };
    for (described, [codes, scales]) in matrices.iter().zip(&sources) {
        let Described(_, _, code_encoding, scale_encoding, block, multiplier, divisor) = described;
        // SAFETY: both are packed host memory that stays exported, and lies apart from `out`.
        let [codes, scales] = unsafe { [codes.bytes(), scales.bytes()] };
        let matrix = QuantisedMatrix::new([stack.rows_each, columns], code_encoding, codes);
        stack
            .matrices
            .push(matrix.scales(*block, scale_encoding, scales).multiplier(*multiplier).divisor(*divisor));
    }

    let threads = usize::from(threads).min(out.values() / MIN_VALUES_PER_THREAD).max(1);
    let row_bytes = columns * row_type.element.bytes;
    let share_rows = rows.div_ceil(threads);
    // SAFETY: it is writable, packed host memory that stays exported.
    let shares = (0..).step_by(share_rows).zip(unsafe { out.bytes_mut() }.chunks_mut(share_rows * row_bytes));
    let failure = OnceLock::new();
    let work = |(first, out): (usize, &mut [u8])| {
        if let Err(error) = stack.decode(first..first + out.len() / row_bytes, row_bytes, out) {
            failure.get_or_init(|| error);
        }
    };
    gil::released(py, || openmp::for_each(shares, work));
    failure.into_inner().map_or(Ok(()), Err).or_raise()
}

/// Matrices of one shape, each below the one before.
struct Stack<'a> {
    matrices: Vec<QuantisedMatrix<'a>>,
    rows_each: usize,
    dtype: Dtype,
}

impl Stack<'_> {
    fn decode(&self, mut rows: Range<usize>, row_bytes: usize, mut out: &mut [u8]) -> understage::Result<()> {
        while !rows.is_empty() {
            let first = rows.start % self.rows_each;
            let count = rows.len().min(self.rows_each - first);
            let (own, rest) = out.split_at_mut(count * row_bytes);
            self.matrices[rows.start / self.rows_each].decode(first..first + count, self.dtype, own)?;
            rows.start += count;
            out = rest;
        }
        Ok(())
    }
}

fn source(object: &Object<'_>, name: &str, out: &Foreign) -> PyResult<Foreign> {
    Foreign::check_kind(object, name)?;
    require!(device_of(object)? == Some(Device::Host), "{name} is not in host memory");
    let array = Foreign::borrow(object, Device::Host)?;
    check_layout(&array, name)?;
    require!(!array.overlaps(out), "{name} overlaps out");
    Ok(array)
}

fn check_layout(array: &Foreign, name: &str) -> PyResult<()> {
    require!(array.device == Device::Host, "{name} is not in host memory");
    require!(array.is_packed_from(0), "{name} has gaps or is transposed, expected packed rows");
    Ok(())
}
