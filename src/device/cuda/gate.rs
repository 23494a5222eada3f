//! A graph gate's stream operations: CUDA's writes to the doorbell, its wait on it, and the kernel's launch.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUstream;

use super::driver::call;
use super::kernel::{Expansion, TableCodec};
use super::probe::{Verdict, probe};
use super::{Gpu, raw_stream};
use crate::codec::Dtype;
use crate::device::doorbell::flag::{RAISED, announcement};
use crate::device::doorbell::{LINES, NO_STEP, REPLAY_WAITING, WORD};
use crate::device::{DeviceGate, Doorbell, GateSpec, Stream};
use crate::error::{Result, error};
use crate::memory::Buffer;

/// `CU_STREAM_WAIT_VALUE_AND`: wait until the word has one of the given bits set.
const WAIT_AND: u32 = 2;

pub(super) struct CudaGate {
    codec: TableCodec,
    rows: usize,
    index: usize,
    heads: usize,
    dtype: Dtype,
    /// [`NO_STEP`] in device memory, if the stream does not wait. Each replay then copies it over the count
    /// of lines that it has used, so that the next can tell whether a submit came in between.
    no_step: Option<Buffer>,
    /// What the probe's replay wrote. It is kept because freeing it would wait for the application's streams.
    probe_output: Option<Buffer>,
    doorbell: Arc<Doorbell>,
    gpu: Arc<Gpu>,
}

impl CudaGate {
    pub fn new(gpu: &Arc<Gpu>, spec: GateSpec<'_>) -> Result<Self> {
        let GateSpec { table, rows, index, heads, dtype, doorbell, may_wait } = spec;
        let codec = TableCodec::upload(gpu, table)?;
        let gpu = gpu.clone();
        let mut gate =
            Self { codec, rows, index, heads, dtype, no_step: None, probe_output: None, doorbell, gpu };
        if may_wait {
            // SAFETY: the gate is leaked if the probe is stuck.
            match unsafe { gate.probe(table.row_bytes(dtype)) }? {
                Verdict::Waits => return Ok(gate),
                Verdict::CannotWait(cause) => {
                    tracing::warn!("{cause}; a gate's rows are filled before the launch instead");
                }
                Verdict::Stuck => {
                    let timeout = gate.gpu.timeout;
                    std::mem::forget(gate);
                    return Err(error!(
                        Device,
                        "a gate's trial graph did not end within {timeout:?}; its memory is leaked"
                    ));
                }
            }
        }
        gate.no_step = Some(gate.gpu.allocate_filled(size_of::<u32>(), NO_STEP as u8)?);
        Ok(gate)
    }

    /// Tries a replay for one row of `row_bytes` bytes.
    ///
    /// # Safety
    /// After [`Verdict::Stuck`], this gate must never be dropped.
    unsafe fn probe(&mut self, row_bytes: usize) -> Result<Verdict> {
        // A waiting stream can stall an upload. If uploads are synchronous, that stalls a thread which may
        // also have to read the gate's rows.
        if self.gpu.uploads_are_synchronous.load(Relaxed) {
            return Ok(Verdict::CannotWait(error!(Device, "uploads are synchronous")));
        }
        let out = self.probe_output.insert(self.gpu.allocate_filled(row_bytes, 0)?).address();
        // The step has no lines, so any memory will do for its rows and index. This is memory that we keep.
        let unused = self.doorbell.mapped_address(LINES);
        let work = Expansion { rows: unused, index: unused, heads: 1, ..self.expansion(out, 1, row_bytes) };
        // SAFETY: the probe makes the context current, and this gate has all that the replay uses.
        Ok(unsafe { probe(&self.gpu, &self.doorbell, |stream| self.enqueue_replay(&work, stream)) })
    }

    fn expansion(&self, out: usize, lines: usize, stride: usize) -> Expansion {
        Expansion {
            rows: self.rows,
            index: self.index,
            tally: self.doorbell.mapped_address(LINES),
            flag: if self.stream_waits() { self.doorbell.mapped_address(WORD) } else { 0 },
            out,
            stride,
            lines,
            heads: self.heads,
            dtype: self.dtype,
        }
    }

    /// # Safety
    /// The context is current, and this gate and all that `work` points to outlive every replay.
    unsafe fn enqueue_replay(&self, work: &Expansion, stream: CUstream) -> Result<()> {
        let driver = &self.gpu.driver;
        // SAFETY: the context is current, and the caller keeps the memory.
        unsafe {
            // What follows the launch is enqueued even if the launch fails, so that the doorbell is reset.
            if let Some(no_step) = &self.no_step {
                let launched = self.codec.launch(&self.gpu, work, stream);
                let count = with_exposed_provenance_mut(self.doorbell.host_address(LINES));
                let from = no_step.address() as u64;
                return launched.and(call!(driver, cuMemcpyDtoHAsync_v2(count, from, no_step.len(), stream)));
            }
            call!(driver, cuStreamWriteValue32_v2(stream, self.mapped(REPLAY_WAITING), 1, 0))?;
            call!(driver, cuStreamWaitValue64_v2(stream, self.mapped(WORD), RAISED, WAIT_AND))?;
            let launched = self.codec.launch(&self.gpu, work, stream);
            launched.and(call!(driver, cuStreamWriteValue64_v2(stream, self.mapped(WORD), 0, 0)))
        }
    }

    fn mapped(&self, index: usize) -> u64 {
        self.doorbell.mapped_address(index) as u64
    }
}

impl DeviceGate for CudaGate {
    fn stream_waits(&self) -> bool {
        self.no_step.is_none()
    }

    unsafe fn record(&self, stream: Stream, out: &Buffer, lines: usize, stride: usize) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: the context is current, and the caller keeps the memory.
        unsafe { self.enqueue_replay(&self.expansion(out.address(), lines, stride), raw_stream(stream)) }
    }

    fn announce(&self, step: u32, stream: Stream) -> Result<()> {
        self.gpu.refuse_capture(stream, "a gate's submit")?;
        let _current = self.gpu.enter()?;
        if !self.stream_waits() {
            self.gpu.synchronize(stream)?;
            self.doorbell.announce(step);
            return Ok(());
        }
        let word = announcement(step);
        // SAFETY: the context is current, and the gate waits for the device before it frees the doorbell.
        unsafe {
            call!(self.gpu.driver, cuStreamWriteValue64_v2(raw_stream(stream), self.mapped(WORD), word, 0))
        }
    }

    fn wait_for_replays(&self) -> Result<()> {
        self.gpu.synchronize_all()
    }
}
