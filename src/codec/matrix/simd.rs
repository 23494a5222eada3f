//! Decodes FP8 and 4-bit codes to BF16 by looking them up in 16 values, which are computed once for each scale.

use std::arch::x86_64::*;
use std::ops::{Range, RangeInclusive};

use super::{Checked, CodeType, portable};
use crate::codec::Dtype;
use crate::codec::float::{result_bits, round_to_bf16};
use crate::codec::x86::{expand_step_avx2, has_nan_avx2};

/// Under these scales every FP8 code gives zero or a normal BF16, so larger codes follow from the first 16.
const ORDINARY_SCALES: RangeInclusive<f32> = 1e-30..=1e30;
/// The values that one step decodes.
const FP8_STEP: usize = 32;
const NIBBLE_STEP: usize = 16;

/// The BF16 values of the first 16 codes under one scale.
#[derive(Clone, Copy)]
struct Palette {
    low_bytes: __m128i,
    high_bytes: __m128i,
    is_ordinary: bool,
}

#[target_feature(enable = "avx2")]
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
#[target_feature(enable = "avx2")]
fn palette(values: &[f32; 16], scale: f32) -> Palette {
    let mut words = [0u16; 16];
    for (word, value) in words.iter_mut().zip(values) {
        *word = round_to_bf16(result_bits(value * scale));
    }
    // SAFETY: reads the two halves of `words`.
    let [first, second] =
        unsafe { [_mm_loadu_si128(words.as_ptr().cast()), _mm_loadu_si128(words[8..].as_ptr().cast())] };
    let mask = _mm_set1_epi16(0xFF);
    Palette {
        low_bytes: _mm_packus_epi16(_mm_and_si128(first, mask), _mm_and_si128(second, mask)),
        high_bytes: _mm_packus_epi16(_mm_srli_epi16::<8>(first), _mm_srli_epi16::<8>(second)),
        is_ordinary: ORDINARY_SCALES.contains(&scale),
    }
}

/// `palettes` are those of the row's blocks. Returns `false` if the portable decoder must do the row instead.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_row<'a>(
    matrix: &Checked<'_>,
    row: usize,
    palettes: impl Iterator<Item = &'a Palette>,
    out: &mut [u8],
) -> bool {
    let codes = matrix.codes_of(row);
    if matrix.code_type == CodeType::E4m3 {
        return decode_fp8(codes, matrix.block_columns / FP8_STEP, palettes, out);
    }
    decode_nibbles(codes, matrix.block_columns / NIBBLE_STEP, palettes, out);
    true
}

#[inline]
#[target_feature(enable = "avx2")]
fn decode_fp8<'a>(
    codes: &[u8],
    block_steps: usize,
    palettes: impl Iterator<Item = &'a Palette>,
    out: &mut [u8],
) -> bool {
    let mut steps = codes.as_chunks::<FP8_STEP>().0.iter().zip(out.as_chunks_mut::<{ 2 * FP8_STEP }>().0);
    let mut largest = _mm256_setzero_si256();
    for palette in palettes {
        if !palette.is_ordinary {
            return false;
        }
        let low_bytes = _mm256_broadcastsi128_si256(palette.low_bytes);
        let high_bytes = _mm256_broadcastsi128_si256(palette.high_bytes);
        for _ in 0..block_steps {
            let Some((codes, out)) = steps.next() else { break };
            let (halves, magnitude) = expand_step_avx2(codes, low_bytes, high_bytes);
            largest = _mm256_max_epu8(largest, magnitude);
            // SAFETY: a chunk of `out` is two vectors long.
            unsafe { out.as_mut_ptr().cast::<[__m256i; 2]>().write_unaligned(halves) };
        }
    }
    !has_nan_avx2(largest)
}

#[inline]
#[target_feature(enable = "avx2")]
fn decode_nibbles<'a>(
    codes: &[u8],
    block_steps: usize,
    palettes: impl Iterator<Item = &'a Palette>,
    out: &mut [u8],
) {
    let mut steps =
        codes.as_chunks::<{ NIBBLE_STEP / 2 }>().0.iter().zip(out.as_chunks_mut::<{ 2 * NIBBLE_STEP }>().0);
    for palette in palettes {
        for _ in 0..block_steps {
            let Some((&codes, out)) = steps.next() else { break };
            let pairs = _mm_cvtsi64_si128(i64::from_le_bytes(codes));
            let nibbles =
                _mm_and_si128(_mm_unpacklo_epi8(pairs, _mm_srli_epi16::<4>(pairs)), _mm_set1_epi8(15));
            let low = _mm_shuffle_epi8(palette.low_bytes, nibbles);
            let high = _mm_shuffle_epi8(palette.high_bytes, nibbles);
            let halves = [_mm_unpacklo_epi8(low, high), _mm_unpackhi_epi8(low, high)];
            // SAFETY: a chunk of `out` is two vectors long.
            unsafe { out.as_mut_ptr().cast::<[__m128i; 2]>().write_unaligned(halves) };
        }
    }
}
