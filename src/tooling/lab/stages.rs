//! Single stages, on data in memory.

use std::hint::black_box;

use crate::codec::{Codec, DecoderKind, Dtype, Isa};
use crate::error::Result;
use crate::hash::constants::split_mix;
use crate::sys::Mapping;

/// Rows of one FP8 codec, and room for their BF16 values.
pub struct Fp8Rows {
    codec: Codec,
    isa: Isa,
    width: usize,
    /// As long as `out`, so that a plain copy can fill that from it.
    stored: Mapping,
    out: Mapping,
}

impl Fp8Rows {
    /// `rows` random rows each of Qwen's codec and of Engram's, in their published widths.
    pub fn both(rows: usize, decoder: DecoderKind) -> Result<[Self; 2]> {
        let published_scale = half::bf16::from_bits(0x3951).to_f32();
        let isa = Isa::select(decoder)?;
        Ok([
            Self::new(Codec::fp8(published_scale), 160, rows, isa)?,
            Self::new(Codec::Fp8Blocks, 256, rows, isa)?,
        ])
    }

    fn new(codec: Codec, width: usize, rows: usize, isa: Isa) -> Result<Self> {
        let mut stored = Mapping::new(rows * width * 2)?;
        let out = Mapping::new(rows * width * 2)?;
        for (at, byte) in stored.bytes_mut().iter_mut().enumerate() {
            let random = split_mix(0, at as u64) as u8;
            let is_code = at % codec.row_bytes(width) < width;
            // No code is NaN, and every scale is finite.
            *byte = if is_code { random - u8::from(random & 0x7F == 0x7F) } else { 112 + random % 16 };
        }
        Ok(Self { codec, isa, width, stored, out })
    }

    /// The name of the encoding.
    pub fn codec(&self) -> &'static str {
        self.codec.name()
    }

    /// What [`Self::decode`] and [`Self::copy`] each write.
    pub fn output_bytes(&self) -> usize {
        self.out.len()
    }

    /// Decodes every row, one call each, as the decoder does.
    pub fn decode(&mut self) {
        let rows = self.stored.bytes_mut().chunks_exact(self.codec.row_bytes(self.width));
        for (row, out) in rows.zip(self.out.bytes_mut().chunks_exact_mut(self.width * 2)) {
            self.codec.decode(self.isa, row, Dtype::Bf16, out).expect("the codes are finite");
        }
        black_box(self.out.bytes_mut());
    }

    /// Fills the same output with one `memcpy`.
    pub fn copy(&mut self) {
        black_box(self.out.bytes_mut()).copy_from_slice(self.stored.bytes_mut());
    }
}
