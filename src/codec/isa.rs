//! The choice of instructions, and the calls that depend on it.

use std::fmt;

use serde::Deserialize;

use super::ggml::{self, GgmlType};
#[cfg(target_arch = "aarch64")]
use super::neon;
use super::sink::Sink;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Dtype, fp8};
use crate::error::{Result, error};

/// Which instructions decode rows on the host. All give the same bits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DecoderKind {
    /// The widest that this processor has.
    #[default]
    Auto,
    /// Portable code.
    Scalar,
    /// AVX2.
    Avx2,
    /// AVX-512 with its BW extension.
    Avx512,
    /// NEON, on 64-bit ARM.
    Neon,
}

impl fmt::Display for DecoderKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        })
    }
}

/// An instruction set that this processor is known to have.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Isa(DecoderKind);

impl Isa {
    pub fn select(wanted: DecoderKind) -> Result<Self> {
        let available = [
            #[cfg(target_arch = "x86_64")]
            (DecoderKind::Avx512, is_x86_feature_detected!("avx512bw")),
            #[cfg(target_arch = "x86_64")]
            (DecoderKind::Avx2, is_x86_feature_detected!("avx2")),
            #[cfg(target_arch = "aarch64")]
            (DecoderKind::Neon, std::arch::is_aarch64_feature_detected!("neon")),
            (DecoderKind::Scalar, true),
        ];
        available
            .into_iter()
            .find(|&(kind, present)| present && (wanted == kind || wanted == DecoderKind::Auto))
            .map(|(kind, _)| Self(kind))
            .ok_or_else(|| {
                error!(Config, "rows.decoder is \"{wanted}\", which this processor lacks; use \"auto\"")
            })
    }

    pub fn kind(self) -> DecoderKind {
        self.0
    }

    /// Decodes whole blocks with SIMD. Returns `false` if it met a NaN code or there is no SIMD, and the
    /// scalar decoder must then do them.
    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused_variables))]
    pub(super) fn expand(
        self,
        codes: &[u8],
        ramp: &fp8::Ramp,
        scales: Option<&[u8]>,
        dtype: Dtype,
        out: &mut [u8],
    ) -> bool {
        match self.0 {
            // SAFETY: `select` detected AVX2.
            #[cfg(target_arch = "x86_64")]
            DecoderKind::Avx2 => unsafe { x86::expand_avx2(codes, ramp, scales, dtype, out) },
            // SAFETY: `select` detected AVX-512 BW, which implies AVX-512 F.
            #[cfg(target_arch = "x86_64")]
            DecoderKind::Avx512 => unsafe { x86::expand_avx512(codes, ramp, scales, dtype, out) },
            // SAFETY: `select` detected NEON.
            #[cfg(target_arch = "aarch64")]
            DecoderKind::Neon => unsafe { neon::expand(codes, ramp, scales, dtype, out) },
            _ => false,
        }
    }

    pub(super) fn dequantise(self, kind: GgmlType, row: &[u8], sink: Sink<'_>) {
        match self.0 {
            // SAFETY: `select` detected AVX2, or AVX-512 BW, which implies it.
            #[cfg(target_arch = "x86_64")]
            DecoderKind::Avx2 | DecoderKind::Avx512 => unsafe { ggml::blocks::decode_avx2(kind, row, sink) },
            // On ARM the compiler makes NEON of these loops, because every such processor has it.
            _ => ggml::blocks::decode(kind, row, sink),
        }
    }
}
