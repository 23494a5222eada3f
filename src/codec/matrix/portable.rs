//! Decodes any matrix with f32 arithmetic, in loops that the compiler can vectorise.

use std::ops::Range;

use super::{Checked, CodeType, ScaleType};
use crate::codec::Dtype;
use crate::codec::float::widen_f16;
use crate::codec::sink::Sink;

#[inline(always)]
pub(super) fn decode(matrix: &Checked<'_>, rows: Range<usize>, dtype: Dtype, out: &mut [u8]) {
    let mut sink = Sink::new(dtype, out);
    let block_bytes = matrix.block_columns / matrix.code_type.per_byte();
    for row in rows {
        let scales = matrix.scales_of(row).chunks_exact(matrix.scale_type.bytes());
        for (codes, stored) in matrix.codes_of(row).chunks(block_bytes).zip(scales) {
            decode_block(matrix.code_type, codes, matrix.scale(stored), &mut sink);
        }
    }
}

#[inline(always)]
fn decode_block(code_type: CodeType, codes: &[u8], scale: f32, sink: &mut Sink<'_>) {
    let count = codes.len();
    match code_type {
        CodeType::E4m3 => sink.put(count, |at| e4m3(codes[at]) * scale),
        CodeType::I8 => sink.put(count, |at| f32::from(codes[at] as i8) * scale),
        CodeType::Offset8 => sink.put(count, |at| (f32::from(codes[at]) - 128.0) * scale),
        CodeType::E2m1 | CodeType::Offset4 => {
            let values = nibble_values(code_type);
            sink.put(2 * count, |at| values[usize::from(codes[at / 2] >> (at % 2 * 4) & 15)] * scale);
        }
    }
}

/// The value of each 4-bit code.
#[inline(always)]
pub(super) fn nibble_values(code_type: CodeType) -> &'static [f32; 16] {
    if code_type == CodeType::E2m1 {
        &[0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
    } else {
        &[-8.0, -7.0, -6.0, -5.0, -4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
    }
}

#[inline(always)]
pub(super) fn e4m3(code: u8) -> f32 {
    let magnitude = u32::from(code & 0x7F);
    let bits = match magnitude {
        ..8 => (magnitude as f32 / 512.0).to_bits(),
        0x7F => f32::NAN.to_bits(),
        // The exponent's bias goes from 7 to 127.
        _ => (magnitude << 20) + (120 << 23),
    };
    f32::from_bits(bits | u32::from(code & 0x80) << 24)
}

#[inline(always)]
pub(super) fn scale_value(scale_type: ScaleType, stored: &[u8]) -> f32 {
    let word = |at: usize| u16::from_le_bytes([stored[at], stored[at + 1]]);
    f32::from_bits(match scale_type {
        ScaleType::F32 => u32::from(word(0)) | u32::from(word(2)) << 16,
        ScaleType::Bf16 => u32::from(word(0)) << 16,
        ScaleType::F16 => widen_f16(word(0)),
        ScaleType::E4m3 => e4m3(stored[0]).to_bits(),
        ScaleType::E8m0 => match stored[0] {
            // 2^-127 is a subnormal f32.
            0 => 1 << 22,
            u8::MAX => f32::NAN.to_bits(),
            exponent => u32::from(exponent) << 23,
        },
    })
}
