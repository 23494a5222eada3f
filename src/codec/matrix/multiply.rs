//! Decodes in AVX2 with f32 arithmetic, where [`super::look_up`] cannot or would be slower.

use std::arch::x86_64::*;
use std::ops::Range;

use super::{Checked, CodeType, ScaleType, portable};
use crate::codec::{Dtype, fp8};

/// The values that one step decodes.
const STEP: usize = 16;
/// Computing the 16 values for a look-up does not pay for a block of this many codes.
const SMALL_BLOCK: usize = 64;

pub(super) fn suits(matrix: &Checked<'_>, dtype: Dtype) -> bool {
    let has_small_blocks = matrix.matrix.block[0].saturating_mul(matrix.block_columns) <= SMALL_BLOCK;
    let is_faster = match matrix.code_type {
        CodeType::I8 | CodeType::Offset8 => true,
        CodeType::E4m3 => dtype == Dtype::F32,
        CodeType::E2m1 | CodeType::Offset4 => {
            dtype == Dtype::F32 || (has_small_blocks && matrix.scale_type.bytes() > 1)
        }
    };
    is_faster && matrix.columns.is_multiple_of(STEP) && matrix.block_columns.is_multiple_of(STEP)
}

/// For a matrix that this [`suits`].
#[target_feature(enable = "avx2")]
pub(super) fn decode(matrix: &Checked<'_>, rows: Range<usize>, dtype: Dtype, out: &mut [u8]) {
    let less = |codes, offset| _mm256_cvtepi32_ps(_mm256_sub_epi32(codes, _mm256_set1_epi32(offset)));
    // Flipping its top bit turns a signed byte into one that is offset by 128.
    let signed = |codes| less(_mm256_xor_si256(codes, _mm256_set1_epi32(128)), 128);
    match matrix.code_type {
        CodeType::E4m3 => decode_rows(matrix, rows, dtype, out, |step| bytes(step), |codes| e4m3(codes)),
        CodeType::I8 => decode_rows(matrix, rows, dtype, out, |step| bytes(step), signed),
        CodeType::Offset8 => {
            decode_rows(matrix, rows, dtype, out, |step| bytes(step), |codes| less(codes, 128))
        }
        CodeType::E2m1 => decode_rows(matrix, rows, dtype, out, |step| nibbles(step), |codes| e2m1(codes)),
        CodeType::Offset4 => {
            decode_rows(matrix, rows, dtype, out, |step| nibbles(step), |codes| less(codes, 8))
        }
    }
}

/// `unpack` turns a step's `BYTES` into its codes, and `values_of` gives those their values.
#[inline]
#[target_feature(enable = "avx2")]
fn decode_rows<const BYTES: usize>(
    matrix: &Checked<'_>,
    rows: Range<usize>,
    dtype: Dtype,
    out: &mut [u8],
    unpack: impl Fn(&[u8; BYTES]) -> [__m256i; 2],
    values_of: impl Fn(__m256i) -> __m256,
) {
    let block_steps = matrix.block_columns / STEP;
    let mut scales = Vec::new();
    for (row, out) in rows.zip(out.chunks_exact_mut(matrix.columns * dtype.value_bytes())) {
        if scales.is_empty() || row.is_multiple_of(matrix.matrix.block[0]) {
            list_scales(matrix, row, &mut scales);
        }
        let codes = matrix.codes_of(row);
        // Processors disagree on a NaN's bits, which the portable decoder sees to. A fold is vectorised.
        let may_give_nan = scales.iter().fold(false, |found, scale| found | !scale.is_finite())
            || matrix.code_type == CodeType::E4m3
                && codes.iter().fold(false, |found, &code| found | fp8::is_nan(code));
        if may_give_nan {
            portable::decode(matrix, row..row + 1, dtype, out);
            continue;
        }
        let products = |step, scale| {
            let ([first, second], scale) = (unpack(step), _mm256_set1_ps(scale));
            [_mm256_mul_ps(values_of(first), scale), _mm256_mul_ps(values_of(second), scale)]
        };
        let steps = codes.as_chunks::<BYTES>().0;
        if dtype == Dtype::F32 {
            for_each_step(steps, &scales, block_steps, out, |step, scale, out: &mut [u8; 4 * STEP]| {
                // SAFETY: `out` is two vectors long.
                unsafe { out.as_mut_ptr().cast::<[__m256; 2]>().write_unaligned(products(step, scale)) }
            });
        } else {
            for_each_step(steps, &scales, block_steps, out, |step, scale, out: &mut [u8; 2 * STEP]| {
                // SAFETY: `out` is one vector long.
                unsafe { out.as_mut_ptr().cast::<__m256i>().write_unaligned(to_bf16(products(step, scale))) }
            });
        }
    }
}

/// Replaces `scales` with what each of a row's blocks is multiplied by.
#[target_feature(enable = "avx2")]
fn list_scales(matrix: &Checked<'_>, row: usize, scales: &mut Vec<f32>) {
    let stored = matrix.scales_of(row);
    scales.resize(stored.len() / matrix.scale_type.bytes(), 0.0);
    // Each type gets a loop of its own, which can be vectorised.
    match matrix.scale_type {
        ScaleType::F32 => list_scales_as::<4>(matrix, ScaleType::F32, stored, scales),
        ScaleType::Bf16 => list_scales_as::<2>(matrix, ScaleType::Bf16, stored, scales),
        ScaleType::F16 => list_scales_as::<2>(matrix, ScaleType::F16, stored, scales),
        ScaleType::E4m3 => list_scales_as::<1>(matrix, ScaleType::E4m3, stored, scales),
        ScaleType::E8m0 => list_scales_as::<1>(matrix, ScaleType::E8m0, stored, scales),
    }
}

#[inline(always)]
fn list_scales_as<const BYTES: usize>(
    matrix: &Checked<'_>,
    scale_type: ScaleType,
    stored: &[u8],
    scales: &mut [f32],
) {
    let matrix = Checked { scale_type, ..*matrix };
    for (scale, stored) in scales.iter_mut().zip(stored.as_chunks::<BYTES>().0) {
        *scale = matrix.scale(stored);
    }
}

/// Calls `decode` with each step of a row, its block's scale, and its part of `out`.
#[inline(always)]
fn for_each_step<'a, Step, const OUT_BYTES: usize>(
    steps: &'a [Step],
    scales: &[f32],
    block_steps: usize,
    out: &mut [u8],
    decode: impl Fn(&'a Step, f32, &mut [u8; OUT_BYTES]),
) {
    let mut steps = steps.iter().zip(out.as_chunks_mut().0);
    for &scale in scales {
        for _ in 0..block_steps {
            let Some((step, out)) = steps.next() else { return };
            decode(step, scale, out);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn bytes(step: &[u8; STEP]) -> [__m256i; 2] {
    // SAFETY: `step` is one vector long.
    widen(unsafe { _mm_loadu_si128(step.as_ptr().cast()) })
}

#[inline]
#[target_feature(enable = "avx2")]
fn nibbles(step: &[u8; STEP / 2]) -> [__m256i; 2] {
    let pairs = _mm_cvtsi64_si128(i64::from_le_bytes(*step));
    widen(_mm_and_si128(_mm_unpacklo_epi8(pairs, _mm_srli_epi16::<4>(pairs)), _mm_set1_epi8(15)))
}

/// Gives each of 16 bytes a lane of its own.
#[inline]
#[target_feature(enable = "avx2")]
fn widen(codes: __m128i) -> [__m256i; 2] {
    [_mm256_cvtepu8_epi32(codes), _mm256_cvtepu8_epi32(_mm_srli_si128::<8>(codes))]
}

#[inline]
#[target_feature(enable = "avx2")]
fn e2m1(codes: __m256i) -> __m256 {
    // SAFETY: the first eight values are the positive ones.
    let magnitudes = unsafe { _mm256_loadu_ps(portable::nibble_values(CodeType::E2m1).as_ptr()) };
    with_signs(_mm256_permutevar8x32_ps(magnitudes, codes), _mm256_slli_epi32::<28>(codes))
}

/// [`portable::e4m3`], for codes that are not NaN.
#[inline]
#[target_feature(enable = "avx2")]
fn e4m3(codes: __m256i) -> __m256 {
    let magnitudes = _mm256_and_si256(codes, _mm256_set1_epi32(0x7F));
    let normal = _mm256_add_epi32(_mm256_slli_epi32::<20>(magnitudes), _mm256_set1_epi32(120 << 23));
    let subnormal = _mm256_mul_ps(_mm256_cvtepi32_ps(magnitudes), _mm256_set1_ps(1.0 / 512.0));
    let is_subnormal = _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_set1_epi32(8), magnitudes));
    let values = _mm256_blendv_ps(_mm256_castsi256_ps(normal), subnormal, is_subnormal);
    with_signs(values, _mm256_slli_epi32::<24>(codes))
}

/// Gives each magnitude the top bit of its lane in `signs`.
#[inline]
#[target_feature(enable = "avx2")]
fn with_signs(magnitudes: __m256, signs: __m256i) -> __m256 {
    _mm256_or_ps(magnitudes, _mm256_and_ps(_mm256_castsi256_ps(signs), _mm256_set1_ps(-0.0)))
}

/// Rounds values that are not NaN to nearest-even.
#[inline]
#[target_feature(enable = "avx2")]
fn to_bf16([first, second]: [__m256; 2]) -> __m256i {
    let round = |values| {
        let bits = _mm256_castps_si256(values);
        let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7FFF))))
    };
    // Packing interleaves the halves of the two vectors.
    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(round(first), round(second)))
}
