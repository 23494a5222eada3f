//! The fast decoder: a block's scales are read once, and its codes in runs that are vectorised.

use super::GgmlType::{self, *};
use super::IQ4_NL_LEVELS;
use crate::codec::float::widen_f16;
use crate::codec::fp4::MXFP4_VALUES;
use crate::codec::sink::Sink;

/// Codes are decoded in runs of this many. One shift unpacks a run, and no type changes scale within one.
const RUN: usize = 16;

/// [`decode`], compiled for wider vectors.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
pub fn decode_avx2(kind: GgmlType, row: &[u8], sink: Sink<'_>) {
    decode(kind, row, sink);
}

#[inline(always)]
pub fn decode(kind: GgmlType, row: &[u8], mut sink: Sink<'_>) {
    let sink = &mut sink;
    // A macro, because a closure that is not inlined would lose the caller's target features.
    macro_rules! each_block {
        ($kind:ident, $block:ident => $decode:expr) => {
            for $block in row.as_chunks::<{ $kind.block_bytes() }>().0 {
                $decode
            }
        };
    }
    match kind {
        F32 => {
            let values = row.as_chunks().0;
            sink.put_bits(values.len(), |at| u32::from_le_bytes(values[at]));
        }
        F16 => {
            let values = row.as_chunks().0;
            sink.put_bits(values.len(), |at| widen_f16(u16::from_le_bytes(values[at])));
        }
        Q8_0 => each_block!(Q8_0, block => centred(sink, half(block, 0), &bytes::<32>(block, 2), 0)),
        Q4_0 => each_block!(Q4_0, block => centred(sink, half(block, 0), &nibbles(block, 2), 8)),
        Q4_1 => each_block!(Q4_1, block => affine(sink, half(block, 0), &nibbles(block, 4), half(block, 2))),
        Q5_0 => each_block!(Q5_0, block => centred(sink, half(block, 0), &five_bits(block, 2), 16)),
        Q5_1 => {
            each_block!(Q5_1, block => affine(sink, half(block, 0), &five_bits(block, 4), half(block, 2)))
        }
        Iq4Nl => each_block!(Iq4Nl, block => iq4_nl(sink, block)),
        Iq4Xs => each_block!(Iq4Xs, block => iq4_xs(sink, block)),
        Mxfp4 => each_block!(Mxfp4, block => mxfp4(sink, block)),
        Q2K => each_block!(Q2K, block => q2_k(sink, block)),
        Q3K => each_block!(Q3K, block => q3_k(sink, block)),
        Q4K => each_block!(Q4K, block => q4_k(sink, block)),
        Q5K => each_block!(Q5K, block => q5_k(sink, block)),
        Q6K => each_block!(Q6K, block => q6_k(sink, block)),
    }
}

/// `scale * (code - centre)`, where the difference is a signed byte.
#[inline(always)]
fn centred<const N: usize>(sink: &mut Sink<'_>, scale: f32, codes: &[u8; N], centre: u8) {
    sink.put(N, |at| scale * f32::from(codes[at].wrapping_sub(centre) as i8));
}

#[inline(always)]
fn affine<const N: usize>(sink: &mut Sink<'_>, scale: f32, codes: &[u8; N], offset: f32) {
    sink.put(N, |at| scale * f32::from(codes[at]) + offset);
}

#[inline(always)]
fn bytes<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    *block[at..].first_chunk().expect("a field lies inside its block")
}

#[inline(always)]
fn half(block: &[u8], at: usize) -> f32 {
    f32::from_bits(widen_f16(u16::from_le_bytes(bytes(block, at))))
}

/// Extracts the same bit field from each of `N` consecutive bytes.
#[inline(always)]
fn field<const N: usize>(block: &[u8], at: usize, shift: usize, mask: u8) -> [u8; N] {
    let mut codes = bytes(block, at);
    for code in &mut codes {
        *code = *code >> shift & mask;
    }
    codes
}

/// Puts each of `high` above the `low_bits` bits of the matching `low`.
#[inline(always)]
fn joined<const N: usize>(mut low: [u8; N], high: [u8; N], low_bits: usize) -> [u8; N] {
    for (low, high) in low.iter_mut().zip(&high) {
        *low |= high << low_bits;
    }
    low
}

/// The low halves of 16 bytes, then their high halves.
#[inline(always)]
fn nibbles(block: &[u8], at: usize) -> [u8; 32] {
    let mut codes = [0; 32];
    codes[..RUN].copy_from_slice(&field::<RUN>(block, at, 0, 15));
    codes[RUN..].copy_from_slice(&field::<RUN>(block, at, 4, 15));
    codes
}

/// 32 codes of five bits. They are stored as 4 bytes of top bits, then 16 bytes of low nibbles.
#[inline(always)]
fn five_bits(block: &[u8], at: usize) -> [u8; 32] {
    let mut high = [0; 32];
    for (spread, byte) in high.as_chunks_mut().0.iter_mut().zip(bytes::<4>(block, at)) {
        // Spread the 8 bits over 8 bytes: copy the byte 8 times, and keep bit n of copy n. Adding 0x7F
        // then carries a kept bit to the top of its byte, from where it is shifted down.
        let kept = (u64::from(byte) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
        *spread = ((kept + 0x7F7F_7F7F_7F7F_7F7F) >> 7 & 0x0101_0101_0101_0101).to_le_bytes();
    }
    joined(nibbles(block, at + 4), high, 4)
}

/// The signed levels of 32 codes.
#[inline(always)]
fn iq4_levels(block: &[u8], at: usize) -> [u8; 32] {
    let mut levels = nibbles(block, at);
    for level in &mut levels {
        *level = IQ4_NL_LEVELS[usize::from(*level & 15)] as u8;
    }
    levels
}

#[inline(always)]
fn iq4_nl(sink: &mut Sink<'_>, block: &[u8]) {
    centred(sink, half(block, 0), &iq4_levels(block, 2), 0);
}

/// Eight groups of IQ4_NL's codes. Each has a 6-bit factor, whose top two bits are stored apart.
#[inline(always)]
fn iq4_xs(sink: &mut Sink<'_>, block: &[u8]) {
    for group in 0..8 {
        let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
        let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
        let factor = f32::from(low | high << 4) - 32.0;
        centred(sink, half(block, 0) * factor, &iq4_levels(block, 8 + 16 * group), 0);
    }
}

#[inline(always)]
fn mxfp4(sink: &mut Sink<'_>, block: &[u8]) {
    let values = &MXFP4_VALUES[usize::from(block[0])];
    let codes = nibbles(block, 1);
    sink.put_bits(32, |at| values[usize::from(codes[at] & 15)]);
}

/// A run of the two-bit fields that Q2_K, Q3_K and Q6_K pack alike.
#[inline(always)]
fn two_bits(block: &[u8], at: usize, run: usize) -> [u8; RUN] {
    field(block, at + run / 8 * 32 + run % 2 * RUN, run / 2 % 4 * 2, 3)
}

#[inline(always)]
fn q2_k(sink: &mut Sink<'_>, block: &[u8]) {
    let scale = half(block, 80);
    let minimum = half(block, 82);
    for run in 0..16 {
        let offset = -(minimum * f32::from(block[run] >> 4));
        affine(sink, scale * f32::from(block[run] & 15), &two_bits(block, 16, run), offset);
    }
}

#[inline(always)]
fn q3_k(sink: &mut Sink<'_>, block: &[u8]) {
    let scale = half(block, 108);
    for run in 0..16 {
        let low = block[96 + run % 8] >> (run / 8 * 4) & 15;
        let factor = (low | (block[104 + run % 4] >> (run / 4 * 2) & 3) << 4) as i8 - 32;
        let codes = joined(two_bits(block, 32, run), field(block, run % 2 * RUN, run / 2, 1), 2);
        centred(sink, scale * f32::from(factor), &codes, 4);
    }
}

/// The scale and the offset of each group of 32 in Q4_K and Q5_K, from twelve bytes of 6-bit factors.
#[inline(always)]
fn group_scales(block: &[u8]) -> [(f32, f32); 8] {
    let scale = half(block, 0);
    let minimum = half(block, 2);
    let packed = bytes::<12>(block, 4);
    let scaled = |factor: u8, offset: u8| (scale * f32::from(factor), -(minimum * f32::from(offset)));
    let mut groups = [(0.0, 0.0); 8];
    for group in 0..4 {
        let factor = packed[group];
        let offset = packed[4 + group];
        let shared = packed[8 + group];
        groups[group] = scaled(factor & 63, offset & 63);
        groups[4 + group] = scaled(shared & 15 | factor >> 6 << 4, shared >> 4 | offset >> 6 << 4);
    }
    groups
}

#[inline(always)]
fn q4_k(sink: &mut Sink<'_>, block: &[u8]) {
    for (group, (scale, offset)) in group_scales(block).into_iter().enumerate() {
        affine(sink, scale, &field::<32>(block, 16 + group / 2 * 32, group % 2 * 4, 15), offset);
    }
}

#[inline(always)]
fn q5_k(sink: &mut Sink<'_>, block: &[u8]) {
    for (group, (scale, offset)) in group_scales(block).into_iter().enumerate() {
        let low = field::<32>(block, 48 + group / 2 * 32, group % 2 * 4, 15);
        affine(sink, scale, &joined(low, field(block, 16, group, 1), 4), offset);
    }
}

#[inline(always)]
fn q6_k(sink: &mut Sink<'_>, block: &[u8]) {
    let scale = half(block, 208);
    for run in 0..16 {
        let low = field(block, run / 8 * 64 + run % 4 * RUN, run / 4 % 2 * 4, 15);
        let codes = joined(low, two_bits(block, 128, run), 4);
        centred(sink, scale * f32::from(block[192 + run] as i8), &codes, 32);
    }
}
