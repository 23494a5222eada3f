//! Decodes FP8 and 4-bit codes to BF16 by looking them up in 16 values, which are computed once for each scale.

use std::ops::{Range, RangeInclusive};

#[cfg(target_arch = "x86_64")]
use super::avx2::{Table, decode_fp8, decode_nibbles};
#[cfg(target_arch = "aarch64")]
use super::neon::{Table, decode_fp8, decode_nibbles};
use super::palette::{FP8_STEP, NIBBLE_STEP, Palette};
use super::{Checked, CodeType, portable};
use crate::codec::Dtype;
use crate::codec::float::{result_bits, round_to_bf16};

/// Under these scales every FP8 code gives zero or a normal BF16, so larger codes follow from the first 16.
const ORDINARY_SCALES: RangeInclusive<f32> = 1e-30..=1e30;
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
pub(super) fn decode(matrix: &Checked<'_>, rows: Range<usize>, dtype: Dtype, out: &mut [u8]) {
    let has_steps_of =
        |step| matrix.columns.is_multiple_of(step) && matrix.block_columns.is_multiple_of(step);
    let first_values = match (matrix.code_type, dtype) {
        (CodeType::E4m3, Dtype::Bf16) if has_steps_of(FP8_STEP) => {
            std::array::from_fn(|code| portable::e4m3(code as u8))
        }
        (CodeType::E2m1 | CodeType::Offset4, Dtype::Bf16) if has_steps_of(NIBBLE_STEP) => {
            *portable::nibble_values(matrix.code_type)
        }
        _ => return portable::decode(matrix, rows, dtype, out),
    };
    let scale_bytes = matrix.scale_type.bytes();
    let mut palettes = Vec::new();
    // A scale of one byte has so few values that it can be the index of its palette.
    if scale_bytes == 1 {
        for stored in 0..=u8::MAX {
            palettes.push(palette(&first_values, matrix.scale(&[stored])));
        }
    }
    for (row, out) in rows.zip(out.chunks_exact_mut(2 * matrix.columns)) {
        let scales = matrix.scales_of(row);
        let is_done = if scale_bytes == 1 {
            decode_row(matrix, row, scales.iter().map(|&stored| &palettes[usize::from(stored)]), out)
        } else {
            if palettes.is_empty() || row.is_multiple_of(matrix.matrix.block[0]) {
                palettes.clear();
                for stored in scales.chunks_exact(scale_bytes) {
                    palettes.push(palette(&first_values, matrix.scale(stored)));
                }
            }
            decode_row(matrix, row, palettes.iter(), out)
        };
        if !is_done {
            portable::decode(matrix, row..row + 1, Dtype::Bf16, out);
        }
    }
}

#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
fn palette(values: &[f32; 16], scale: f32) -> Palette<Table> {
    let mut words = [0u16; 16];
    for (word, value) in words.iter_mut().zip(values) {
        *word = round_to_bf16(result_bits(value * scale));
    }
    Palette { table: Table::new(&words), is_ordinary: ORDINARY_SCALES.contains(&scale) }
}

/// `palettes` are those of the row's blocks. Returns `false` if the portable decoder must do the row instead.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
fn decode_row<'a>(
    matrix: &Checked<'_>,
    row: usize,
    palettes: impl Iterator<Item = &'a Palette<Table>>,
    out: &mut [u8],
) -> bool {
    let codes = matrix.codes_of(row);
    if matrix.code_type == CodeType::E4m3 {
        return decode_fp8(codes, matrix.block_columns / FP8_STEP, palettes, out);
    }
    decode_nibbles(codes, matrix.block_columns / NIBBLE_STEP, palettes, out);
    true
}
