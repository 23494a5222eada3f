//! The registered host memory through which a graph gate's thread and a stream signal each other.
//!
//! The stream shows which step it has reached. The CPU stages that step's rows and raises a flag, for which
//! the stream waits; [`flag`] has the details. Raising needs no driver call, so a stream that is waiting can
//! never hold it up.

pub(super) mod flag;

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{self, AtomicU32, AtomicU64};

pub(crate) use flag::DoorbellState;

use crate::memory::Buffer;

/// In place of a count of lines, this tells a replay that no submit came before it.
pub(super) const NO_STEP: u32 = u32::MAX;

// The memory is an array of u32s, and these are indices into it.
/// The low half of the word that holds the flag.
pub(super) const WORD: usize = 0;
/// Its high half.
pub(super) const REPLAY_WAITING: usize = 1;
/// How many lines the step has. This and the next three are the kernel's `Tally`.
pub(super) const LINES: usize = 16;
const OVERFLOWED: usize = 17;
const UNANNOUNCED: usize = 18;
const FLAG_DOWN: usize = 19;
/// The late tokens, from here to the end.
const TOKENS: usize = 32;

/// How a replay did not fit its step, as the kernel saw it.
#[derive(PartialEq)]
pub(crate) enum Mismatch {
    TooFewLines,
    NoStep,
    /// The stream did not wait for the flag.
    FlagDown,
}

pub(crate) struct Doorbell {
    memory: Buffer,
}

impl Doorbell {
    /// Steps are numbered from 1 to this, and then from 1 again.
    pub const LAST_STEP: u32 = u32::MAX >> 1;

    /// Whether `step` comes after `other`, allowing for the numbers wrapping around.
    pub fn is_later(step: u32, other: u32) -> bool {
        (1..Self::LAST_STEP / 2).contains(&(step.wrapping_sub(other) & Self::LAST_STEP))
    }

    /// The memory that it needs for steps of up to this many tokens.
    pub fn bytes(max_tokens: usize) -> usize {
        (TOKENS + max_tokens) * size_of::<u32>()
    }

    /// `memory` is registered with the accelerator.
    pub fn new(memory: Buffer) -> Self {
        let is_aligned = memory.address().is_multiple_of(align_of::<AtomicU64>());
        assert!(
            memory.is_on_host() && is_aligned && memory.len() >= Self::bytes(0),
            "it can hold the atomics"
        );
        let doorbell = Self { memory };
        doorbell.reset();
        doorbell
    }

    /// No stream may be using it.
    pub(super) fn reset(&self) {
        self.word().store(0, Relaxed);
        self.cell(LINES).store(NO_STEP, Relaxed);
    }

    pub(super) fn host_address(&self, index: usize) -> usize {
        self.memory.address() + index * size_of::<u32>()
    }

    /// Where the accelerator finds the u32 with this index.
    pub(super) fn mapped_address(&self, index: usize) -> usize {
        self.memory.mapped_address().expect("the doorbell is registered") + index * size_of::<u32>()
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned and in bounds, and the CPU reaches it only through this.
        unsafe { AtomicU64::from_ptr(with_exposed_provenance_mut(self.host_address(WORD))) }
    }

    fn cell(&self, index: usize) -> &AtomicU32 {
        assert!(
            (LINES..self.memory.len() / size_of::<u32>()).contains(&index),
            "the cell is in the doorbell"
        );
        // SAFETY: the cell is aligned and in bounds, and the CPU reaches this memory only through atomics.
        unsafe { AtomicU32::from_ptr(with_exposed_provenance_mut(self.host_address(index))) }
    }

    /// Shows `step` at once. This stands in for the stream's own write, where streams cannot write.
    pub(super) fn announce(&self, step: u32) {
        self.word().store(flag::announcement(step), Release);
    }

    /// Whether a replay has arrived, or the flag has been raised, since `step` was announced.
    pub(super) fn has_changed_since_announcing(&self, step: u32) -> bool {
        self.word().load(Acquire) != flag::announcement(step)
    }

    pub fn poll(&self) -> DoorbellState {
        flag::poll(self.word())
    }

    /// Lets the replay of `step` decode `lines` lines and zero the rest. With none, the step has failed, and its
    /// replay gets NaNs. Step 0 is an unannounced replay.
    pub fn raise(&self, step: u32, lines: Option<usize>) {
        // Mirrors expand_rows.cu.
        const FAILED_STEP: u32 = u32::MAX - 1;
        self.cell(LINES).store(lines.map_or(FAILED_STEP, |lines| lines as u32), Relaxed);
        flag::raise(self.word(), step);
    }

    /// What replays have found since this was last called.
    pub fn take_mismatches(&self) -> Vec<Mismatch> {
        let mut found = Vec::new();
        let reports = [
            (FLAG_DOWN, Mismatch::FlagDown),
            (OVERFLOWED, Mismatch::TooFewLines),
            (UNANNOUNCED, Mismatch::NoStep),
        ];
        for (index, mismatch) in reports {
            // The load spares each step a write to memory that the accelerator is about to read.
            if self.cell(index).load(Relaxed) != 0 && self.cell(index).swap(0, Relaxed) != 0 {
                found.push(mismatch);
            }
        }
        found
    }

    /// Where the application has the stream copy late tokens to.
    pub fn token_address(&self) -> usize {
        self.host_address(TOKENS)
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        (TOKENS..self.memory.len() / size_of::<u32>()).map(|index| self.cell(index).load(Relaxed))
    }
}
