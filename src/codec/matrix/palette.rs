//! What the look-ups of each instruction set have in common.

/// The values that one step decodes.
pub(super) const FP8_STEP: usize = 32;
pub(super) const NIBBLE_STEP: usize = 16;

/// The BF16 values of the first 16 codes under one scale.
#[derive(Clone, Copy)]
pub(super) struct Palette<Table> {
    pub table: Table,
    pub is_ordinary: bool,
}
