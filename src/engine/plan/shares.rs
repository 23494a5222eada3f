//! Every share and margin by which memory is divided. docs/sizing.md states them for users.

use bytesize::MIB;

/// The percentage of the free memory that may be taken. The rest is for other programs' next allocations, and for
/// the kernel's estimate being wrong.
pub(super) const USABLE_PERCENT: u64 = 88;

/// Headroom for a process's later allocations: 32 MiB plus 1/64 of the figure.
const MARGIN_BYTES: u64 = 32 * MIB;
const MARGIN_SHARE: u64 = 64;
/// Elastic slots leave other programs that margin, and 1/8 of what the slots hold. Where that is little, they leave 1/3,
/// up to 192 MiB: on a busy machine, shrinking can take a tenth of a second.
const NEIGHBOUR_SHARE: u64 = 8;
const SMALL_NEIGHBOUR_SHARE: u64 = 3;
const REACTION_BYTES: u64 = 192 * MIB;
/// Beside slots that cannot shrink, a context that is allocated as it grows gets 1/16 of what the program and the dense weights leave.
pub(super) const GROWING_CONTEXT_SHARE: u64 = 16;
/// A program holds a little more on some runs than on others, so the least figure adds 1/16 of what it holds.
pub(super) const VARIATION_SHARE: u64 = 16;
/// In a process that is measured, an engine with no elastic slots leaves 1/2 of its room for the process to grow in.
pub(super) const FIXED_SHARE: u64 = 2;
/// A context that the user has not sized may take 3/4 of the room, once it is full.
pub(super) const CONTEXT_QUARTERS: u64 = 3;
/// The fewest slots are taken to need 1/32 of the room. All the rest of what the context leaves may go to a batch.
pub(super) const LEAST_SLOTS_SHARE: u64 = 32;
/// Before the batch, a server's cache of prompts may take 1/3 of that, and so may its checkpoints. The cache then gets
/// what the batch leaves, up to 1/3 of the room.
pub(super) const SAVED_STATE_SHARE: u64 = 3;
/// With no figure, a server's experts get 1/2 of its spare memory. Its own cache of contexts takes the rest.
pub(super) const SERVER_SHARE: u64 = 2;

/// Beside experts that could use it too, the row cache gets 1/32, up to its default size. A token's rows are a
/// few small reads, whereas its experts are hundreds of megabytes.
pub(super) const ROW_CACHE_SHARE: u64 = 32;
pub(super) const DEFAULT_ROW_CACHE_BYTES: u64 = 256 * MIB;
/// What a table's scales may take when no setting says how much there is to spend.
pub(super) const DEFAULT_SCALE_BYTES: u64 = 64 * MIB;

/// At most about 1/16 of the slots are kept spare for hints.
pub(super) const HINT_SHARE: usize = 16;
/// Staging beyond one token's experts takes at most 1/16 of what the slots could have.
pub(super) const STAGING_SHARE: usize = 16;

pub(super) fn margin(total: u64) -> u64 {
    MARGIN_BYTES + total / MARGIN_SHARE
}

/// What elastic slots of this size leave other programs, beyond the margin.
pub(super) fn for_neighbours(slot_bytes: u64) -> u64 {
    (slot_bytes / NEIGHBOUR_SHARE).max((slot_bytes / SMALL_NEIGHBOUR_SHARE).min(REACTION_BYTES))
}

/// The slots that `bytes` hold, together with what those leave other programs.
pub(super) fn beside_neighbours(bytes: u64) -> u64 {
    let beside_share = |share: u64| bytes / (share + 1) * share;
    let beside_small_share = beside_share(SMALL_NEIGHBOUR_SHARE).max(bytes.saturating_sub(REACTION_BYTES));
    beside_share(NEIGHBOUR_SHARE).min(beside_small_share)
}

/// The least figure that holds `bytes` beside its margin.
pub(in crate::engine) fn least_figure(bytes: u64) -> u64 {
    let with_fixed_part = bytes.saturating_add(MARGIN_BYTES);
    with_fixed_part.saturating_add(with_fixed_part.div_ceil(MARGIN_SHARE - 1))
}

pub(super) fn usable(free_bytes: u64) -> u64 {
    (u128::from(free_bytes) * u128::from(USABLE_PERCENT) / 100) as u64
}

/// The row cache's part of `bytes`, if experts could use them all.
pub(super) fn for_rows(bytes: u64) -> u64 {
    (bytes / ROW_CACHE_SHARE).min(DEFAULT_ROW_CACHE_BYTES)
}
