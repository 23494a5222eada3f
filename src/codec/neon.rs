//! FP8 to BF16 with integer NEON alone, so that the caller's floating-point mode cannot matter.
//! [`Ramp`] explains the method.

use std::arch::aarch64::*;

use super::Dtype;
use super::fp8::{BLOCK, Ramp, exponent_shift};

/// The codes in one vector.
pub(super) const LANES: usize = 16;

/// The BF16 values of one vector of codes.
type Values = [uint16x8_t; 2];

/// 16 BF16 values, split so that one instruction looks up each byte.
#[derive(Clone, Copy)]
pub(super) struct Table {
    low_bytes: uint8x16_t,
    high_bytes: uint8x16_t,
}

impl Table {
    #[inline]
    #[target_feature(enable = "neon")]
    pub fn new(words: &[u16; 16]) -> Self {
        // SAFETY: reads the 32 bytes of `words`.
        let bytes = unsafe { vld2q_u8(words.as_ptr().cast()) };
        Self { low_bytes: bytes.0, high_bytes: bytes.1 }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    pub fn look_up(self, indices: uint8x16_t) -> Values {
        join(vqtbl1q_u8(self.low_bytes, indices), vqtbl1q_u8(self.high_bytes, indices))
    }
}

/// Returns `false` if it met a NaN code, and then `out` is not to be used.
#[target_feature(enable = "neon")]
pub(super) fn expand(codes: &[u8], ramp: &Ramp, scales: Option<&[u8]>, dtype: Dtype, out: &mut [u8]) -> bool {
    let table = Table::new(ramp);
    let mut largest = vdupq_n_u8(0);
    let outputs = out.chunks_exact_mut(LANES * dtype.value_bytes());
    for (index, (codes, out)) in codes.as_chunks().0.iter().zip(outputs).enumerate() {
        let (mut values, magnitudes) = expand_step(codes, table);
        largest = vmaxq_u8(largest, magnitudes);
        if scales.is_some() {
            let shift = vreinterpretq_u16_s16(vdupq_n_s16(exponent_shift(scales, index * LANES / BLOCK)));
            let is_non_zero = vtstq_u8(magnitudes, magnitudes);
            let masks = join(is_non_zero, is_non_zero);
            values = add(values, [vandq_u16(masks[0], shift), vandq_u16(masks[1], shift)]);
        }
        if dtype == Dtype::F32 {
            store_f32(values, out.try_into().expect("an F32 chunk has 4 bytes for each code"));
        } else {
            store_bf16(values, out.try_into().expect("a BF16 chunk has 2 bytes for each code"));
        }
    }
    !has_nan(largest)
}

/// The values of the codes, and the codes without their signs. `table` holds a ramp.
#[inline]
#[target_feature(enable = "neon")]
pub(super) fn expand_step(codes: &[u8; LANES], table: Table) -> (Values, uint8x16_t) {
    // SAFETY: reads the 16 bytes of `codes`.
    let codes = unsafe { vld1q_u8(codes.as_ptr()) };
    let magnitudes = vandq_u8(codes, vdupq_n_u8(0x7F));
    let signs = veorq_u8(codes, magnitudes);
    // Eight times the number of doublings. Shifted left by 4, it adds those to a BF16's exponent.
    let doublings = vqsubq_u8(vandq_u8(codes, vdupq_n_u8(0x78)), vdupq_n_u8(8));
    let indices = vsubq_u8(magnitudes, doublings);
    let low_bytes = vqtbl1q_u8(table.low_bytes, indices);
    let high_bytes = vorrq_u8(vqtbl1q_u8(table.high_bytes, indices), signs);
    let exponents = [vshll_n_u8::<4>(vget_low_u8(doublings)), vshll_high_n_u8::<4>(doublings)];
    (add(join(low_bytes, high_bytes), exponents), magnitudes)
}

/// `magnitudes` are codes without their signs.
#[inline]
#[target_feature(enable = "neon")]
pub(super) fn has_nan(magnitudes: uint8x16_t) -> bool {
    vmaxvq_u8(magnitudes) == 0x7F
}

#[inline]
#[target_feature(enable = "neon")]
pub(super) fn store_bf16(values: Values, out: &mut [u8; 2 * LANES]) {
    // SAFETY: `out` is two vectors long.
    unsafe { out.as_mut_ptr().cast::<Values>().write_unaligned(values) };
}

#[inline]
#[target_feature(enable = "neon")]
fn store_f32([first, second]: Values, out: &mut [u8; 4 * LANES]) {
    let widened = [
        vshll_n_u16::<16>(vget_low_u16(first)),
        vshll_high_n_u16::<16>(first),
        vshll_n_u16::<16>(vget_low_u16(second)),
        vshll_high_n_u16::<16>(second),
    ];
    // SAFETY: `out` is four vectors long.
    unsafe { out.as_mut_ptr().cast::<[uint32x4_t; 4]>().write_unaligned(widened) };
}

#[inline]
#[target_feature(enable = "neon")]
fn join(low_bytes: uint8x16_t, high_bytes: uint8x16_t) -> Values {
    [
        vreinterpretq_u16_u8(vzip1q_u8(low_bytes, high_bytes)),
        vreinterpretq_u16_u8(vzip2q_u8(low_bytes, high_bytes)),
    ]
}

#[inline]
#[target_feature(enable = "neon")]
fn add(left: Values, right: Values) -> Values {
    [vaddq_u16(left[0], right[0]), vaddq_u16(left[1], right[1])]
}
