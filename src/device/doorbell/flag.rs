//! The CPU's side of the doorbell's 64-bit word.
//!
//! | Bits | Meaning | Set by |
//! |---|---|---|
//! | 0 | the flag: the step's rows are staged | the CPU |
//! | 1 to 31 | the number of the step whose submit the stream has reached, or 0 | the stream, at a submit |
//! | 32 to 63 | 1 while a replay waits for the flag | the stream, at a replay |
//!
//! A submit overwrites the whole word, which clears a flag that no replay took. A replay sets the high half,
//! waits for the flag, decodes, and clears the word. The CPU raises the flag by a compare-and-swap on the
//! step's number, so a late raise cannot be taken for a later step's.
//!
//! tests/interleavings.rs compiles this file against loom's atomics.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::atomic::AtomicU64;

/// The flag's bit.
pub(crate) const RAISED: u64 = 1;

/// What the stream has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DoorbellState {
    /// Neither a submit nor a replay.
    Idle,
    /// The submit of this step, whose flag is not raised yet.
    Submitted(u32),
    /// A replay that no submit came before.
    UnannouncedReplay,
    /// The flag is raised, and no replay has finished with it.
    Raised { is_replay_waiting: bool },
}

/// What a submit has the stream write.
pub(crate) fn announcement(step: u32) -> u64 {
    u64::from(step << 1)
}

pub(crate) fn poll(word: &AtomicU64) -> DoorbellState {
    // One load, because two could see the halves of different replays.
    let word = word.load(Acquire);
    let step = word as u32 >> 1;
    let is_replay_waiting = word >> 32 != 0;
    if word & RAISED != 0 {
        DoorbellState::Raised { is_replay_waiting }
    } else if step != 0 {
        DoorbellState::Submitted(step)
    } else if is_replay_waiting {
        DoorbellState::UnannouncedReplay
    } else {
        DoorbellState::Idle
    }
}

/// Raises the flag, unless the stream has gone on to a later submit. It does that when the application
/// leaves this step's launch out.
pub(crate) fn raise(word: &AtomicU64, step: u32) {
    let raised = |word: u64| (word as u32 == step << 1).then_some(word | RAISED);
    let _ = word.fetch_update(AcqRel, Relaxed, raised);
}
