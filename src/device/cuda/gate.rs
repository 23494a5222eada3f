//! A graph gate's stream operations: CUDA's writes to the doorbell, its wait on it, and the kernel's launch.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::driver::call;
use super::kernel::{Expansion, TableCodec};
use super::{Gpu, raw_stream};
use crate::codec::Dtype;
use crate::device::doorbell::flag::{RAISED, announcement};
use crate::device::doorbell::{LINES, NO_STEP, REPLAY_WAITING, WORD};
use crate::device::{DeviceGate, Doorbell, GateSpec, Stream};
use crate::error::{Result, ensure};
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
    doorbell: Arc<Doorbell>,
    gpu: Arc<Gpu>,
}

impl CudaGate {
    pub fn new(gpu: &Arc<Gpu>, spec: GateSpec<'_>) -> Result<Self> {
        let GateSpec { table, rows, index, heads, dtype, doorbell, may_wait } = spec;
        let codec = TableCodec::upload(gpu, table)?;
        let mut gate = Self { codec, rows, index, heads, dtype, no_step: None, doorbell, gpu: gpu.clone() };
        if may_wait {
            let probed = gate.probe();
            // The probe has written to the doorbell, even if it failed part of the way.
            gate.doorbell.reset();
            match probed {
                Ok(()) => return Ok(gate),
                Err(cause) => tracing::warn!("{cause}; a gate's rows are filled before the launch instead"),
            }
        }
        gate.no_step = Some(gpu.allocate_filled(size_of::<u32>(), NO_STEP as u8)?);
        Ok(gate)
    }

    /// Tries the operations on memory that a replay uses. Some devices and drivers refuse them.
    fn probe(&self) -> Result<()> {
        // A waiting stream can stall an upload. If uploads are synchronous, that stalls a thread which may
        // also have to read the gate's rows.
        ensure!(!self.gpu.uploads_are_synchronous.load(Relaxed), Device, "uploads are synchronous");
        // SAFETY: the word is registered, and `blocking` waits. The write satisfies the wait.
        self.gpu.blocking(|stream| unsafe {
            call!(self.gpu.driver, cuStreamWriteValue32_v2(stream, self.mapped(REPLAY_WAITING), 1, 0))?;
            call!(self.gpu.driver, cuStreamWriteValue64_v2(stream, self.mapped(WORD), RAISED, 0))?;
            call!(self.gpu.driver, cuStreamWaitValue64_v2(stream, self.mapped(WORD), RAISED, WAIT_AND))
        })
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
        let driver = &self.gpu.driver;
        let stream = raw_stream(stream);
        let work = Expansion {
            rows: self.rows,
            index: self.index,
            tally: self.doorbell.mapped_address(LINES),
            out: out.address(),
            stride,
            lines,
            heads: self.heads,
            dtype: self.dtype,
        };
        // SAFETY: the context is current, and the caller keeps the memory.
        unsafe {
            // What follows the launch is enqueued even if the launch fails, so that the doorbell is reset.
            if let Some(no_step) = &self.no_step {
                let launched = self.codec.launch(&self.gpu, &work, stream);
                let count = with_exposed_provenance_mut(self.doorbell.host_address(LINES));
                let from = no_step.address() as u64;
                return launched.and(call!(driver, cuMemcpyDtoHAsync_v2(count, from, no_step.len(), stream)));
            }
            call!(driver, cuStreamWriteValue32_v2(stream, self.mapped(REPLAY_WAITING), 1, 0))?;
            call!(driver, cuStreamWaitValue64_v2(stream, self.mapped(WORD), RAISED, WAIT_AND))?;
            let launched = self.codec.launch(&self.gpu, &work, stream);
            launched.and(call!(driver, cuStreamWriteValue64_v2(stream, self.mapped(WORD), 0, 0)))
        }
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
