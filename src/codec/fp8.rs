//! The values of E4M3 codes under a scale, as BF16 bits.
//!
//! The application may flush f32 subnormals to zero, so no result here passes through one.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use half::bf16;

use super::float::{power_of_two, round_to_bf16, round_to_f32, widen_f32};

/// Codes that share an E8M0 scale, and codes that a SIMD step decodes.
pub(crate) const BLOCK: usize = 32;

/// E8M0 scales under which every code but NaN gives zero or a normal BF16, so that scaling is an
/// addition to the exponent.
pub(super) const SIMPLE_SCALES: RangeInclusive<u8> = 10..=246;

const NAN: u16 = 0x7FC0;
const EXPONENT: u16 = 0x7F80;

/// The values of codes 0 to 15, which is the only table that SIMD code needs.
///
/// The value of a larger code `m`, without its sign, is `ramp[8 + m % 8]` doubled `m / 8 - 1` times. Doubling a BF16 adds
/// to its exponent, and so does an E8M0 scale.
pub(super) type Ramp = [u16; 16];

pub(super) static UNIT_RAMP: LazyLock<Ramp> =
    LazyLock::new(|| std::array::from_fn(|code| block_value(code as u8, 127)));

/// What block `block`'s scale adds to a non-zero BF16.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline]
pub(super) fn exponent_shift(scales: Option<&[u8]>, block: usize) -> i16 {
    scales.map_or(0, |scales| (i16::from(scales[block]) - 127) << 7)
}

pub(crate) fn is_nan(code: u8) -> bool {
    code & 0x7F == 0x7F
}

pub(crate) fn e4m3(code: u8) -> f64 {
    let exponent = i32::from(code >> 3 & 15);
    let fraction = f64::from(code & 7);
    let magnitude = match exponent {
        0 => fraction * power_of_two(-9),
        _ => (8.0 + fraction) * power_of_two(exponent - 10),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

/// A code times a table's scale. As in the reference, the product is an f32 before it is a BF16.
pub(crate) fn scaled_value(code: u8, scale: f32) -> u16 {
    let product = e4m3(code) * f64::from(scale);
    if is_nan(code) {
        NAN
    } else if product.abs() < f64::from(f32::MIN_POSITIVE) {
        bf16::from_f64(product).to_bits()
    } else {
        bf16::from_f32(product as f32).to_bits()
    }
}

/// Every code's value, NaN included.
pub(super) static CODE_VALUES: LazyLock<[f64; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| if is_nan(code as u8) { f64::NAN } else { e4m3(code as u8) })
});

/// The codes of a row that ends with its own scale, and that scale. A BF16 is the top half of an f32.
pub(crate) fn split_row_scale(row: &[u8], scale_bytes: usize) -> (&[u8], f64) {
    let (codes, scale) = row.split_at(row.len() - scale_bytes);
    let mut bytes = [0; 4];
    bytes[4 - scale_bytes..].copy_from_slice(scale);
    (codes, widen_f32(u32::from_le_bytes(bytes)))
}

/// Rounds an exact product to f32, and then to BF16.
pub(super) fn round_product(product: f64) -> u16 {
    round_to_bf16(round_to_f32(product))
}

/// A code times an E8M0 scale, rounded to nearest-even.
fn block_value(code: u8, scale: u8) -> u16 {
    if is_nan(code) || scale == u8::MAX {
        return NAN;
    }
    bf16::from_f64(e4m3(code) * power_of_two(i32::from(scale) - 127)).to_bits()
}

/// [`block_value`] at `scale * 256 + code`.
pub(super) fn block_values() -> &'static [u16] {
    static VALUES: LazyLock<Vec<u16>> =
        LazyLock::new(|| (0..=u16::MAX).map(|pair| block_value(pair as u8, (pair >> 8) as u8)).collect());
    &VALUES
}

/// The codes and the scales of a block-scaled row.
pub(super) fn split_blocks(row: &[u8]) -> (&[u8], &[u8]) {
    row.split_at(row.len() / (BLOCK + 1) * BLOCK)
}

/// Each block of an MXFP8 row, with its scale moved from before its codes to after them.
pub(crate) fn mxfp8_blocks(row: &[u8]) -> impl Iterator<Item = [u8; BLOCK + 1]> {
    row.as_chunks().0.iter().map(|&stored: &[u8; BLOCK + 1]| {
        let mut block = stored;
        block.rotate_left(1);
        block
    })
}

pub(crate) fn finite_block_values(row: &[u8]) -> impl Iterator<Item = Result<u16, InvalidCode>> {
    let (codes, scales) = split_blocks(row);
    codes.iter().enumerate().map(move |(column, &code)| {
        let scale = scales[column / BLOCK];
        let bits = block_value(code, scale);
        if bits & EXPONENT == EXPONENT { Err(InvalidCode { column, code, scale }) } else { Ok(bits) }
    })
}

pub(super) fn check_blocks(row: &[u8]) -> Result<(), InvalidCode> {
    let (codes, scales) = split_blocks(row);
    // A fold, unlike `any`, is vectorised.
    let has_nan = codes.iter().fold(false, |found, &code| found | is_nan(code));
    if !has_nan && scales.iter().all(|scale| scale <= SIMPLE_SCALES.end()) {
        return Ok(());
    }
    finite_block_values(row).try_for_each(|value| value.map(drop))
}

/// All 256 values under one scale.
#[derive(Debug)]
pub(crate) struct ScaledFp8 {
    #[allow(dead_code, reason = "only the oracle, which uses no look-up table, reads it")]
    pub(crate) scale: f32,
    pub(super) values: [u16; 256],
    /// `None` if the scale is so extreme that doubling the ramp does not give `values`.
    pub(super) ramp: Option<Ramp>,
}

impl ScaledFp8 {
    pub(super) fn new(scale: f32) -> Self {
        let values: [u16; 256] = std::array::from_fn(|code| scaled_value(code as u8, scale));
        let doubles = (16..0x7F).all(|code| values[code] == values[code - 8] + 0x80);
        Self { scale, values, ramp: doubles.then(|| std::array::from_fn(|code| values[code])) }
    }
}

/// The first value of a row that is not finite.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct InvalidCode {
    column: usize,
    code: u8,
    scale: u8,
}

impl InvalidCode {
    /// For a fault that was found in block `index` alone.
    pub(crate) fn in_block(self, index: usize) -> Self {
        Self { column: index * BLOCK + self.column, ..self }
    }
}

impl fmt::Display for InvalidCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { column, code, scale } = *self;
        let fault = if is_nan(code) || scale == u8::MAX { "is NaN" } else { "overflows BF16" };
        write!(f, "value {column} (code {code:#04x}, scale {scale}) {fault}, expected a finite number")
    }
}
