//! A gate's thread. It has each step's rows staged when the stream gets to that step, raises the flag
//! whatever happens, and watches for replays that no submit came before.
//!
//! It depends on nothing that a waiting stream could hold up: it has a workspace of its own, makes no driver
//! call, and outlives the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};

use crate::actor::{
    Batch, Credit, DeduperMessage, Finished, Heads, Input, Job, JobSink, Message, Output, RowRequest, Share,
    SharedState, Urgency, Workspace,
};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::device::{Doorbell, DoorbellState};
use crate::error::{Error, Result, error, panic_message};
use crate::hash::CheckedSequence;
use crate::lock::lock;
use crate::memory::Buffer;
use crate::request::CancelToken;
use crate::runtime::{Executor, Router, Status};
use crate::sys::thread::{spawn, spin_until};
use crate::time::{Clock, Countdown};

/// How often an idle server polls the doorbell. A replay that no submit came before waits at most this long.
const IDLE_POLL: Duration = Duration::from_millis(50);
/// The GPU's writes wake nobody, so a server that expects one polls for it. It spins for this long first.
const SPIN: Duration = Duration::from_micros(200);
/// After spinning, it polls this often.
const BUSY_POLL: Duration = Duration::from_micros(20);
/// How often a server that waits for the actors checks whether the engine has stopped.
const STOP_POLL: Duration = Duration::from_millis(1);

/// What a gate and its server share.
pub(crate) struct GateState {
    pub doorbell: Arc<Doorbell>,
    pub shared: Arc<SharedState>,
    pub table: usize,
    pub heads: Arc<Heads>,
    pub dtype: Dtype,
    pub status: Arc<Status>,
    pub first_error: Mutex<Option<Error>>,
    pub is_closed: AtomicBool,
    /// An empty window that keeps the staging alive for the kernel, even if a closing engine drops the workspace.
    pub _staging: Buffer,
}

impl GateState {
    pub fn table(&self) -> &Table {
        &self.shared.checkpoint.tables()[self.table]
    }

    pub fn fail(&self, error: Error) {
        lock(&self.first_error).get_or_insert(error);
    }
}

pub(super) fn no_submit() -> Error {
    error!(Request, "a graph reached its gate with no submit before its launch")
}

pub(super) struct Step {
    pub number: u32,
    pub sequences: Result<Vec<CheckedSequence>>,
    pub is_late: bool,
    pub cancel: Option<CancelToken>,
    /// Nothing is sent on it. Its drop releases a submit that waits for this step.
    pub _served: Sender<()>,
}

enum Command {
    Serve(Step),
    Exit,
}

/// Where one step's completion goes.
struct Reply {
    outcome: Sender<Result<()>>,
    status: Arc<Status>,
    /// The batch takes room in the inboxes until it ends, even if its gate is gone by then.
    _credit: Arc<Credit>,
}

impl JobSink for Reply {
    fn complete(&self, finished: Finished) {
        let _ = self.outcome.try_send(finished.outcome);
    }

    fn stop_cause(&self) -> Error {
        self.status.stop_cause()
    }
}

/// Dropping it ends the thread.
pub(super) struct ServerThread {
    state: Arc<GateState>,
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
}

impl ServerThread {
    /// How many steps it has not begun.
    pub fn backlog(&self) -> usize {
        self.commands.len()
    }

    pub fn send(&self, step: Step) -> Result<()> {
        self.commands
            .try_send(Command::Serve(step))
            .map_err(|_| error!(Stopped, "the gate's thread has ended"))
    }
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        if self.state.status.is_inherited() {
            std::mem::forget(self.thread.take());
            std::mem::forget(self.commands.clone());
            return;
        }
        self.state.is_closed.store(true, Release);
        let _ = self.commands.try_send(Command::Exit);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

pub(super) struct Server {
    state: Arc<GateState>,
    router: Arc<Router>,
    clock: Arc<dyn Clock>,
    /// Holds the workspace between steps.
    idle_workspace: Receiver<Box<Workspace>>,
    /// The actors put it back through this.
    return_workspace: Sender<Box<Workspace>>,
    credit: Arc<Credit>,
    timeout: Duration,
}

impl Server {
    pub fn new(
        state: Arc<GateState>,
        executor: &Executor,
        workspace: Box<Workspace>,
        credit: Credit,
        timeout: Duration,
    ) -> Self {
        let (return_workspace, idle_workspace) = bounded(1);
        let _ = return_workspace.try_send(workspace);
        Self {
            state,
            router: executor.router().clone(),
            clock: executor.clock().clone(),
            idle_workspace,
            return_workspace,
            credit: Arc::new(credit),
            timeout,
        }
    }

    pub fn spawn(self, max_steps: usize) -> Result<ServerThread> {
        let state = self.state.clone();
        // One more, for `Exit`.
        let (commands, inbox) = bounded(max_steps + 1);
        let spawned = spawn("us-gate", move || self.run(&inbox));
        let thread = spawned.map_err(|cause| error!(Io, "cannot start a gate's thread: {cause}"))?;
        Ok(ServerThread { state, commands, thread: Some(thread) })
    }

    fn run(&self, commands: &Receiver<Command>) {
        let mut was_busy = false;
        let mut last_served = 0;
        loop {
            let spin = if was_busy { SPIN } else { Duration::ZERO };
            let command = match spin_until(spin, || commands.try_recv().ok()) {
                Some(command) => Ok(command),
                None => commands.recv_timeout(IDLE_POLL),
            };
            was_busy = command.is_ok();
            match command {
                Ok(Command::Serve(step)) => {
                    let number = step.number;
                    self.serve(step, last_served);
                    last_served = number;
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.poll_doorbell(last_served);
                }
                Ok(Command::Exit) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Returns the step that the stream has reached, if that is later than `last_served` and needs its flag.
    ///
    /// If the stream waits for anything else, the application has misused the gate. This then records an
    /// error and lets the replay through with NaNs.
    fn poll_doorbell(&self, last_served: u32) -> Option<u32> {
        let (step, cause) = match self.state.doorbell.poll() {
            DoorbellState::Idle | DoorbellState::Raised { .. } => return None,
            DoorbellState::Submitted(step) if Doorbell::is_later(step, last_served) => return Some(step),
            DoorbellState::Submitted(step) => {
                (step, error!(Request, "a gate's steps arrived out of order; keep them on one stream"))
            }
            DoorbellState::UnannouncedReplay => (0, no_submit()),
        };
        self.state.fail(cause);
        self.state.doorbell.raise(step, None);
        None
    }

    /// Waits until the stream reaches a step after `last_served`, and returns that step. It returns `None` if
    /// the gate is closed first.
    fn wait_for_stream(&self, last_served: u32) -> Option<u32> {
        let is_closed = || self.state.is_closed.load(Acquire);
        let is_quiet =
            || matches!(self.state.doorbell.poll(), DoorbellState::Idle | DoorbellState::Raised { .. });
        loop {
            if let Some(reached) = spin_until(SPIN, || self.poll_doorbell(last_served)) {
                return Some(reached);
            }
            while is_quiet() && !is_closed() {
                thread::sleep(BUSY_POLL);
            }
            if is_closed() {
                return None;
            }
        }
    }

    fn serve(&self, step: Step, last_served: u32) {
        let Step { number, sequences, is_late, cancel, _served } = step;
        // Until the stream is at this step, an earlier replay may be reading the staging, and late tokens have
        // not arrived. If it is at a later step, this one's launch was left out.
        if self.wait_for_stream(last_served) != Some(number) {
            return;
        }
        let staged = catch_unwind(AssertUnwindSafe(|| self.stage(sequences?, is_late, cancel)));
        let staged = staged
            .unwrap_or_else(|panic| Err(error!(Stopped, "the gate panicked: {}", panic_message(&*panic))));
        let lines = staged.map_err(|error| self.state.fail(error)).ok();
        self.state.doorbell.raise(number, lines);
    }

    /// Has the actors put a step's rows in staging, and returns its number of tokens.
    fn stage(
        &self,
        mut sequences: Vec<CheckedSequence>,
        is_late: bool,
        cancel: Option<CancelToken>,
    ) -> Result<usize> {
        let state = &*self.state;
        state.status.check_running()?;
        if is_late {
            let mut tokens = state.doorbell.tokens();
            for sequence in &mut sequences {
                sequence.replace_new_tokens(&mut tokens, state.table().vocab_size())?;
            }
        }
        let positions = sequences.iter().map(CheckedSequence::len).sum();
        if positions == 0 {
            return Ok(0);
        }
        let mut countdown = Countdown::new(&*self.clock, self.timeout);
        // A step that timed out may still have it.
        let workspace = self.receive(&self.idle_workspace, &mut countdown)?;

        let (outcome, outcomes) = bounded(1);
        let reply = Reply { outcome, status: state.status.clone(), _credit: self.credit.clone() };
        let input = Input::Tokens { sequences, heads: state.heads.clone() };
        let share = Share {
            request: Arc::new(RowRequest { input, positions, tables: vec![state.table], dtype: state.dtype }),
            table: state.table,
            positions: 0..positions,
            output: Output::Gate(self.return_workspace.clone()),
            job: Arc::new(Job::new(0, Urgency::Decode, cancel, positions, None, Arc::new(reply))),
        };
        let batch = Batch::hashed(workspace, share, &state.shared);
        self.router.submit(Message::Deduper(DeduperMessage::Hashed(batch)));
        let outcome = self.receive(&outcomes, &mut countdown)?;
        outcome.map(|()| positions)
    }

    /// Receives from `from`, and keeps checking whether the engine has stopped.
    ///
    /// A plain `recv` could deadlock. A closing engine frees device memory, which blocks until the stream has
    /// passed this gate, and only after that does it drop the batch that this is waiting for.
    fn receive<T>(&self, from: &Receiver<T>, countdown: &mut Countdown<'_>) -> Result<T> {
        if let Some(received) = spin_until(SPIN.min(self.timeout), || from.try_recv().ok()) {
            return Ok(received);
        }
        loop {
            self.state.status.check_running()?;
            let Some(max_wait) = countdown.next_wait() else {
                let late = |_| error!(Io, "a gate's rows did not arrive within {:?}", self.timeout);
                return from.try_recv().map_err(late);
            };
            if let Ok(received) = from.recv_timeout(max_wait.min(STOP_POLL)) {
                return Ok(received);
            }
        }
    }
}
