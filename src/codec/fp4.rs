//! The values of 4-bit E2M1 codes under a scale byte, as f32 bits: MXFP4 and NVFP4.

use std::sync::LazyLock;

use super::float::{power_of_two, round_to_f32, widen_f32};
use super::fp8;
use super::sink::Sink;

/// NVFP4 codes that share a scale.
pub(crate) const NVFP4_BLOCK: usize = 16;

/// MXFP4 codes that share a scale.
pub(crate) const MXFP4_BLOCK: usize = 32;

/// The values of the 16 codes under each scale byte.
pub(super) type Values = [[u32; 16]; 256];

pub(super) static MXFP4_VALUES: LazyLock<Box<Values>> = LazyLock::new(|| tabulate(mxfp4_value));

pub(super) static E8M0_VALUES: LazyLock<Box<Values>> = LazyLock::new(|| tabulate(e8m0_value));

fn tabulate(value: impl Fn(u8, u8) -> u32) -> Box<Values> {
    Box::new(std::array::from_fn(|scale| std::array::from_fn(|code| value(code as u8, scale as u8))))
}

pub(super) fn e2m1(code: u8) -> f64 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// As in ggml, there is no negative zero, and scale 255 is a power of two like the others.
pub(crate) fn mxfp4_value(code: u8, scale: u8) -> u32 {
    if code == 8 { 0 } else { round_to_f32(e2m1(code) * power_of_two(i32::from(scale) - 127)) }
}

/// MXFP4 as safetensors files hold it: zero keeps its sign, and scale 255 is NaN.
pub(crate) fn e8m0_value(code: u8, scale: u8) -> u32 {
    let scale = if scale == u8::MAX { f64::NAN } else { power_of_two(i32::from(scale) - 127) };
    round_to_f32(e2m1(code) * scale)
}

/// Both products are exact in f64, so each is rounded once, as f32 arithmetic would.
pub(crate) fn nvfp4_value(code: u8, scale: u8, scale_2: f32) -> u32 {
    let scale = if fp8::is_nan(scale) { f64::NAN } else { fp8::e4m3(scale) };
    let both_scales = round_to_f32(scale * widen_f32(scale_2.to_bits()));
    round_to_f32(e2m1(code) * widen_f32(both_scales))
}

/// The packed codes and the scales of a row that has a scale for every `block` values.
pub(crate) fn split(row: &[u8], block: usize) -> (&[u8], &[u8]) {
    row.split_at(row.len() / (block / 2 + 1) * (block / 2))
}

/// Decodes such a row.
pub(super) fn decode<const BLOCK: usize>(values: &Values, row: &[u8], mut sink: Sink<'_>) {
    let (codes, scales) = split(row, BLOCK);
    for (codes, &scale) in codes.chunks_exact(BLOCK / 2).zip(scales) {
        let values = &values[usize::from(scale)];
        let block: [u32; BLOCK] =
            std::array::from_fn(|at| values[usize::from(codes[at / 2] >> (at % 2 * 4) & 15)]);
        sink.put_bits(BLOCK, |at| block[at]);
    }
}

/// All values under one table's second scale.
#[derive(Debug)]
pub(crate) struct ScaledFp4 {
    pub(crate) scale_2: f32,
    pub(super) values: Box<Values>,
}

impl ScaledFp4 {
    pub(super) fn new(scale_2: f32) -> Self {
        Self { scale_2, values: tabulate(|code, scale| nvfp4_value(code, scale, scale_2)) }
    }
}
