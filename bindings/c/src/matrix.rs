//! Decoding a quantised matrix.

use std::ffi::{c_char, c_void};

use understage::QuantisedMatrix;

use crate::pointer::{array, array_mut, text};
use crate::request;
use crate::status::{guard, understage_status};
use crate::tagged::{read, tagged};

/// A matrix of codes in host memory, such as a leased plane. Each block of rows and columns has a scale. A value
/// is its code times its scale, computed in f32.
#[repr(C)]
pub struct understage_matrix {
    pub struct_size: usize,
    pub rows: usize,
    pub columns: usize,
    /// "e4m3", "e2m1", "i8", or "offset8" or "offset4" for unsigned codes less 128 or 8. In a byte of two codes,
    /// the low half comes first.
    pub code_encoding: *const c_char,
    /// Each row has an equal share of these, and may end in padding.
    pub codes: *const c_void,
    pub code_bytes: usize,
    /// The last blocks may be partial.
    pub block_rows: usize,
    pub block_columns: usize,
    /// "f32", "bf16", "f16", "e4m3" or "e8m0".
    pub scale_encoding: *const c_char,
    /// One for each block, row after row.
    pub scales: *const c_void,
    pub scale_bytes: usize,
    /// Each scale is first multiplied by this, and then divided by `divisor`. For either, 0 is none.
    pub multiplier: f32,
    pub divisor: f32,
}

tagged!(understage_matrix, divisor);

/// Writes the rows from `first_row` to before `end_row` as UNDERSTAGE_BF16 or UNDERSTAGE_F32. `out` has exactly
/// the room for them. It runs on the calling thread, so give other rows to other threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_decode_matrix(
    matrix: *const understage_matrix,
    first_row: usize,
    end_row: usize,
    dtype: u32,
    out: *mut c_void,
    out_bytes: usize,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let from = read(matrix, "matrix")?;
        let or_one = |factor: f32| if factor == 0.0 { 1.0 } else { factor };
        let codes = array(from.codes.cast(), from.code_bytes, "codes")?;
        let scales = array(from.scales.cast(), from.scale_bytes, "scales")?;
        let block = [from.block_rows, from.block_columns];
        QuantisedMatrix::new([from.rows, from.columns], text(from.code_encoding, "code_encoding")?, codes)
            .scales(block, text(from.scale_encoding, "scale_encoding")?, scales)
            .multiplier(or_one(from.multiplier))
            .divisor(or_one(from.divisor))
            .decode(first_row..end_row, request::dtype(dtype)?, array_mut(out.cast(), out_bytes, "out")?)?;
        Ok(())
    })
}
