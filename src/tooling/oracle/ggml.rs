//! ggml's types, one value at a time, from its formula.

use half::f16;

use crate::codec::float::result_bits;
use crate::codec::fp4::mxfp4_value;
use crate::codec::ggml::{GgmlType, IQ4_NL_LEVELS};

/// The f32 bits of the value in `column` of a stored row.
pub(super) fn value(kind: GgmlType, row: &[u8], column: usize) -> u32 {
    let block = &row[column / kind.block_values() * kind.block_bytes()..];
    let at = column % kind.block_values();
    // The value's group of 32 in its block, its place in that group, and its run of 16.
    let group = at / 32;
    let lane = at % 32;
    let run = at / 16;

    let half = |byte: usize| f16::from_le_bytes([block[byte], block[byte + 1]]);
    let scale = |byte: usize| half(byte).to_f32();
    let bits = |byte: usize, shift: usize, count: u32| i32::from(block[byte] >> shift) % (1 << count);
    let signed = |byte: usize| f32::from(block[byte] as i8);
    let nibble = |codes: usize| bits(codes + lane % 16, lane / 16 * 4, 4);
    let five_bits = |high: usize| nibble(high + 4) + 16 * bits(high + lane / 8, lane % 8, 1);
    let two_bits = |codes: usize| bits(codes + group / 4 * 32 + lane, group % 4 * 2, 2);
    let k_nibble = |codes: usize| bits(codes + group / 2 * 32 + lane, group % 2 * 4, 4);
    let k_affine = |code: i32| {
        let [factor, minimum] = [0, 4].map(|which| match group {
            ..4 => bits(4 + which + group, 0, 6),
            _ => bits(8 + group, which, 4) + 16 * bits(which + group, 6, 2),
        });
        scale(0) * factor as f32 * code as f32 - scale(2) * minimum as f32
    };

    result_bits(match kind {
        GgmlType::F32 => return u32::from_le_bytes([block[0], block[1], block[2], block[3]]),
        GgmlType::F16 if half(0).is_nan() => {
            let stored = u32::from(half(0).to_bits());
            return stored >> 15 << 31 | 0x7F80_0000 | (stored % 1024) << 13;
        }
        GgmlType::F16 => scale(0),
        GgmlType::Q8_0 => scale(0) * signed(2 + lane),
        GgmlType::Q4_0 => scale(0) * (nibble(2) - 8) as f32,
        GgmlType::Q4_1 => scale(0) * nibble(4) as f32 + scale(2),
        GgmlType::Q5_0 => scale(0) * (five_bits(2) - 16) as f32,
        GgmlType::Q5_1 => scale(0) * five_bits(4) as f32 + scale(2),
        GgmlType::Iq4Nl => scale(0) * f32::from(IQ4_NL_LEVELS[nibble(2) as usize]),
        GgmlType::Iq4Xs => {
            let factor =
                bits(4 + group / 2, group % 2 * 4, 4) + 16 * bits(2 + group / 4, group % 4 * 2, 2) - 32;
            scale(0) * factor as f32 * f32::from(IQ4_NL_LEVELS[nibble(8 + 16 * group) as usize])
        }
        GgmlType::Mxfp4 => return mxfp4_value(nibble(1) as u8, block[0]),
        GgmlType::Q2K => {
            scale(80) * bits(run, 0, 4) as f32 * two_bits(16) as f32 - scale(82) * bits(run, 4, 4) as f32
        }
        GgmlType::Q3K => {
            let factor = bits(96 + run % 8, run / 8 * 4, 4) + 16 * bits(104 + run % 4, run / 4 * 2, 2) - 32;
            scale(108) * factor as f32 * (two_bits(32) + 4 * bits(lane, group, 1) - 4) as f32
        }
        GgmlType::Q4K => k_affine(k_nibble(16)),
        GgmlType::Q5K => k_affine(k_nibble(48) + 16 * bits(16 + lane, group, 1)),
        GgmlType::Q6K => {
            let low = bits(group / 4 * 64 + group % 2 * 32 + lane, group % 4 / 2 * 4, 4);
            scale(208) * signed(192 + run) * (low + 16 * two_bits(128) - 32) as f32
        }
    })
}
