//! The scalar decoder that [`Codec::decode`] is compared with. It computes each value from its formula,
//! with no look-up table and no SIMD.

use half::bf16;

use super::ggml;
use crate::codec::fp4::{self, MXFP4_BLOCK, NVFP4_BLOCK};
use crate::codec::{Codec, Dtype, InvalidCode, float, fp8};

/// Decodes one stored row into `out`, which has exactly the room for it.
pub(crate) fn decode(codec: &Codec, row: &[u8], dtype: Dtype, out: &mut [u8]) -> Result<(), InvalidCode> {
    match (codec, dtype) {
        (_, Dtype::Raw) | (Codec::Opaque, _) => out.copy_from_slice(row),
        (Codec::Ggml(kind), _) => store_f32(|column| ggml::value(*kind, row, column), dtype, out),
        (Codec::Nvfp4(scaled), _) => {
            let (codes, scales) = fp4::split(row, NVFP4_BLOCK);
            let code = |column: usize| codes[column / 2] >> (column % 2 * 4) & 15;
            let value = |column| fp4::nvfp4_value(code(column), scales[column / NVFP4_BLOCK], scaled.scale_2);
            store_f32(value, dtype, out);
        }
        (Codec::Fp4Blocks, _) => {
            let (codes, scales) = fp4::split(row, MXFP4_BLOCK);
            let code = |column: usize| codes[column / 2] >> (column % 2 * 4) & 15;
            store_f32(|column| fp4::e8m0_value(code(column), scales[column / MXFP4_BLOCK]), dtype, out);
        }
        (Codec::Scaled { unscaled, scale }, _) => {
            let mut values = vec![[0; 4]; out.len() / dtype.value_bytes()];
            decode(unscaled, row, Dtype::F32, values.as_flattened_mut())?;
            let product =
                |column: usize| float::widen_f32(u32::from_le_bytes(values[column])) * f64::from(*scale);
            store_f32(|column| float::round_to_f32(product(column)), dtype, out);
        }
        (Codec::Mxfp8, _) => {
            let blocks = row.chunks_exact(fp8::BLOCK + 1);
            let codes = blocks.clone().flat_map(|block| &block[1..]);
            let codes_then_scales: Vec<u8> = codes.chain(blocks.map(|block| &block[0])).copied().collect();
            decode(&Codec::Fp8Blocks, &codes_then_scales, dtype, out)?;
        }
        (Codec::Bf16, _) => {
            store_bf16(|column| u16::from_le_bytes([row[2 * column], row[2 * column + 1]]), dtype, out);
        }
        (Codec::Fp8(scaled), _) => {
            store_bf16(|column| fp8::scaled_value(row[column], scaled.scale), dtype, out)
        }
        (&Codec::Fp8Rows { scale_bytes }, _) => {
            let (codes, scale) = fp8::split_row_scale(row, scale_bytes);
            let product = |code| if fp8::is_nan(code) { f64::NAN } else { fp8::e4m3(code) * scale };
            let value = |column: usize| narrow(float::round_to_f32(product(codes[column])));
            store_bf16(value, dtype, out);
        }
        (Codec::Fp8Blocks, _) => {
            let values = fp8::finite_block_values(row).collect::<Result<Vec<u16>, _>>()?;
            store_bf16(|column| values[column], dtype, out);
        }
    }
    Ok(())
}

/// f32 bits to the bits of the nearest BF16.
fn narrow(bits: u32) -> u16 {
    bf16::from_f32(f32::from_bits(bits)).to_bits()
}

/// Writes each column's f32 bits as `dtype`, which is not `Raw`.
fn store_f32(bits: impl Fn(usize) -> u32, dtype: Dtype, out: &mut [u8]) {
    for (column, out) in out.chunks_exact_mut(dtype.value_bytes()).enumerate() {
        match dtype {
            Dtype::F32 => out.copy_from_slice(&bits(column).to_le_bytes()),
            _ => out.copy_from_slice(&narrow(bits(column)).to_le_bytes()),
        }
    }
}

/// Writes each column's BF16 bits as `dtype`, which is not `Raw`. A NaN keeps every bit.
fn store_bf16(bits: impl Fn(usize) -> u16, dtype: Dtype, out: &mut [u8]) {
    for (column, out) in out.chunks_exact_mut(dtype.value_bytes()).enumerate() {
        match dtype {
            Dtype::F32 => out.copy_from_slice(&(u32::from(bits(column)) << 16).to_le_bytes()),
            _ => out.copy_from_slice(&bits(column).to_le_bytes()),
        }
    }
}
