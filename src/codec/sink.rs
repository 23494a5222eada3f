//! Writes runs of f32 bits into a row of the caller's type.

use super::Dtype;
use super::float::{result_bits, round_to_bf16};

pub(super) struct Sink<'a> {
    dtype: Dtype,
    rest: &'a mut [u8],
}

impl<'a> Sink<'a> {
    /// `dtype` is not `Raw`.
    pub fn new(dtype: Dtype, out: &'a mut [u8]) -> Self {
        Self { dtype, rest: out }
    }

    /// Appends `bits(0)` to `bits(count - 1)`. Inlined, these are the loops that are vectorised.
    #[inline(always)]
    pub fn put_bits(&mut self, count: usize, bits: impl Fn(usize) -> u32) {
        if self.dtype == Dtype::F32 {
            for (at, out) in self.take(count).iter_mut().enumerate() {
                *out = bits(at).to_le_bytes();
            }
        } else {
            for (at, out) in self.take(count).iter_mut().enumerate() {
                *out = round_to_bf16(bits(at)).to_le_bytes();
            }
        }
    }

    /// As [`Self::put_bits`], for computed values.
    #[inline(always)]
    pub fn put(&mut self, count: usize, value: impl Fn(usize) -> f32) {
        self.put_bits(count, |at| result_bits(value(at)));
    }

    #[inline(always)]
    fn take<const BYTES: usize>(&mut self, count: usize) -> &'a mut [[u8; BYTES]] {
        let (taken, rest) = std::mem::take(&mut self.rest).split_at_mut(count * BYTES);
        self.rest = rest;
        &mut taken.as_chunks_mut().0[..count]
    }
}
