//! The pinned memory in which a graph gate and the GPU meet, and the stream operations on it.
//!
//! The low half of one word holds a step's number and a flag. A submit has the host's stream write the
//! number, which clears any flag that no launch took. Only then does the CPU raise the flag, by a
//! compare-and-swap, so a late raise cannot pass for a later step's. A replay sets the high half, waits
//! for the flag, decodes, and clears the word. Raising needs no CUDA call, so a stream that waits can
//! never hold it up.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::driver::call;
use super::kernel::{Expansion, TableCodec};
use super::{CudaStream, Gpu};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, Pages};

const RAISED: u32 = 1;
const WAIT_AND: u32 = 2;
/// In place of a count of lines: no submit came before this replay.
const NO_STEP: u32 = u32::MAX;

// Places, in u32s. `LINES` and the two after it are the kernel's `Tally`.
const STEP: usize = 0;
const WAITING: usize = 1;
const LINES: usize = 16;
const OVERFLOWED: usize = 17;
const UNANNOUNCED: usize = 18;
const TOKENS: usize = 32;

/// What the stream has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sighting {
    /// Nothing that needs the CPU.
    Nothing,
    /// The submit of this step, whose flag is not raised yet.
    Step(u32),
    /// A replay that no submit came before.
    UnannouncedReplay,
}

/// How a replay did not fit its step, as the kernel saw it.
pub(crate) enum Mismatch {
    TooFewLines,
    NoStep,
}

pub(crate) struct Board {
    memory: Buffer,
    /// Only where the stream cannot wait, so that rows are in place before the launch: [`NO_STEP`] on the
    /// device, which each replay copies over the count of lines that it has used.
    no_step: Option<Buffer>,
    gpu: Arc<Gpu>,
}

/// What a gate's kernel reads. The host's graphs hold these addresses.
pub(crate) struct GateKernel {
    codec: TableCodec,
    rows: usize,
    index: usize,
    heads: usize,
    dtype: Dtype,
}

impl GateKernel {
    /// `rows` and `index` are the device's addresses of registered memory.
    pub fn new(
        gpu: &Arc<Gpu>,
        table: &Table,
        (rows, index): (usize, usize),
        heads: usize,
        dtype: Dtype,
    ) -> Result<Self> {
        Ok(Self { codec: TableCodec::upload(gpu, table)?, rows, index, heads, dtype })
    }
}

impl Board {
    /// Steps are numbered from 1 to this, and then from 1 again.
    pub const LAST_STEP: u32 = u32::MAX >> 1;

    pub fn is_later(step: u32, other: u32) -> bool {
        (1..Self::LAST_STEP / 2).contains(&(step.wrapping_sub(other) & Self::LAST_STEP))
    }

    pub fn new(gpu: &Arc<Gpu>, tokens: usize, may_wait: bool) -> Result<Self> {
        let pages = Pages::new((TOKENS + tokens) * size_of::<u32>())?;
        let pin = gpu.pin(&pages)?;
        let mut board =
            Self { memory: Buffer::from_pages(pages, Some(pin)), no_step: None, gpu: gpu.clone() };
        let warn =
            |cause: &Error| tracing::warn!("{cause}; a gate's rows are filled before the launch instead");
        if !may_wait || board.probe().inspect_err(warn).is_err() {
            board.no_step = Some(gpu.allocate_filled(size_of::<u32>(), NO_STEP as u8)?);
        }
        board.word().store(0, Relaxed);
        board.cell(LINES).store(NO_STEP, Relaxed);
        Ok(board)
    }

    /// Whether the stream waits for the flag.
    pub fn can_wait(&self) -> bool {
        self.no_step.is_none()
    }

    /// Some devices and drivers refuse operations on memory from a stream.
    fn probe(&self) -> Result<()> {
        // A waiting stream can stall an upload, and with it a thread that also has to read the gate's rows.
        ensure!(!self.gpu.uploads_block.load(Relaxed), Device, "uploads are synchronous");
        // SAFETY: the word is registered, and `blocking` waits. The write satisfies the wait.
        self.gpu.blocking(|stream| unsafe {
            call!(self.gpu.driver, cuStreamWriteValue32_v2(stream, self.mapped(WAITING), 1, 0))?;
            call!(self.gpu.driver, cuStreamWriteValue64_v2(stream, self.mapped(STEP), RAISED.into(), 0))?;
            call!(self.gpu.driver, cuStreamWaitValue64_v2(stream, self.mapped(STEP), RAISED.into(), WAIT_AND))
        })
    }

    fn host_address(&self, place: usize) -> usize {
        self.memory.address() + place * size_of::<u32>()
    }

    /// `STEP` and `WAITING` together. The halves belong to different replays if the stream moves on between
    /// two loads.
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned and in bounds, and the CPU reaches it only through this.
        unsafe { AtomicU64::from_ptr(with_exposed_provenance_mut(self.host_address(STEP))) }
    }

    fn cell(&self, place: usize) -> &AtomicU32 {
        assert!((LINES..self.memory.len() / size_of::<u32>()).contains(&place), "the cell is on the board");
        // SAFETY: the cell is aligned and in bounds, and the CPU reaches this memory only through atomics.
        unsafe { AtomicU32::from_ptr(with_exposed_provenance_mut(self.host_address(place))) }
    }

    fn mapped(&self, place: usize) -> u64 {
        (self.memory.mapped_address().expect("the board is registered") + place * size_of::<u32>()) as u64
    }

    /// Puts a replay's part into `stream`, which is usually being captured.
    ///
    /// # Safety
    /// `out` has room for `lines` lines. It, the kernel's memory and the board outlive every replay.
    pub unsafe fn record(
        &self,
        kernel: &GateKernel,
        stream: CudaStream,
        out: usize,
        lines: usize,
        stride: usize,
    ) -> Result<()> {
        let (_current, driver, stream) = (self.gpu.enter()?, &self.gpu.driver, stream.handle());
        let GateKernel { rows, index, heads, dtype, .. } = *kernel;
        let work =
            Expansion { rows, index, tally: self.mapped(LINES) as usize, out, stride, lines, heads, dtype };
        // SAFETY: the context is current, and the caller keeps the memory.
        unsafe {
            if let Some(no_step) = &self.no_step {
                let (lines, len) = (with_exposed_provenance_mut(self.host_address(LINES)), no_step.len());
                let launched = kernel.codec.launch(&self.gpu, &work, stream);
                return launched
                    .and(call!(driver, cuMemcpyDtoHAsync_v2(lines, no_step.address() as u64, len, stream)));
            }
            call!(driver, cuStreamWriteValue32_v2(stream, self.mapped(WAITING), 1, 0))?;
            call!(driver, cuStreamWaitValue64_v2(stream, self.mapped(STEP), RAISED.into(), WAIT_AND))?;
            let launched = kernel.codec.launch(&self.gpu, &work, stream);
            launched.and(call!(driver, cuStreamWriteValue64_v2(stream, self.mapped(STEP), 0, 0)))
        }
    }

    /// Makes `step` show once `stream` has finished all that it holds now.
    pub fn announce(&self, step: u32, stream: CudaStream) -> Result<()> {
        self.gpu.refuse_capture(stream, "a gate's submit")?;
        let (_current, word) = (self.gpu.enter()?, u64::from(step << 1));
        if !self.can_wait() {
            return self.gpu.synchronize(stream).map(|()| self.word().store(word, Release));
        }
        // SAFETY: the context is current, and the gate waits for the device before it frees the board.
        unsafe {
            call!(self.gpu.driver, cuStreamWriteValue64_v2(stream.handle(), self.mapped(STEP), word, 0))
        }
    }

    pub fn look(&self) -> Sighting {
        let word = self.word().load(Acquire);
        match (word as u32, word >> 32) {
            (0, 0) => Sighting::Nothing,
            (0, _) => Sighting::UnannouncedReplay,
            (step, _) if step & RAISED == 0 => Sighting::Step(step >> 1),
            _ => Sighting::Nothing,
        }
    }

    /// Lets the replay of `step`, or of no step if that is 0, decode `lines` lines and zero the rest.
    pub fn raise(&self, step: u32, lines: usize) {
        self.cell(LINES).store(lines as u32, Relaxed);
        // Nothing is raised if the step's launch was left out, and the stream has gone on to the next submit.
        let raised = |word: u64| (word as u32 == step << 1).then_some(word | u64::from(RAISED));
        let _ = self.word().fetch_update(AcqRel, Relaxed, raised);
    }

    /// Watches the next replay, from its flag's rise until its rows are decoded. There is no answer if the
    /// stream was not waiting by then, or if this thread missed it.
    #[cfg(feature = "cli")]
    pub fn time_replay(&self, patience: std::time::Duration) -> Option<std::time::Duration> {
        use crate::thread::spin_until;
        let look = || self.word().load(Acquire);
        let raised = spin_until(patience, || Some(look()).filter(|word| word & u64::from(RAISED) != 0))?;
        let start = std::time::Instant::now();
        spin_until(patience, || (look() == 0).then(|| start.elapsed())).filter(|_| raised >> 32 != 0)
    }

    /// What replays have found since this was last asked.
    pub fn take_mismatches(&self) -> impl Iterator<Item = Mismatch> {
        let cells = [(OVERFLOWED, Mismatch::TooFewLines), (UNANNOUNCED, Mismatch::NoStep)];
        cells.into_iter().filter(|(place, _)| self.cell(*place).swap(0, Relaxed) != 0).map(|(_, found)| found)
    }

    pub fn token_address(&self) -> usize {
        self.host_address(TOKENS)
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        (TOKENS..self.memory.len() / size_of::<u32>()).map(|place| self.cell(place).load(Relaxed))
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }
}
