//! Stored rows and matrices to values. Everything here is a pure function.
//!
//! # Adding a codec
//!
//! 1. Add a variant to `Codec`, or to `GgmlType` for one of ggml's. Give it a name, a block size and a decoder. If
//!    some codes must be refused, refuse them in `Codec::check` too, which is all that runs before a GPU decodes.
//! 2. Write its formula, with no tables or SIMD, in `src/tooling/oracle/`.
//! 3. Give it a number in `Codec::kernel_number`, decode that number in `src/device/cuda/expand_rows.cu`, and run
//!    `tools/build_ptx.py`.
//! 4. Choose it where `src/checkpoint/` reads a tensor's type.
//! 5. Add vectors from an outside decoder with `tools/make_codec_vectors.py`. The tests in `src/codec/tests/`
//!    compare them with the oracle, each host decoder, and the kernel compiled for the CPU.

pub(crate) mod float;
pub(crate) mod fp4;
pub(crate) mod fp8;
pub(crate) mod ggml;
mod isa;
mod matrix;
#[cfg(target_arch = "aarch64")]
mod neon;
mod sink;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Arc;

use fp4::{MXFP4_BLOCK, NVFP4_BLOCK, ScaledFp4};
pub(crate) use fp8::InvalidCode;
use fp8::{BLOCK, ScaledFp8};
use ggml::GgmlType;
pub use isa::DecoderKind;
pub(crate) use isa::Isa;
pub use matrix::QuantisedMatrix;
use sink::Sink;

/// The form in which rows are delivered. Values are little-endian.
///
/// An FP8 table's values are BF16, as the model's reference code computes them. FP4 and ggml's
/// types give f32, the latter with the bits of the `gguf` package, times the table's scale if it has one.
/// The host and a GPU agree on every
/// bit: a NaN that comes from a scale is `0x7FC0_0000`, and one that is stored as F32, F16 or BF16
/// keeps its sign and as much of its payload as fits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dtype {
    /// The stored bytes, neither decoded nor checked.
    Raw,
    /// The value as BF16. An f32 value is rounded to nearest-even.
    Bf16,
    /// The value as f32. A BF16 value is widened.
    F32,
}

impl Dtype {
    pub(crate) fn value_bytes(self) -> usize {
        match self {
            Self::Raw => 1,
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }
}

/// How a table's rows are stored.
#[derive(Debug, Clone)]
pub(crate) enum Codec {
    Bf16,
    /// E4M3 codes under one scale for the table. NaN codes decode to NaN, as in the reference.
    Fp8(Arc<ScaledFp8>),
    /// E4M3 codes, then an E8M0 scale for every 32. Anything not finite is refused.
    Fp8Blocks,
    /// The same values, with each scale before its 32 codes.
    Mxfp8,
    /// E4M3 codes, then one scale of 2 bytes (BF16) or 4 (f32). NaN codes and scales decode to NaN.
    Fp8Rows {
        scale_bytes: usize,
    },
    /// Pairs of E2M1 codes, then an E4M3 scale for every 16, under a second scale for the table.
    Nvfp4(Arc<ScaledFp4>),
    /// Pairs of E2M1 codes, then an E8M0 scale for every 32.
    Fp4Blocks,
    Ggml(GgmlType),
    /// The f32 values of `Bf16` or `Ggml`, times one scale for the table.
    Scaled {
        unscaled: Arc<Codec>,
        scale: f32,
    },
    /// Bytes that only the application understands. A row's width is its number of bytes.
    Opaque,
}

impl Codec {
    /// `scale` must be finite and positive.
    pub fn fp8(scale: f32) -> Self {
        Self::Fp8(Arc::new(ScaledFp8::new(scale)))
    }

    /// `scale_2` must be finite and positive.
    pub fn nvfp4(scale_2: f32) -> Self {
        Self::Nvfp4(Arc::new(ScaledFp4::new(scale_2)))
    }

    /// The codec for one of ggml's type names, such as `Q4_K`, in either case.
    pub fn ggml(type_name: &str) -> Option<Self> {
        let is_bf16 = type_name.eq_ignore_ascii_case(Self::Bf16.name());
        if is_bf16 { Some(Self::Bf16) } else { GgmlType::named(type_name).map(Self::Ggml) }
    }

    /// For one of [`Self::ggml`]'s. `scale` must be finite and positive.
    pub fn scaled(self, scale: f32) -> Self {
        Self::Scaled { unscaled: Arc::new(self), scale }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp8(_) => "e4m3",
            Self::Fp8Blocks => "e4m3_e8m0_32_row264",
            Self::Fp8Rows { scale_bytes: 2 } => "e4m3_row_bf16",
            Self::Fp8Rows { .. } => "e4m3_row_f32",
            Self::Nvfp4(_) => "nvfp4",
            Self::Mxfp8 => "mxfp8",
            Self::Fp4Blocks => "e2m1_e8m0_32",
            Self::Ggml(kind) => kind.name(),
            Self::Scaled { unscaled, .. } => unscaled.name(),
            Self::Opaque => "opaque",
        }
    }

    /// Whether rows can be delivered as anything but [`Dtype::Raw`].
    pub fn decodes(&self) -> bool {
        !matches!(self, Self::Opaque)
    }

    /// The values and the bytes in the smallest whole part of a row.
    fn block(&self) -> (usize, usize) {
        match self {
            Self::Bf16 => (1, 2),
            Self::Fp8(_) | Self::Fp8Rows { .. } | Self::Opaque => (1, 1),
            Self::Fp8Blocks | Self::Mxfp8 => (BLOCK, BLOCK + 1),
            Self::Fp4Blocks => (MXFP4_BLOCK, MXFP4_BLOCK / 2 + 1),
            Self::Scaled { unscaled, .. } => unscaled.block(),
            Self::Nvfp4(_) => (NVFP4_BLOCK, NVFP4_BLOCK / 2 + 1),
            Self::Ggml(kind) => (kind.block_values(), kind.block_bytes()),
        }
    }

    /// What a row's width must be a multiple of.
    pub fn width_multiple(&self) -> usize {
        self.block().0
    }

    pub fn row_bytes(&self, width: usize) -> usize {
        width / self.width_multiple() * self.block().1 + self.trailer_bytes()
    }

    /// The width of a row of `row_bytes`, if there is such a row.
    pub fn width_of(&self, row_bytes: usize) -> Option<usize> {
        let (block_values, block_bytes) = self.block();
        let body_bytes = row_bytes.checked_sub(self.trailer_bytes())?;
        (body_bytes > 0 && body_bytes.is_multiple_of(block_bytes))
            .then(|| body_bytes / block_bytes * block_values)
    }

    /// The bytes that a row has after its blocks.
    fn trailer_bytes(&self) -> usize {
        if let Self::Fp8Rows { scale_bytes } = self { *scale_bytes } else { 0 }
    }

    /// Its `CODEC_` number in expand_rows.cu.
    pub fn kernel_number(&self) -> u32 {
        match self {
            Self::Opaque => 0,
            Self::Bf16 => 1,
            Self::Fp8(_) => 2,
            Self::Fp8Blocks => 3,
            Self::Nvfp4(_) => 4,
            Self::Ggml(kind) => 5 + *kind as u32,
            Self::Fp8Rows { scale_bytes: 2 } => 20,
            Self::Fp8Rows { .. } => 21,
            Self::Mxfp8 => 22,
            Self::Fp4Blocks => 23,
            Self::Scaled { unscaled, .. } => 256 + unscaled.kernel_number(),
        }
    }

    /// The table's scale, if a device must multiply by it.
    pub fn kernel_scale(&self) -> f32 {
        match self {
            Self::Nvfp4(scaled) => scaled.scale_2,
            Self::Scaled { scale, .. } => *scale,
            _ => 1.0,
        }
    }

    /// The BF16 bits of every FP8 code, or of every scale and code, for a device to look up.
    pub fn value_table(&self) -> &[u16] {
        match self {
            Self::Fp8(scaled) => &scaled.values,
            Self::Fp8Blocks | Self::Mxfp8 => fp8::block_values(),
            Self::Bf16
            | Self::Fp8Rows { .. }
            | Self::Nvfp4(_)
            | Self::Fp4Blocks
            | Self::Ggml(_)
            | Self::Scaled { .. }
            | Self::Opaque => &[],
        }
    }

    /// Refuses exactly the rows that [`Self::decode`] refuses.
    pub fn check(&self, row: &[u8], dtype: Dtype) -> Result<(), InvalidCode> {
        match self {
            Self::Fp8Blocks if dtype != Dtype::Raw => fp8::check_blocks(row),
            Self::Mxfp8 if dtype != Dtype::Raw => {
                (0..).zip(fp8::mxfp8_blocks(row)).try_for_each(|(index, block)| {
                    fp8::check_blocks(&block).map_err(|fault| fault.in_block(index))
                })
            }
            _ => Ok(()),
        }
    }

    /// Decodes one row into `out`, which has exactly the room for it. `dtype` is `Raw` unless the
    /// codec [decodes](Self::decodes).
    pub fn decode(&self, isa: Isa, row: &[u8], dtype: Dtype, out: &mut [u8]) -> Result<(), InvalidCode> {
        match (self, dtype) {
            (_, Dtype::Raw) | (Self::Opaque, _) | (Self::Bf16, Dtype::Bf16) => out.copy_from_slice(row),
            (Self::Ggml(kind), _) => isa.dequantise(*kind, row, Sink::new(dtype, out)),
            (Self::Nvfp4(scaled), _) => {
                fp4::decode::<NVFP4_BLOCK>(&scaled.values, row, Sink::new(dtype, out))
            }
            (Self::Fp4Blocks, _) => fp4::decode::<MXFP4_BLOCK>(&fp4::E8M0_VALUES, row, Sink::new(dtype, out)),
            (Self::Scaled { unscaled, scale }, _) => {
                unscaled.decode_scaled(isa, row, *scale, Sink::new(dtype, out))?
            }
            (Self::Mxfp8, _) => {
                let outputs = out.chunks_exact_mut(BLOCK * dtype.value_bytes());
                for (index, (block, out)) in fp8::mxfp8_blocks(row).zip(outputs).enumerate() {
                    Self::Fp8Blocks.decode(isa, &block, dtype, out).map_err(|fault| fault.in_block(index))?;
                }
            }
            (Self::Bf16, _) => store(bf16_values(row), dtype, out),
            (Self::Fp8(scaled), _) => {
                let whole = row.len() - row.len() % BLOCK;
                let expand = |ramp| isa.expand(&row[..whole], ramp, None, dtype, out);
                let done = if scaled.ramp.as_ref().is_some_and(expand) { whole } else { 0 };
                let rest = row[done..].iter().map(|&code| scaled.values[usize::from(code)]);
                store(rest, dtype, &mut out[done * dtype.value_bytes()..]);
            }
            (&Self::Fp8Rows { scale_bytes }, _) => {
                let (codes, scale) = fp8::split_row_scale(row, scale_bytes);
                let values = &*fp8::CODE_VALUES;
                store(
                    codes.iter().map(|&code| fp8::round_product(values[usize::from(code)] * scale)),
                    dtype,
                    out,
                );
            }
            (Self::Fp8Blocks, _) => {
                let (codes, scales) = fp8::split_blocks(row);
                let is_simple = scales.iter().all(|scale| fp8::SIMPLE_SCALES.contains(scale));
                if !(is_simple && isa.expand(codes, &fp8::UNIT_RAMP, Some(scales), dtype, out)) {
                    fp8::check_blocks(row)?;
                    let outputs = out.chunks_exact_mut(BLOCK * dtype.value_bytes());
                    for ((codes, &scale), out) in codes.chunks_exact(BLOCK).zip(scales).zip(outputs) {
                        let values = &fp8::block_values()[usize::from(scale) * 256..][..256];
                        store(codes.iter().map(|&code| values[usize::from(code)]), dtype, out);
                    }
                }
            }
        }
        Ok(())
    }

    /// Each product is exact in f64, so it is rounded once, as f32 arithmetic would.
    fn decode_scaled(&self, isa: Isa, row: &[u8], scale: f32, mut sink: Sink<'_>) -> Result<(), InvalidCode> {
        // Every block size divides this.
        const PIECE: usize = 256;
        let (block_values, block_bytes) = self.block();
        let scale = float::widen_f32(scale.to_bits());
        let mut buffer = [[0; 4]; PIECE];
        for piece in row.chunks(self.row_bytes(PIECE)) {
            let values = &mut buffer[..piece.len() / block_bytes * block_values];
            self.decode(isa, piece, Dtype::F32, values.as_flattened_mut())?;
            let product = |at: usize| float::widen_f32(u32::from_le_bytes(values[at])) * scale;
            sink.put_bits(values.len(), |at| float::round_to_f32(product(at)));
        }
        Ok(())
    }
}

fn bf16_values(row: &[u8]) -> impl Iterator<Item = u16> {
    row.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes))
}

/// Writes BF16 bit patterns as `dtype`, which is not `Raw`.
fn store(values: impl Iterator<Item = u16>, dtype: Dtype, out: &mut [u8]) {
    if dtype == Dtype::F32 {
        for (out, bits) in out.as_chunks_mut().0.iter_mut().zip(values) {
            *out = (u32::from(bits) << 16).to_le_bytes();
        }
    } else {
        for (out, bits) in out.as_chunks_mut().0.iter_mut().zip(values) {
            *out = bits.to_le_bytes();
        }
    }
}
