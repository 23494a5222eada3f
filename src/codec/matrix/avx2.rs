//! The look-ups of [`super::look_up`], in AVX2.

use std::arch::x86_64::*;

use super::palette::{FP8_STEP, NIBBLE_STEP, Palette};
use crate::codec::x86::{expand_step_avx2, has_nan_avx2};

/// 16 BF16 values, split so that one instruction looks up each byte.
#[derive(Clone, Copy)]
pub(super) struct Table {
    low_bytes: __m128i,
    high_bytes: __m128i,
}

impl Table {
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn new(words: &[u16; 16]) -> Self {
        // SAFETY: reads the two halves of `words`.
        let [first, second] =
            unsafe { [_mm_loadu_si128(words.as_ptr().cast()), _mm_loadu_si128(words[8..].as_ptr().cast())] };
        let mask = _mm_set1_epi16(0xFF);
        Self {
            low_bytes: _mm_packus_epi16(_mm_and_si128(first, mask), _mm_and_si128(second, mask)),
            high_bytes: _mm_packus_epi16(_mm_srli_epi16::<8>(first), _mm_srli_epi16::<8>(second)),
        }
    }
}

/// Returns `false` if it met a NaN code or a scale that is not ordinary.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn decode_fp8<'a>(
    codes: &[u8],
    block_steps: usize,
    palettes: impl Iterator<Item = &'a Palette<Table>>,
    out: &mut [u8],
) -> bool {
    let mut steps = codes.as_chunks::<FP8_STEP>().0.iter().zip(out.as_chunks_mut::<{ 2 * FP8_STEP }>().0);
    let mut largest = _mm256_setzero_si256();
    for palette in palettes {
        if !palette.is_ordinary {
            return false;
        }
        let low_bytes = _mm256_broadcastsi128_si256(palette.table.low_bytes);
        let high_bytes = _mm256_broadcastsi128_si256(palette.table.high_bytes);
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
pub(super) fn decode_nibbles<'a>(
    codes: &[u8],
    block_steps: usize,
    palettes: impl Iterator<Item = &'a Palette<Table>>,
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
            let low = _mm_shuffle_epi8(palette.table.low_bytes, nibbles);
            let high = _mm_shuffle_epi8(palette.table.high_bytes, nibbles);
            let halves = [_mm_unpacklo_epi8(low, high), _mm_unpackhi_epi8(low, high)];
            // SAFETY: a chunk of `out` is two vectors long.
            unsafe { out.as_mut_ptr().cast::<[__m128i; 2]>().write_unaligned(halves) };
        }
    }
}
