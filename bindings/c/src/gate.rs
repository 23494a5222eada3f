//! Table rows for a CUDA graph.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;
use std::time::Duration;

use understage::{CudaStream, Device, Gate, GateOptions, GateStep};

use crate::cancel::{token, understage_cancel_token};
use crate::engine::{engine_of, understage_engine};
use crate::opening::understage_memory;
use crate::pointer::{Out, borrow, selection};
use crate::request::{
    self, Sequences, UNDERSTAGE_FILL_BEFORE_LAUNCH, UNDERSTAGE_LATE_TOKENS, With, dtype, flags,
    understage_sequence,
};
use crate::status::{guard, understage_status};
use crate::tagged::{read, report, tagged};

/// A place in captured CUDA graphs at which the stream waits for one table's rows, and decodes them.
///
/// Record it into each graph. Then for each step submit, launch one of the graphs on the same stream, and
/// check before you trust its results. A replay never hangs: after an error, a cancellation, a timeout or
/// the engine's shutdown, and if no submit came before it, it gets NaNs, with every bit set.
pub struct understage_gate {
    gate: Gate,
    device: Device,
}

/// What a gate delivers.
#[repr(C)]
pub struct understage_gate_options {
    pub struct_size: usize,
    pub table: usize,
    /// The most tokens in a step, from 1 to 2,048.
    pub max_tokens: u32,
    pub dtype: u32,
    /// Only these heads, in this order. NULL means all.
    pub heads: *const usize,
    pub head_count: usize,
    /// How long a step's rows may take before its replay gets zeros instead. 0 means 10 s.
    pub timeout_us: u64,
    /// UNDERSTAGE_FILL_BEFORE_LAUNCH.
    pub flags: u64,
}

/// The tokens of one replay. There may be none.
#[repr(C)]
pub struct understage_gate_step {
    pub struct_size: usize,
    pub sequences: *const understage_sequence,
    pub sequence_count: usize,
    /// UNDERSTAGE_LATE_TOKENS.
    pub flags: u64,
    /// May be NULL.
    pub cancel: *const understage_cancel_token,
}

/// What a gate settled on.
#[repr(C)]
pub struct understage_gate_info {
    pub struct_size: usize,
    /// Page-locked host memory for `max_tokens` tokens. See UNDERSTAGE_LATE_TOKENS.
    pub late_tokens: *mut u32,
    /// 1 if the stream waits for the rows, and 0 if each submit does.
    pub waits_on_gpu: u64,
}

tagged!(understage_gate_options, flags);
tagged!(understage_gate_step, cancel);
tagged!(understage_gate_info, waits_on_gpu);

/// Makes a gate on the engine's GPU. It takes page-locked host memory outside the budget: about the size of
/// the stored rows of `max_tokens` tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gate_new(
    engine: *const understage_engine,
    options: *const understage_gate_options,
    gate: *mut *mut understage_gate,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(gate, "gate")?;
        let engine = engine_of(engine)?;
        let from = read(options, "options")?;
        let [fills_first] = flags(from.flags, [UNDERSTAGE_FILL_BEFORE_LAUNCH])?;
        let options = GateOptions::new(from.table, from.max_tokens as usize, dtype(from.dtype)?)
            .with(selection(from.heads, from.head_count, "heads")?, GateOptions::heads)
            .with(
                (from.timeout_us > 0).then(|| Duration::from_micros(from.timeout_us)),
                GateOptions::timeout,
            );
        let options = if fills_first { options.fill_before_launch() } else { options };
        out.give(understage_gate { gate: engine.gate(&options)?, device: engine.device() });
        Ok(())
    })
}

/// Where late tokens go, and whether the stream or each submit waits for the rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gate_describe(
    gate: *const understage_gate,
    info: *mut understage_gate_info,
) -> understage_status {
    let describe = |understage_gate { gate, .. }: &understage_gate| {
        let late_tokens = with_exposed_provenance_mut(gate.late_tokens());
        Ok(understage_gate_info { struct_size: 0, late_tokens, waits_on_gpu: gate.waits_on_gpu().into() })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(gate, "gate", info, "info", describe) }
}

/// Enqueues "wait for the rows, then decode them" on `stream`. If the stream is being captured, that becomes
/// part of the graph. If it is not, that runs at once, in place of a launch.
///
/// It writes [token][head][value] for `tokens` tokens to the `CUdeviceptr` `out`, `stride` bytes apart, or
/// packed if that is 0. Tokens beyond those of a step get zeros. The gate and `out` must outlive every
/// launch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gate_record(
    gate: *const understage_gate,
    stream: *mut c_void,
    out: *mut c_void,
    out_bytes: usize,
    tokens: usize,
    stride: usize,
) -> understage_status {
    // SAFETY: the header's rules for pointers, and the lifetimes that the comment above asks for.
    guard(|| unsafe {
        let understage_gate { gate, device } = borrow(gate, "gate")?;
        let destination = understage_memory { address: out, bytes: out_bytes }.buffer(*device, "out")?;
        Ok(gate.record(CudaStream::from_raw(stream), &destination, tokens, request::stride(stride))?)
    })
}

/// Starts on the rows for the next replay on `stream`. Call it before the launch, outside any capture. You
/// may be up to 64 steps ahead of the stream. It also fails, once, for an earlier step whose failure no check
/// has found. Do not launch after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gate_submit(
    gate: *const understage_gate,
    stream: *mut c_void,
    step: *const understage_gate_step,
) -> understage_status {
    // SAFETY: the header's rules for pointers and streams.
    guard(|| unsafe {
        let gate = &borrow(gate, "gate")?.gate;
        let from = read(step, "step")?;
        let [is_late] = flags(from.flags, [UNDERSTAGE_LATE_TOKENS])?;
        let sequences = Sequences::new(from.sequences, from.sequence_count, "sequences")?;
        let sequences = sequences.list();
        let step = GateStep::new(&sequences).with(token(from.cancel)?, GateStep::cancel_on);
        let step = if is_late { step.late_tokens() } else { step };
        Ok(gate.submit(CudaStream::from_raw(stream), &step)?)
    })
}

/// Fails with the first reason, since the last check, why a replay got NaNs or only part of its step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gate_check(gate: *const understage_gate) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| Ok(unsafe { borrow(gate, "gate") }?.gate.check()?))
}

/// Waits for the work in its CUDA context, frees the gate, and fails as a last check would. No graph that it was
/// recorded into may be launched afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_gate_free(gate: *mut understage_gate) -> understage_status {
    // SAFETY: the header's rules for handles.
    guard(|| if gate.is_null() { Ok(()) } else { Ok(unsafe { Box::from_raw(gate) }.gate.close()?) })
}
