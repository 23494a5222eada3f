//! Table rows for a CUDA graph, which cannot call back into the CPU.

mod server;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam::channel::bounded;
use server::{GateState, Server, ServerThread, Step};

use super::Engine;
use super::validate::{Layout, check_sequences};
use crate::actor::{Urgency, Workspace};
use crate::codec::Dtype;
use crate::config::Device;
use crate::device::{CudaStream, DeviceGate, Doorbell, GateSpec, Mismatch};
use crate::error::{Error, Result, ensure, error};
use crate::hash::{CheckedSequence, Sequence};
use crate::lock::lock;
use crate::memory::Buffer;
use crate::request::CancelToken;

const MAX_TOKENS: usize = 2048;
/// How far the application may run ahead of its stream.
const MAX_STEPS_AHEAD: usize = 64;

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

    /// How long a step's rows may take before its replay gets NaNs instead. The default is 10 s. Time in
    /// which the process is stopped does not count.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes each submit wait, for the stream and then for the rows, so that the stream never waits at the gate.
    /// A gate does this by itself where the driver cannot make a stream wait.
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

    /// The new tokens are still on the GPU, and those in the sequences are placeholders. Before
    /// the submit, enqueue on the same stream a copy of the real ones to [`Gate::late_tokens`].
    pub fn late_tokens(mut self) -> Self {
        self.is_late = true;
        self
    }

    /// Gives the step up when `token` is cancelled. Its replay then gets NaNs.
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
/// submit came before it, it gets NaNs. Dropping the gate waits for the work in its CUDA context, and
/// so must not happen during a capture.
pub struct Gate {
    pub(crate) state: Arc<GateState>,
    /// It is listed before the server because freeing its device memory waits for the replays, which need
    /// the server to raise their flags.
    on_device: Arc<dyn DeviceGate>,
    server: ServerThread,
    /// The number of the last step that was submitted.
    last_step: Mutex<u32>,
    /// A replay has passed the gate without waiting, though the probe's did wait.
    has_lost_wait: AtomicBool,
    device: Device,
    max_tokens: usize,
    line_bytes: usize,
}

impl Engine {
    /// A gate on this engine's GPU. It registers host memory for `max_tokens` tokens' stored rows, which is
    /// outside the budget.
    ///
    /// It captures and runs a small graph on a stream of its own, to see whether a graph can wait. That takes
    /// about 5 ms, in which no other thread should wait for the whole context.
    pub fn gate(&self, options: &GateOptions<'_>) -> Result<Gate> {
        let GateOptions { table: index, max_tokens, dtype, heads, timeout, may_wait } = *options;
        let accelerator = self.device.accelerator_for("a graph gate")?;
        self.status().check_running()?;
        ensure!(
            !self.executor.is_inline(),
            Config,
            "pipeline {} has no threads and so no graph gate; use fused or staged",
            self.info.pipeline
        );
        ensure!(
            (1..=MAX_TOKENS).contains(&max_tokens),
            Request,
            "a gate for {max_tokens} tokens is asked for, expected 1 to {MAX_TOKENS}"
        );
        let (_, heads) = self.check_selection(Some(&[index]), heads, dtype)?;
        let credit =
            self.gates.take().ok_or_else(|| error!(Busy, "the engine has all the gates that it can have"))?;

        let table = &self.checkpoint().tables()[index];
        let pinned_rows = self.shared.resident.rows(index);
        let staging_bytes = Workspace::staging_bytes(table, max_tokens, pinned_rows.is_some());
        let mut staging = self.device.register(self.memory.allocate(staging_bytes)?)?;
        let staging_start = staging.split_to(0);
        let workspace =
            Workspace::new(Urgency::Decode, max_tokens, max_tokens * table.heads(), staging, None);
        let doorbell_memory = self.device.register(self.memory.allocate(Doorbell::bytes(max_tokens))?)?;
        let doorbell = Arc::new(Doorbell::new(doorbell_memory));
        let mapped =
            |buffer: &Buffer| buffer.mapped_address().expect("it is registered with this accelerator");
        let on_device = accelerator.gate(GateSpec {
            table,
            rows: mapped(pinned_rows.unwrap_or(&staging_start)),
            index: mapped(&staging_start) + workspace.fixed_index_offset(table),
            heads: heads.count,
            dtype,
            doorbell: doorbell.clone(),
            may_wait,
        })?;
        let line_bytes = heads.count * table.row_bytes(dtype);

        let state = Arc::new(GateState {
            doorbell,
            shared: self.shared.clone(),
            table: index,
            heads,
            dtype,
            status: self.status().clone(),
            first_error: Mutex::default(),
            is_closed: false.into(),
            _staging: staging_start,
        });
        let server =
            Server::new(state.clone(), &self.executor, workspace, credit, timeout).spawn(MAX_STEPS_AHEAD)?;
        let device = self.device.device();
        Ok(Gate {
            state,
            on_device,
            server,
            last_step: Mutex::new(0),
            has_lost_wait: false.into(),
            device,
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
        self.state.status.check_process()?;
        let Self { max_tokens, device, .. } = *self;
        ensure!(
            (1..=max_tokens).contains(&tokens),
            Request,
            "a graph for {tokens} tokens is asked for, expected 1 to {max_tokens}"
        );
        let layout = Layout::new(tokens, self.line_bytes, stride, self.state.dtype)?;
        layout.check(destination, device)?;
        ensure!(
            !destination.is_on_host(),
            Request,
            "a gate's destination must be on {device}, not on the host"
        );
        // SAFETY: the destination is long enough, and the caller keeps it and the gate.
        unsafe { self.on_device.record(stream.handle(), destination, tokens, layout.stride) }
    }

    /// Starts on the rows for the next replay on `stream`. Call it before the launch, outside any capture.
    ///
    /// The application may be up to 64 steps ahead of the stream, and may leave a step's launch out. If the
    /// step is refused, a launch gets NaNs. Before a gate moves to another stream, its replays on the
    /// last one must have finished.
    ///
    /// If an earlier step has failed and no [`check`](Self::check) has said so, this returns that error. The new
    /// step is submitted all the same.
    pub fn submit(&self, stream: CudaStream, step: &GateStep<'_>) -> Result<()> {
        self.state.status.check_process()?;
        let mut last_step = lock(&self.last_step);
        self.collect_mismatches();
        let is_waiting_on_gpu = self.waits_on_gpu();
        // A submit that waits for its rows leaves no backlog.
        ensure!(
            !is_waiting_on_gpu || self.server.backlog() < MAX_STEPS_AHEAD,
            Busy,
            "the gate is {MAX_STEPS_AHEAD} steps ahead of its stream"
        );
        // A step that is refused is announced too, so that its replay gets NaNs.
        let sequences = self.check_step(step);
        let outcome = match &sequences {
            Ok(_) => Ok(()),
            Err(refusal) => Err(refusal.clone()),
        };
        *last_step = *last_step % Doorbell::LAST_STEP + 1;
        self.on_device.announce(*last_step, stream.handle())?;

        let earlier = self.check();
        let (served, wait_for_served) = bounded::<()>(0);
        self.server.send(Step {
            number: *last_step,
            sequences,
            is_late: step.is_late,
            cancel: step.cancel.cloned(),
            _served: served,
        })?;
        if !is_waiting_on_gpu {
            let _ = wait_for_served.recv();
        }
        earlier.and(outcome)
    }

    fn check_step(&self, step: &GateStep<'_>) -> Result<Vec<CheckedSequence>> {
        let sequences = check_sequences(step.sequences, self.state.table())?;
        let tokens: usize = sequences.iter().map(CheckedSequence::len).sum();
        let max_tokens = self.max_tokens;
        ensure!(
            tokens <= max_tokens,
            Request,
            "the step has {tokens} tokens, but the gate is for at most {max_tokens}"
        );
        Ok(sequences)
    }

    /// The first reason, since this was last called, why a replay got NaNs or only part of its step.
    /// It knows of every replay that has passed the gate.
    pub fn check(&self) -> Result<()> {
        self.state.status.check_process()?;
        self.collect_mismatches();
        lock(&self.state.first_error).take().map_or(Ok(()), Err)
    }

    /// Waits for the work in its CUDA context, and then makes a last [`check`](Self::check). A drop can only log
    /// what that finds.
    pub fn close(self) -> Result<()> {
        self.state.status.check_process()?;
        self.on_device.wait_for_replays().and(self.check())
    }

    /// Turns what the kernel has reported into errors.
    fn collect_mismatches(&self) {
        for mismatch in self.state.doorbell.take_mismatches() {
            self.state.fail(match mismatch {
                Mismatch::TooFewLines => {
                    error!(Request, "a step had more tokens than the graph that was launched for it")
                }
                Mismatch::NoStep => server::no_submit(),
                Mismatch::FlagDown => self.stop_relying_on_waits(),
            });
        }
    }

    /// The graphs that have been captured stay usable, because their flags are now raised before their launches.
    fn stop_relying_on_waits(&self) -> Error {
        let cause = error!(Device, "a graph passed its gate without waiting for the rows");
        if !self.has_lost_wait.swap(true, Relaxed) {
            tracing::warn!("{cause}; the gate's rows are filled before the launch from now on");
        }
        cause
    }

    /// The address of page-locked host memory for the gate's `max_tokens` tokens, as u32s. See
    /// [`GateStep::late_tokens`].
    pub fn late_tokens(&self) -> usize {
        self.state.doorbell.token_address()
    }

    /// Whether the stream waits for the rows. If not, each submit does. It becomes false if a replay is found not
    /// to have waited.
    pub fn waits_on_gpu(&self) -> bool {
        self.on_device.stream_waits() && !self.has_lost_wait.load(Relaxed)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.state.status.is_inherited() {
            // A forked child may not call the accelerator's driver.
            std::mem::forget(self.state.clone());
            std::mem::forget(self.on_device.clone());
            return;
        }
        // The server goes on raising flags meanwhile.
        let _ = self.on_device.wait_for_replays();
        if let Err(cause) = self.check() {
            tracing::error!("a gate was dropped after a step that failed, which no check had found: {cause}");
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gate = f.debug_struct("Gate");
        gate.field("table", &self.state.table).field("max_tokens", &self.max_tokens).finish_non_exhaustive()
    }
}
