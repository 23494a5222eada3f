//! The look-ups of [`super::look_up`], in NEON.

use std::arch::aarch64::*;

use super::palette::{FP8_STEP, NIBBLE_STEP, Palette};
pub(super) use crate::codec::neon::Table;
use crate::codec::neon::{LANES, expand_step, has_nan, store_bf16};

/// Returns `false` if it met a NaN code or a scale that is not ordinary.
#[inline]
#[target_feature(enable = "neon")]
pub(super) fn decode_fp8<'a>(
    codes: &[u8],
    block_steps: usize,
    palettes: impl Iterator<Item = &'a Palette<Table>>,
    out: &mut [u8],
) -> bool {
    let mut vectors = codes.as_chunks().0.iter().zip(out.as_chunks_mut().0);
    let mut largest = vdupq_n_u8(0);
    for palette in palettes {
        if !palette.is_ordinary {
            return false;
        }
        for (codes, out) in vectors.by_ref().take(block_steps * FP8_STEP / LANES) {
            let (values, magnitudes) = expand_step(codes, palette.table);
            largest = vmaxq_u8(largest, magnitudes);
            store_bf16(values, out);
        }
    }
    !has_nan(largest)
}

#[inline]
#[target_feature(enable = "neon")]
pub(super) fn decode_nibbles<'a>(
    codes: &[u8],
    block_steps: usize,
    palettes: impl Iterator<Item = &'a Palette<Table>>,
    out: &mut [u8],
) {
    let mut steps = codes.as_chunks::<{ NIBBLE_STEP / 2 }>().0.iter().zip(out.as_chunks_mut().0);
    for palette in palettes {
        for (&codes, out) in steps.by_ref().take(block_steps) {
            let pairs = vcreate_u8(u64::from_le_bytes(codes));
            let nibbles = vzip_u8(vand_u8(pairs, vdup_n_u8(15)), vshr_n_u8::<4>(pairs));
            store_bf16(palette.table.look_up(vcombine_u8(nibbles.0, nibbles.1)), out);
        }
    }
}
