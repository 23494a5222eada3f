//! ggml's tensor types, decoded to the f32 values that the `gguf` package gives.
//!
//! Every product of an F16 scale is exact in f32, and no product or sum of them is subnormal, so
//! flushing subnormals changes nothing. MXFP4 values can be subnormal, so they come from a table.

pub(super) mod blocks;

/// In the order of the `CODEC_` numbers in expand_rows.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum GgmlType {
    F32,
    F16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Iq4Nl,
    Mxfp4,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Xs,
}

/// A type, its name, and the values and the bytes in one of its blocks.
const TYPES: [(GgmlType, &str, usize, usize); 15] = [
    (GgmlType::F32, "f32", 1, 4),
    (GgmlType::F16, "f16", 1, 2),
    (GgmlType::Q8_0, "q8_0", 32, 34),
    (GgmlType::Q4_0, "q4_0", 32, 18),
    (GgmlType::Q4_1, "q4_1", 32, 20),
    (GgmlType::Q5_0, "q5_0", 32, 22),
    (GgmlType::Q5_1, "q5_1", 32, 24),
    (GgmlType::Iq4Nl, "iq4_nl", 32, 18),
    (GgmlType::Mxfp4, "mxfp4", 32, 17),
    (GgmlType::Q2K, "q2_k", 256, 84),
    (GgmlType::Q3K, "q3_k", 256, 110),
    (GgmlType::Q4K, "q4_k", 256, 144),
    (GgmlType::Q5K, "q5_k", 256, 176),
    (GgmlType::Q6K, "q6_k", 256, 210),
    (GgmlType::Iq4Xs, "iq4_xs", 256, 136),
];

pub(crate) const IQ4_NL_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

impl GgmlType {
    pub(super) fn named(name: &str) -> Option<Self> {
        TYPES.iter().find(|known| known.1.eq_ignore_ascii_case(name)).map(|known| known.0)
    }

    pub(super) const fn name(self) -> &'static str {
        TYPES[self as usize].1
    }

    pub(crate) const fn block_values(self) -> usize {
        TYPES[self as usize].2
    }

    pub(crate) const fn block_bytes(self) -> usize {
        TYPES[self as usize].3
    }
}
