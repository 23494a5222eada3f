//! Conversions between float formats that do not depend on whether the application has set the
//! processor to flush subnormals to zero.

/// What every NaN that arithmetic produced becomes, because processors disagree on its bits.
const NAN: u32 = 0x7FC0_0000;

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7F80_0000;

pub(super) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The bits of a computed value, with any NaN replaced by [`NAN`].
#[inline(always)]
pub(crate) fn result_bits(value: f32) -> u32 {
    if value.is_nan() { NAN } else { value.to_bits() }
}

/// F16 bits to f32 bits. A NaN keeps its payload.
#[inline(always)]
pub(super) fn widen_f16(bits: u16) -> u32 {
    let magnitude = i32::from(bits & 0x7FFF);
    let widened = match magnitude {
        ..0x400 => (magnitude as f32 / 16_777_216.0).to_bits(),
        0x400..0x7C00 => (magnitude as u32 + (112 << 10)) << 13,
        0x7C00.. => (magnitude as u32) << 13 | INFINITY,
    };
    u32::from(bits & 0x8000) << 16 | widened
}

/// f32 bits to BF16 bits, nearest-even. A NaN is made quiet, so that it stays one.
#[inline(always)]
pub(super) fn round_to_bf16(bits: u32) -> u16 {
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    (if bits & !SIGN > INFINITY { bits | NAN } else { rounded } >> 16) as u16
}

/// The value of f32 bits. A subnormal is computed from its integer bits, so that it is not flushed.
pub(crate) fn widen_f32(bits: u32) -> f64 {
    if bits & INFINITY != 0 {
        return f64::from(f32::from_bits(bits));
    }
    let magnitude = f64::from(bits & !SIGN) * power_of_two(-149);
    if bits & SIGN == 0 { magnitude } else { -magnitude }
}

/// The bits of the f32 nearest to a computed value.
pub(crate) fn round_to_f32(value: f64) -> u32 {
    if value.abs() < power_of_two(-126) {
        u32::from(value.is_sign_negative()) << 31 | (value.abs() * power_of_two(149)).round_ties_even() as u32
    } else {
        result_bits(value as f32)
    }
}
