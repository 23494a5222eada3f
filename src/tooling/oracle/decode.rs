//! The scalar decoder that [`Codec::decode`] is compared with. It computes each value from its formula,
//! with no look-up table and no SIMD.

use half::bf16;

use super::ggml;
use crate::codec::fp4::{self, NVFP4_BLOCK};
use crate::codec::{Codec, Dtype, InvalidCode, float, fp8};

/// Decodes one stored row into `out`, which has exactly the room for it.
pub(crate) fn decode(codec: &Codec, row: &[u8], dtype: Dtype, out: &mut [u8]) -> Result<(), InvalidCode> {
    match (codec, dtype) {
        (_, Dtype::Raw) | (Codec::Opaque, _) => out.copy_from_slice(row),
        (Codec::Ggml(kind), _) => store_f32(|column| ggml::value(*kind, row, column), dtype, out),
        (Codec::Nvfp4(scaled), _) => {
            let (codes, scales) = fp4::split_nvfp4(row);
            let code = |column: usize| codes[column / 2] >> (column % 2 * 4) & 15;
            let value = |column| fp4::nvfp4_value(code(column), scales[column / NVFP4_BLOCK], scaled.scale_2);
            store_f32(value, dtype, out);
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
