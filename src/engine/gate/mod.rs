//! Table rows for a CUDA graph, which cannot call back into the host.

mod server;

use std::fmt;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{Sender, bounded};
use server::{Server, Shared, Step};

use super::Engine;
use crate::actor::{Urgency, Workspace};
use crate::codec::Dtype;
use crate::device::CudaStream;
use crate::device::cuda::{Board, GateKernel, Mismatch};
use crate::error::{Result, ensure, error};
use crate::hash::{Context, Sequence};
use crate::memory::{Buffer, Pages};
use crate::request::CancelToken;

const MOST_TOKENS: usize = 2048;
/// How far the host may run ahead of its stream.
const MOST_STEPS_AHEAD: usize = 64;

/// What a [`Gate`] delivers.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct GateOptions<'a> {
    table: usize,
    max_tokens: usize,
    dtype: Dtype,
    heads: Option<&'a [usize]>,
    timeout: Duration,
    may_wait: bool,
}

impl<'a> GateOptions<'a> {
    /// Every head of one table, for steps of up to `max_tokens` tokens. That may be at most 2,048.
    pub fn new(table: usize, max_tokens: usize, dtype: Dtype) -> Self {
        Self { table, max_tokens, dtype, heads: None, timeout: Duration::from_secs(10), may_wait: true }
    }

    /// Only these heads, in this order.
    pub fn heads(mut self, heads: &'a [usize]) -> Self {
        self.heads = Some(heads);
        self
    }

    /// How long a step's rows may take before its replay gets zeros instead. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Never makes the stream wait, as where the driver cannot: a submit waits for the stream and the rows.
    pub fn fill_before_launch(mut self) -> Self {
        self.may_wait = false;
        self
    }
}

/// The tokens of one replay.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct GateStep<'a> {
    sequences: &'a [Sequence<'a>],
    is_late: bool,
    cancel: Option<&'a CancelToken>,
}

impl<'a> GateStep<'a> {
    /// The tokens of several sequences follow each other. There may be none.
    pub fn new(sequences: &'a [Sequence<'a>]) -> Self {
        Self { sequences, is_late: false, cancel: None }
    }

    /// The new tokens are still on the GPU, and those of the sequences only keep their places. Before
    /// the submit, enqueue on the same stream a copy of the real ones to [`Gate::late_tokens`].
    pub fn late_tokens(mut self) -> Self {
        self.is_late = true;
        self
    }

    /// Gives the step up when `token` is cancelled. Its replay then gets zeros.
    pub fn cancel_on(mut self, token: &'a CancelToken) -> Self {
        self.cancel = Some(token);
        self
    }
}

/// A place in captured graphs at which the stream waits for one table's rows, and decodes them.
///
/// [`record`](Self::record) it into each graph. Then for each step [`submit`](Self::submit), launch one
/// of the graphs on the same stream, and [`check`](Self::check) before trusting its results. The rows
/// are read while the layers before the gate run.
///
/// A replay never hangs. After an error, a cancellation, a timeout or the engine's close, and if no
/// submit came before it, it gets zeros. Dropping the gate waits for the work in its CUDA context.
pub struct Gate {
    shared: Arc<Shared>,
    /// The last step's number, and the way to the server.
    steps: Mutex<(u32, Sender<Option<Step>>)>,
    server: Option<JoinHandle<()>>,
    kernel: GateKernel,
    /// Keeps the memory that the kernel reads, wherever its workspace is.
    _staging: Buffer,
    max_tokens: usize,
    line_bytes: usize,
}

impl Engine {
    /// A gate on this engine's GPU. Its pinned memory, about the stored rows of its most tokens, is
    /// outside the budget.
    pub fn gate(&self, options: &GateOptions<'_>) -> Result<Gate> {
        let GateOptions { table: index, max_tokens, dtype, heads, timeout, may_wait } = *options;
        let gpu = self.target.gpu_for("a graph gate")?;
        ensure!(
            !self.crew.is_inline(),
            Config,
            "pipeline {} has no threads and so no graph gate; use fused or staged",
            self.info.pipeline
        );
        ensure!(
            (1..=MOST_TOKENS).contains(&max_tokens),
            Request,
            "a gate for {max_tokens} tokens is asked for, expected 1 to {MOST_TOKENS}"
        );
        let (_, heads) = self.check_selection(Some(&[index]), heads, dtype)?;
        let credit =
            self.gates.take().ok_or_else(|| error!(Busy, "the engine has all the gates that it can have"))?;

        let (table, pinned) = (&self.checkpoint().tables()[index], self.catalog.resident.rows(index));
        let len = Workspace::staging_bytes(table, max_tokens, pinned.is_some());
        let mut staging = self.target.register(Pages::new(len)?)?;
        let kept = staging.split_to(0);
        let space = Workspace::new(Urgency::Decode, max_tokens, max_tokens * table.heads(), staging, None);
        let mapped = |buffer: &Buffer| buffer.mapped_address().expect("it is registered with this GPU");
        let sources = (mapped(pinned.unwrap_or(&kept)), mapped(&kept) + space.fixed_index_offset(table));
        let kernel = GateKernel::new(gpu, table, sources, heads.count, dtype)?;
        let line_bytes = heads.count * table.row_bytes(dtype);

        let shared = Arc::new(Shared {
            board: Board::new(gpu, max_tokens, may_wait)?,
            catalog: self.catalog.clone(),
            table: index,
            heads,
            dtype,
            first_error: Mutex::default(),
            is_closed: false.into(),
        });
        let (sender, steps) = bounded(MOST_STEPS_AHEAD + 1);
        let server = Server::new(shared.clone(), &self.crew, space, credit, timeout);
        let spawned = thread::Builder::new().name("us-gate".into()).spawn(move || server.run(&steps));
        let server = Some(spawned.map_err(|cause| error!(Io, "cannot start a gate's thread: {cause}"))?);
        Ok(Gate {
            shared,
            steps: Mutex::new((0, sender)),
            server,
            kernel,
            _staging: kept,
            max_tokens,
            line_bytes,
        })
    }
}

impl Gate {
    /// Puts "wait for the rows, then decode them" into a stream that is being captured, or into one
    /// that is not, to run at once in place of a launch.
    ///
    /// It writes `[token][head][value]` for `tokens` tokens, `stride` bytes apart or else packed. Lanes
    /// beyond a step's tokens get zeros. Graphs with different `tokens` may share a gate.
    ///
    /// # Safety
    /// The gate and the destination's memory must outlive every launch of the graph, and each replay
    /// writes to the destination as if it had it mutably.
    pub unsafe fn record(
        &self,
        stream: CudaStream,
        destination: &Buffer,
        tokens: usize,
        stride: Option<usize>,
    ) -> Result<()> {
        let (most, ordinal) = (self.max_tokens, self.shared.board.gpu().ordinal);
        ensure!(
            (1..=most).contains(&tokens),
            Request,
            "a graph for {tokens} tokens is asked for, expected 1 to {most}"
        );
        let layout = super::admit::Layout::new(tokens, self.line_bytes, stride, self.shared.dtype)?;
        layout.check(destination, Some(ordinal))?;
        ensure!(
            destination.cuda_device().is_some(),
            Request,
            "a gate's destination must be on cuda:{ordinal}, not on the host"
        );
        // SAFETY: the destination is long enough, and the caller keeps it and the gate.
        unsafe {
            self.shared.board.record(&self.kernel, stream, destination.address(), tokens, layout.stride)
        }
    }

    /// Starts on the rows for the next replay on `stream`. Call it before the launch, outside any capture.
    ///
    /// The host may be up to 64 steps ahead of the stream, and may leave a step's launch out. If the
    /// step is refused, a launch gets zeros.
    pub fn submit(&self, stream: CudaStream, step: &GateStep<'_>) -> Result<()> {
        let (last, server) = &mut *self.steps.lock().unwrap_or_else(PoisonError::into_inner);
        ensure!(
            server.len() < MOST_STEPS_AHEAD,
            Busy,
            "the gate is {MOST_STEPS_AHEAD} steps ahead of its stream"
        );
        let checked = self.check_step(step);
        *last = *last % Board::LAST_STEP + 1;
        self.shared.board.announce(*last, stream)?;

        let (served, serving) = bounded::<()>(0);
        let (outcome, cancel) = (checked.as_ref().map(drop).map_err(Clone::clone), step.cancel.cloned());
        let step = Step { number: *last, sequences: checked, is_late: step.is_late, cancel, _served: served };
        server.try_send(Some(step)).map_err(|_| error!(Stopped, "the gate's thread has ended"))?;
        if !self.waits_on_gpu() {
            let _ = serving.recv();
        }
        outcome
    }

    fn check_step(&self, step: &GateStep<'_>) -> Result<Vec<Context>> {
        let sequences = super::admit::contexts(step.sequences, self.shared.table())?;
        let (tokens, most) = (sequences.iter().map(Context::len).sum::<usize>(), self.max_tokens);
        ensure!(tokens <= most, Request, "the step has {tokens} tokens, but the gate is for at most {most}");
        Ok(sequences)
    }

    /// The first reason, since this was last called, why a replay got zeros or only part of its step.
    /// It knows of every replay that has passed the gate.
    pub fn check(&self) -> Result<()> {
        for mismatch in self.shared.board.take_mismatches() {
            self.shared.fail(match mismatch {
                Mismatch::TooFewLines => {
                    error!(Request, "a step had more tokens than the graph that was launched for it")
                }
                Mismatch::NoStep => server::no_submit(),
            });
        }
        self.shared.first_error.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }

    /// The host address of pinned memory for the gate's most tokens, as u32s. See [`GateStep::late_tokens`].
    pub fn late_tokens(&self) -> usize {
        self.shared.board.token_address()
    }

    /// Whether the stream waits for the rows. If not, each submit does.
    pub fn waits_on_gpu(&self) -> bool {
        self.shared.board.can_wait()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // The server goes on raising flags meanwhile. If this fails, the context is dead and runs nothing.
        let _ = self.shared.board.gpu().synchronize_all();
        self.shared.is_closed.store(true, Release);
        let _ = self.steps.get_mut().unwrap_or_else(PoisonError::into_inner).1.try_send(None);
        if let Some(server) = self.server.take() {
            let _ = server.join();
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gate = f.debug_struct("Gate");
        gate.field("table", &self.shared.table).field("max_tokens", &self.max_tokens).finish_non_exhaustive()
    }
}
