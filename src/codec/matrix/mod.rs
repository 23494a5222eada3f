//! A quantised weight matrix, such as an expert's plane with its scales, to values.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod look_up;
#[cfg(target_arch = "x86_64")]
mod multiply;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod palette;
mod portable;

use std::ops::Range;

use super::{DecoderKind, Dtype, Isa};
use crate::error::{Result, ensure, error};

/// A matrix of codes, in which each block of rows and columns has a scale. It borrows host memory, such as the
/// planes of a leased expert.
///
/// A value is its code times its scale, computed in f32. As BF16, that product is rounded to nearest-even.
///
/// ```
/// use understage::{Dtype, QuantisedMatrix};
///
/// # fn main() -> understage::Result<()> {
/// // The codes 1, 2, 3 and 7 mean 0.5, 1, 1.5 and 6. The scale 128 means 2.
/// let matrix = QuantisedMatrix::new([1, 4], "e2m1", &[0x21, 0x73]).scales([1, 32], "e8m0", &[128]);
/// let mut out = [0; 16];
/// matrix.decode(0..1, Dtype::F32, &mut out)?;
/// assert_eq!(out, *[1f32, 2.0, 3.0, 12.0].map(f32::to_le_bytes).as_flattened());
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct QuantisedMatrix<'a> {
    shape: [usize; 2],
    code_encoding: &'a str,
    codes: &'a [u8],
    block: [usize; 2],
    scale_encoding: &'a str,
    scales: &'a [u8],
    multiplier: f32,
    divisor: f32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum CodeType {
    E4m3,
    E2m1,
    I8,
    Offset8,
    Offset4,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum ScaleType {
    F32,
    Bf16,
    F16,
    E4m3,
    E8m0,
}

const CODE_TYPES: [(&str, CodeType); 5] = [
    ("e4m3", CodeType::E4m3),
    ("e2m1", CodeType::E2m1),
    ("i8", CodeType::I8),
    ("offset8", CodeType::Offset8),
    ("offset4", CodeType::Offset4),
];
const SCALE_TYPES: [(&str, ScaleType); 5] = [
    ("f32", ScaleType::F32),
    ("bf16", ScaleType::Bf16),
    ("f16", ScaleType::F16),
    ("e4m3", ScaleType::E4m3),
    ("e8m0", ScaleType::E8m0),
];

impl CodeType {
    fn per_byte(self) -> usize {
        if matches!(self, Self::E2m1 | Self::Offset4) { 2 } else { 1 }
    }
}

impl ScaleType {
    fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::E4m3 | Self::E8m0 => 1,
        }
    }
}

/// A matrix whose sizes agree with each other.
struct Checked<'a> {
    matrix: QuantisedMatrix<'a>,
    code_type: CodeType,
    scale_type: ScaleType,
    columns: usize,
    /// It is no more than `columns`.
    block_columns: usize,
    /// The bytes from one row's codes to the next row's.
    code_stride: usize,
    /// The same for a row of blocks' scales.
    scale_stride: usize,
}

impl<'a> QuantisedMatrix<'a> {
    /// `shape` is rows and columns of values. Each row has an equal share of `codes`, and may end in padding.
    ///
    /// | `encoding` | A code |
    /// |---|---|
    /// | `e4m3` | FP8 |
    /// | `e2m1` | FP4. The low half of a byte comes first. |
    /// | `i8` | A signed byte |
    /// | `offset8` | A byte, less 128 |
    /// | `offset4` | Half a byte, less 8. The low half comes first. |
    pub fn new(shape: [usize; 2], encoding: &'a str, codes: &'a [u8]) -> Self {
        const ONE: &[u8] = &1f32.to_le_bytes();
        Self {
            shape,
            code_encoding: encoding,
            codes,
            block: shape,
            scale_encoding: "f32",
            scales: ONE,
            multiplier: 1.0,
            divisor: 1.0,
        }
    }

    /// One scale for each `block` of rows and columns, row after row. The last blocks may be partial. `encoding` is
    /// `f32`, `bf16`, `f16`, `e4m3` or `e8m0`. Without scales, the values are the codes'.
    pub fn scales(self, block: [usize; 2], encoding: &'a str, scales: &'a [u8]) -> Self {
        Self { block, scale_encoding: encoding, scales, ..self }
    }

    /// Multiplies each scale first, as NVFP4's `weight_scale_2` does.
    pub fn multiplier(self, multiplier: f32) -> Self {
        Self { multiplier, ..self }
    }

    /// Divides each scale after that, as compressed-tensors' `weight_global_scale` does.
    pub fn divisor(self, divisor: f32) -> Self {
        Self { divisor, ..self }
    }

    /// Writes `rows` to `out`, which has exactly the room for them. It runs on the calling thread, so give other
    /// rows to other threads. A NaN code or scale gives NaN.
    pub fn decode(&self, rows: Range<usize>, dtype: Dtype, out: &mut [u8]) -> Result<()> {
        self.decode_with(Isa::select(DecoderKind::Auto)?, rows, dtype, out)
    }

    pub(super) fn decode_with(
        &self,
        isa: Isa,
        rows: Range<usize>,
        dtype: Dtype,
        out: &mut [u8],
    ) -> Result<()> {
        let checked = self.check()?;
        let [all_rows, columns] = self.shape;
        ensure!(dtype != Dtype::Raw, Request, "a matrix cannot be decoded as raw, expected BF16 or f32");
        ensure!(
            rows.start <= rows.end && rows.end <= all_rows,
            Request,
            "rows {rows:?} are asked for, expected some of 0..{all_rows}"
        );
        let bytes = rows.len() * columns * dtype.value_bytes();
        ensure!(out.len() == bytes, Request, "the destination has {} bytes, expected {bytes}", out.len());
        match isa.kind() {
            // SAFETY: `Isa::select` detected AVX2, or AVX-512 BW, which implies it.
            #[cfg(target_arch = "x86_64")]
            DecoderKind::Avx2 | DecoderKind::Avx512 => unsafe {
                let decode =
                    if multiply::suits(&checked, dtype) { multiply::decode } else { look_up::decode };
                decode(&checked, rows, dtype, out);
            },
            // SAFETY: `Isa::select` detected NEON.
            #[cfg(target_arch = "aarch64")]
            DecoderKind::Neon => unsafe { look_up::decode(&checked, rows, dtype, out) },
            _ => portable::decode(&checked, rows, dtype, out),
        }
        Ok(())
    }

    fn check(&self) -> Result<Checked<'a>> {
        let Self { shape, block, .. } = *self;
        let code_type = named("codes", self.code_encoding, CODE_TYPES)?;
        let scale_type = named("scales", self.scale_encoding, SCALE_TYPES)?;
        ensure!(
            !shape.contains(&0) && !block.contains(&0),
            Request,
            "the matrix is {shape:?} with blocks of {block:?}, expected positive sizes"
        );
        let [rows, columns] = shape;
        let block_columns = block[1].min(columns);
        let per_byte = code_type.per_byte();
        ensure!(
            columns.is_multiple_of(per_byte) && block_columns.is_multiple_of(per_byte),
            Request,
            "the matrix is {shape:?} with blocks of {block:?}, expected even numbers of 4-bit columns"
        );
        let code_stride = self.codes.len() / rows;
        ensure!(
            self.codes.len().is_multiple_of(rows) && code_stride >= columns / per_byte,
            Request,
            "the codes have {} bytes, expected {rows} rows of {} or more",
            self.codes.len(),
            columns / per_byte
        );
        let grid = [rows.div_ceil(block[0]), columns.div_ceil(block_columns)];
        let scale_stride = grid[1] * scale_type.bytes();
        ensure!(
            self.scales.len() == grid[0] * scale_stride,
            Request,
            "the scales have {} bytes, expected {grid:?} of {} for blocks of {block:?}",
            self.scales.len(),
            self.scale_encoding
        );
        Ok(Checked {
            matrix: *self,
            code_type,
            scale_type,
            columns,
            block_columns,
            code_stride,
            scale_stride,
        })
    }
}

fn named<T, const COUNT: usize>(what: &str, name: &str, types: [(&str, T); COUNT]) -> Result<T> {
    let names = types.each_ref().map(|(name, _)| *name);
    let found = types.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    let unknown =
        || error!(Request, "the {what} have the unknown encoding `{name:.80}`, expected one of {names:?}");
    Ok(found.ok_or_else(unknown)?.1)
}

impl Checked<'_> {
    /// A row's codes, without its padding.
    #[inline(always)]
    fn codes_of(&self, row: usize) -> &[u8] {
        &self.matrix.codes[row * self.code_stride..][..self.columns / self.code_type.per_byte()]
    }

    /// The stored scales of a row's blocks, end to end.
    #[inline(always)]
    fn scales_of(&self, row: usize) -> &[u8] {
        &self.matrix.scales[row / self.matrix.block[0] * self.scale_stride..][..self.scale_stride]
    }

    /// What a block's codes are multiplied by.
    #[inline(always)]
    fn scale(&self, stored: &[u8]) -> f32 {
        portable::scale_value(self.scale_type, stored) * self.matrix.multiplier / self.matrix.divisor
    }
}
