//! ggml's tensor types.

/// A tensor type: `elements` values are stored in a block of `bytes`.
#[derive(Debug, Clone, Copy)]
pub(in crate::checkpoint) struct GgmlType {
    pub id: u32,
    pub name: &'static str,
    pub elements: u64,
    pub bytes: u64,
}

/// The id, name, elements and bytes of each type.
///
/// Forks give clashing meanings to other ids, so their sizes are never guessed.
#[rustfmt::skip]
const KNOWN: [(u32, &str, u64, u64); 35] = [
    (0, "F32", 1, 4), (1, "F16", 1, 2), (2, "Q4_0", 32, 18), (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22), (7, "Q5_1", 32, 24), (8, "Q8_0", 32, 34), (9, "Q8_1", 32, 36),
    (10, "Q2_K", 256, 84), (11, "Q3_K", 256, 110), (12, "Q4_K", 256, 144), (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210), (15, "Q8_K", 256, 292), (16, "IQ2_XXS", 256, 66), (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98), (19, "IQ1_S", 256, 50), (20, "IQ4_NL", 32, 18), (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82), (23, "IQ4_XS", 256, 136), (24, "I8", 1, 1), (25, "I16", 1, 2),
    (26, "I32", 1, 4), (27, "I64", 1, 8), (28, "F64", 1, 8), (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2), (34, "TQ1_0", 256, 54), (35, "TQ2_0", 256, 66), (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36), (41, "Q1_0", 128, 18), (42, "Q2_0", 64, 18),
];

/// The layouts that are published under ids on which forks disagree.
const CONTESTED: [(u32, &str, u64, u64); 4] =
    [(42, "Q2_0", 64, 18), (42, "Q2_0_128", 128, 34), (43, "F8_E4M3", 1, 1), (43, "MXFP8", 32, 33)];

impl GgmlType {
    pub fn contested(id: u32) -> impl Iterator<Item = Self> {
        let layouts = CONTESTED.into_iter().filter(move |known| known.0 == id);
        layouts.map(|(id, name, elements, bytes)| Self { id, name, elements, bytes })
    }

    pub fn named(name: &str) -> Option<Self> {
        let (id, name, elements, bytes) = KNOWN.into_iter().chain(CONTESTED).find(|known| known.1 == name)?;
        Some(Self { id, name, elements, bytes })
    }

    /// Whether rows that are not whole blocks take the `room` that a fork's shorter last block would.
    pub fn may_have_short_blocks(self, dims: &[u64], room: u64) -> bool {
        let Some((&columns, others)) = dims.split_first() else { return false };
        let rows = others.iter().try_fold(1u64, |rows, &dim| rows.checked_mul(dim));
        let Some(row_bytes) = rows.and_then(|rows| room.checked_div(rows)) else { return false };
        !row_bytes.is_multiple_of(self.bytes)
            && row_bytes / self.bytes == columns / self.elements
            && columns > 0
    }

    pub fn of(id: u32) -> Option<Self> {
        let (id, name, elements, bytes) = KNOWN.into_iter().find(|known| known.0 == id)?;
        Some(Self { id, name, elements, bytes })
    }

    /// Some forks give this id smaller blocks.
    pub fn differs_between_forks(self) -> bool {
        self.id == 42
    }

    /// `None` unless the dimensions are positive, rows are whole blocks, and the size fits.
    pub fn tensor_bytes(self, dims: &[u64]) -> Option<u64> {
        let elements = dims.iter().try_fold(1u64, |elements, &dim| elements.checked_mul(dim))?;
        if elements == 0 || !dims.first()?.is_multiple_of(self.elements) {
            return None;
        }
        (elements / self.elements).checked_mul(self.bytes)
    }
}
