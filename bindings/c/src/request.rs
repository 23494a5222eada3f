//! The parts that requests share: sequences, and numbers that stand for choices.

use understage::{Dtype, Priority, Sequence};

use crate::pointer::{array, optional};
use crate::status::{Failure, Result, require};

/// A dtype: the stored bytes, neither decoded nor checked. A request's dtype has no default.
pub const UNDERSTAGE_RAW: u32 = 1;
/// A dtype: the value as BF16. An f32 value is rounded to nearest-even.
pub const UNDERSTAGE_BF16: u32 = 2;
/// A dtype: the value as f32.
pub const UNDERSTAGE_F32: u32 = 3;

/// A priority: a step that someone is waiting for. With 0, the request's size decides.
pub const UNDERSTAGE_DECODE: u32 = 1;
/// A priority: bulk work, which yields to decode at every stage.
pub const UNDERSTAGE_PREFILL: u32 = 2;

/// A flag for rows: `out` is a `CUdeviceptr` on the engine's GPU.
pub const UNDERSTAGE_OUT_ON_GPU: u64 = 1;
/// A flag for rows on the GPU: order their write on `stream`, where NULL is the default stream. They are
/// written after the work that the stream holds at the submit, and before any that is enqueued once the
/// completion has been taken. The CPU then never waits for the GPU. Neither the submit nor the wait may fall
/// inside a capture.
pub const UNDERSTAGE_ON_STREAM: u64 = 2;
/// A flag for an acquire: use the layer's chunk bank. The ids are then that bank's own.
pub const UNDERSTAGE_CHUNK_EXPERTS: u64 = 4;
/// A flag for a gate: the stream never waits for rows. Instead each submit blocks until the stream is idle
/// and the rows have arrived.
pub const UNDERSTAGE_FILL_BEFORE_LAUNCH: u64 = 8;
/// A flag for a gate's step: the new tokens are still on the GPU, and those in the sequences are only
/// placeholders. Before the submit, enqueue on the same stream a copy of the real ones to the gate's
/// `late_tokens`.
pub const UNDERSTAGE_LATE_TOKENS: u64 = 16;
/// A flag for an acquire: wait, first come first served, while others hold the slots that it needs. A blocking
/// call does not wait if its thread has taken a lease that still exists, because that could deadlock.
pub const UNDERSTAGE_WAIT_FOR_SLOTS: u64 = 32;
/// A flag for waves: hand the experts over as they land. In decode each miss is then a wave of its own.
pub const UNDERSTAGE_IN_LANDING_ORDER: u64 = 64;
/// A flag for a prefill's waves: load ahead into all the slots, which may evict what decode was using.
pub const UNDERSTAGE_BORROW_POOL: u64 = 128;

/// An expert id that names no expert. It is -1 as an `int32_t`, and so is its slot.
pub const UNDERSTAGE_NO_EXPERT: u32 = 0xFFFF_FFFF;

/// New tokens of one sequence. The engine keeps no sequence state, so a rollback or a fork needs no call.
#[repr(C)]
pub struct understage_sequence {
    /// What precedes the tokens, oldest first. Only the last few matter: see a table's `history`.
    pub history: *const u32,
    pub history_count: usize,
    pub tokens: *const u32,
    pub token_count: usize,
    /// NULL, or a byte for each token of the history and then of the new tokens: 0 if masked, else text.
    pub mask: *const u8,
}

/// Checked sequences, each with its mask as `bool`s.
pub(crate) struct Sequences<'a>(Vec<(Sequence<'a>, Option<Vec<bool>>)>);

impl Sequences<'_> {
    /// The array and its elements' fields must follow the header's rules for pointers.
    pub unsafe fn new(start: *const understage_sequence, count: usize, name: &str) -> Result<Self> {
        // SAFETY: see above.
        unsafe {
            let convert = |from: &understage_sequence| {
                let history = array(from.history, from.history_count, "a sequence's history")?;
                let tokens = array(from.tokens, from.token_count, "a sequence's tokens")?;
                let mask = optional(from.mask, || array(from.mask, history.len() + tokens.len(), "a mask"))?;
                Ok((
                    Sequence::new(history, tokens),
                    mask.map(|mask| mask.iter().map(|&byte| byte != 0).collect()),
                ))
            };
            array(start, count, name)?.iter().map(convert).collect::<Result<_>>().map(Self)
        }
    }

    pub fn list(&self) -> Vec<Sequence<'_>> {
        self.0
            .iter()
            .map(|(sequence, mask)| mask.as_ref().map_or(*sequence, |mask| sequence.mask(mask)))
            .collect()
    }
}

pub(crate) fn dtype(number: u32) -> Result<Dtype> {
    match number {
        UNDERSTAGE_RAW => Ok(Dtype::Raw),
        UNDERSTAGE_BF16 => Ok(Dtype::Bf16),
        UNDERSTAGE_F32 => Ok(Dtype::F32),
        _ => Err(Failure::argument(format_args!(
            "dtype is {number}, expected UNDERSTAGE_RAW, UNDERSTAGE_BF16 or UNDERSTAGE_F32"
        ))),
    }
}

pub(crate) fn priority(number: u32) -> Result<Option<Priority>> {
    match number {
        0 => Ok(None),
        UNDERSTAGE_DECODE => Ok(Some(Priority::Decode)),
        UNDERSTAGE_PREFILL => Ok(Some(Priority::Prefill)),
        _ => Err(Failure::argument(format_args!(
            "priority is {number}, expected 0, UNDERSTAGE_DECODE or UNDERSTAGE_PREFILL"
        ))),
    }
}

/// Which of the `known` flags are set. Any other is refused.
pub(crate) fn flags<const N: usize>(flags: u64, known: [u64; N]) -> Result<[bool; N]> {
    let all = known.iter().fold(0, |all, flag| all | flag);
    require!(flags & !all == 0, "flags is {flags:#x}, expected no bit outside {all:#x} in this struct");
    Ok(known.map(|flag| flags & flag != 0))
}

/// 0 means packed.
pub(crate) fn stride(bytes: usize) -> Option<usize> {
    (bytes > 0).then_some(bytes)
}

/// Calls a builder's method only if there is a value for it.
pub(crate) trait With: Sized {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }

    fn when(self, is_set: bool, set: impl FnOnce(Self) -> Self) -> Self {
        if is_set { set(self) } else { self }
    }
}

impl<B> With for B {}
