//! FP8 to BF16 with integer SIMD alone, so that the caller's floating-point mode cannot matter.
//! [`Ramp`] explains the method.
//!
//! Both functions return `false` if they met a NaN code, and then `out` is not to be used.

use std::arch::x86_64::*;

use super::Dtype;
use super::fp8::{BLOCK, Ramp, exponent_shift};

#[target_feature(enable = "avx2")]
pub(super) fn expand_avx2(
    codes: &[u8],
    ramp: &Ramp,
    scales: Option<&[u8]>,
    dtype: Dtype,
    out: &mut [u8],
) -> bool {
    // SAFETY: reads the 32 bytes of `ramp`.
    let ramp = unsafe { _mm256_loadu_si256(ramp.as_ptr().cast()) };
    // Packing works within each half, so both halves get the whole table.
    let table = |words| _mm256_permute4x64_epi64::<0b10_00_10_00>(_mm256_packus_epi16(words, words));
    let low_bytes = table(_mm256_and_si256(ramp, _mm256_set1_epi16(0xFF)));
    let high_bytes = table(_mm256_srli_epi16::<8>(ramp));
    let zero = _mm256_setzero_si256();
    let mut largest = zero;

    let outputs = out.chunks_exact_mut(BLOCK * dtype.value_bytes());
    for (block, (codes, out)) in codes.as_chunks().0.iter().zip(outputs).enumerate() {
        let (halves, magnitude) = expand_step_avx2(codes, low_bytes, high_bytes);
        largest = _mm256_max_epu8(largest, magnitude);
        let magnitudes = [_mm256_unpacklo_epi8(magnitude, zero), _mm256_unpackhi_epi8(magnitude, zero)];
        let shift = _mm256_set1_epi16(exponent_shift(scales, block));

        for (half, mut bits) in halves.into_iter().enumerate() {
            if scales.is_some() {
                // `sign` drops the shift where the magnitude is zero.
                bits = _mm256_add_epi16(bits, _mm256_sign_epi16(shift, magnitudes[half]));
            }
            let out = out.as_mut_ptr().cast::<__m256i>();
            if dtype == Dtype::F32 {
                let widen = |quarter| _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(quarter));
                // SAFETY: an F32 chunk of `out` is four vectors long.
                unsafe {
                    _mm256_storeu_si256(out.add(2 * half), widen(_mm256_castsi256_si128(bits)));
                    _mm256_storeu_si256(out.add(2 * half + 1), widen(_mm256_extracti128_si256::<1>(bits)));
                }
            } else {
                assert_eq!(dtype, Dtype::Bf16);
                // SAFETY: a BF16 chunk of `out` is two vectors long.
                unsafe { _mm256_storeu_si256(out.add(half), bits) };
            }
        }
    }
    !has_nan_avx2(largest)
}

/// The BF16 values of the first and the second 16 codes, and the codes without their signs. Those are in the order
/// that unpacks to the values'. Each half of `low_bytes` and of `high_bytes` holds those bytes of a ramp.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn expand_step_avx2(
    codes: &[u8; BLOCK],
    low_bytes: __m256i,
    high_bytes: __m256i,
) -> ([__m256i; 2], __m256i) {
    let zero = _mm256_setzero_si256();
    // SAFETY: reads the 32 bytes of `codes`.
    let code = unsafe { _mm256_loadu_si256(codes.as_ptr().cast()) };
    // Unpacking works within each half, so permute first to keep the values in sequence.
    let code = _mm256_permute4x64_epi64::<0b11_01_10_00>(code);
    let magnitude = _mm256_and_si256(code, _mm256_set1_epi8(0x7F));

    // Eight times the number of doublings. Shifted left by 4, it adds those to a BF16's exponent.
    let doublings = _mm256_subs_epu8(_mm256_and_si256(code, _mm256_set1_epi8(0x78)), _mm256_set1_epi8(8));
    let index = _mm256_sub_epi8(magnitude, doublings);
    let low = _mm256_shuffle_epi8(low_bytes, index);
    let high = _mm256_or_si256(_mm256_shuffle_epi8(high_bytes, index), _mm256_xor_si256(code, magnitude));
    let first = _mm256_slli_epi16::<4>(_mm256_unpacklo_epi8(doublings, zero));
    let second = _mm256_slli_epi16::<4>(_mm256_unpackhi_epi8(doublings, zero));
    let halves = [
        _mm256_add_epi16(_mm256_unpacklo_epi8(low, high), first),
        _mm256_add_epi16(_mm256_unpackhi_epi8(low, high), second),
    ];
    (halves, magnitude)
}

/// `magnitudes` are codes without their signs.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn has_nan_avx2(magnitudes: __m256i) -> bool {
    _mm256_movemask_epi8(_mm256_cmpeq_epi8(magnitudes, _mm256_set1_epi8(0x7F))) != 0
}

#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn expand_avx512(
    codes: &[u8],
    ramp: &Ramp,
    scales: Option<&[u8]>,
    dtype: Dtype,
    out: &mut [u8],
) -> bool {
    // SAFETY: reads the 32 bytes of `ramp`.
    let ramp = _mm512_zextsi256_si512(unsafe { _mm256_loadu_si256(ramp.as_ptr().cast()) });
    let splat = |value: u16| _mm512_set1_epi16(value as i16);
    let mut largest = _mm512_setzero_si512();

    let outputs = out.chunks_exact_mut(BLOCK * dtype.value_bytes());
    for (block, (codes, out)) in codes.chunks_exact(BLOCK).zip(outputs).enumerate() {
        // SAFETY: reads the 32 bytes of `codes`.
        let code = _mm512_cvtepu8_epi16(unsafe { _mm256_loadu_si256(codes.as_ptr().cast()) });
        let magnitude = _mm512_and_si512(code, splat(0x7F));
        largest = _mm512_max_epu16(largest, magnitude);

        let doublings = _mm512_subs_epu16(_mm512_and_si512(code, splat(0x78)), splat(8));
        let base = _mm512_permutexvar_epi16(_mm512_sub_epi16(magnitude, doublings), ramp);
        let unscaled = _mm512_add_epi16(base, _mm512_slli_epi16::<4>(doublings));
        let non_zero = _mm512_test_epi16_mask(magnitude, magnitude);
        let scaled =
            _mm512_maskz_add_epi16(non_zero, unscaled, _mm512_set1_epi16(exponent_shift(scales, block)));
        let bits = _mm512_or_si512(scaled, _mm512_slli_epi16::<8>(_mm512_xor_si512(code, magnitude)));

        let out = out.as_mut_ptr().cast::<__m512i>();
        if dtype == Dtype::F32 {
            let widen = |half| _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(half));
            // SAFETY: an F32 chunk of `out` is two vectors long.
            unsafe {
                _mm512_storeu_si512(out, widen(_mm512_castsi512_si256(bits)));
                _mm512_storeu_si512(out.add(1), widen(_mm512_extracti64x4_epi64::<1>(bits)));
            }
        } else {
            assert_eq!(dtype, Dtype::Bf16);
            // SAFETY: a BF16 chunk of `out` is one vector long.
            unsafe { _mm512_storeu_si512(out, bits) };
        }
    }
    _mm512_cmpeq_epi16_mask(largest, splat(0x7F)) == 0
}
