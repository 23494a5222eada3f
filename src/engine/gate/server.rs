//! A gate's thread. It has each step's rows staged when the stream gets to it, raises the flag whatever
//! happens, and watches for replays that no submit came before.
//!
//! It shares nothing that a waiting stream could hold up: it has a workspace of its own, makes no CUDA
//! call, and outlives the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};

use crate::actor::{
    Batch, Catalog, Credit, DeduperMessage, Finished, Heads, Input, Job, JobSink, Message, Output, RowOrder,
    Urgency, Workspace,
};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::device::cuda::{Board, Sighting};
use crate::error::{Error, Result, ensure, error, panic_message};
use crate::hash::Context;
use crate::memory::Buffer;
use crate::request::CancelToken;
use crate::runtime::{Crew, Mailbox, Router};
use crate::thread::spin_until;

/// How long a replay that no submit came before may wait.
const WATCH: Duration = Duration::from_millis(50);
/// The GPU's writes wake nobody, so they are polled for: without a pause at first, and then this often.
const SPIN: Duration = Duration::from_micros(200);
const POLL: Duration = Duration::from_micros(20);
const STOP_POLL: Duration = Duration::from_millis(1);

pub(super) struct Shared {
    pub board: Board,
    pub catalog: Arc<Catalog>,
    pub table: usize,
    pub heads: Arc<Heads>,
    pub dtype: Dtype,
    pub mailbox: Arc<Mailbox>,
    pub first_error: Mutex<Option<Error>>,
    pub is_closed: AtomicBool,
    /// Keeps the memory that the kernel reads, wherever its workspace is.
    pub _staging: Buffer,
}

impl Shared {
    pub fn table(&self) -> &Table {
        &self.catalog.checkpoint.tables()[self.table]
    }

    pub fn fail(&self, error: Error) {
        self.first_error.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    }
}

pub(super) fn no_submit() -> Error {
    error!(Request, "a graph reached its gate with no submit before its launch")
}

pub(super) struct Step {
    pub number: u32,
    pub sequences: Result<Vec<Context>>,
    pub is_late: bool,
    pub cancel: Option<CancelToken>,
    /// Its drop tells a submit that waits.
    pub _served: Sender<()>,
}

/// Where one step's completion goes.
struct Reply {
    outcome: Sender<Result<()>>,
    mailbox: Arc<Mailbox>,
    _place: Arc<Credit>,
}

impl JobSink for Reply {
    fn complete(&self, finished: Finished) {
        let _ = self.outcome.try_send(finished.outcome);
    }

    fn stop_cause(&self) -> Error {
        self.mailbox.stop_cause()
    }
}

/// Dropping it ends the thread.
pub(super) struct ServerThread {
    shared: Arc<Shared>,
    steps: Sender<Option<Step>>,
    thread: Option<JoinHandle<()>>,
}

impl ServerThread {
    /// Steps that it has not begun.
    pub fn backlog(&self) -> usize {
        self.steps.len()
    }

    pub fn send(&self, step: Step) -> Result<()> {
        self.steps.try_send(Some(step)).map_err(|_| error!(Stopped, "the gate's thread has ended"))
    }
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        if self.shared.mailbox.is_inherited() {
            return std::mem::forget((self.thread.take(), self.steps.clone()));
        }
        self.shared.is_closed.store(true, Release);
        let _ = self.steps.try_send(None);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

pub(super) struct Server {
    shared: Arc<Shared>,
    router: Arc<Router>,
    /// The workspace rests here between steps.
    home: (Sender<Box<Workspace>>, Receiver<Box<Workspace>>),
    place: Arc<Credit>,
    timeout: Duration,
}

impl Server {
    pub fn new(
        shared: Arc<Shared>,
        crew: &Crew,
        space: Box<Workspace>,
        place: Credit,
        timeout: Duration,
    ) -> Self {
        let home = bounded(1);
        let _ = home.0.try_send(space);
        Self { shared, router: crew.router.clone(), home, place: Arc::new(place), timeout }
    }

    pub fn spawn(self, most_steps: usize) -> Result<ServerThread> {
        let (shared, (steps, inbox)) = (self.shared.clone(), bounded(most_steps + 1));
        let spawned = thread::Builder::new().name("us-gate".into()).spawn(move || self.run(&inbox));
        let thread = spawned.map_err(|cause| error!(Io, "cannot start a gate's thread: {cause}"))?;
        Ok(ServerThread { shared, steps, thread: Some(thread) })
    }

    /// It ends at `None`.
    fn run(&self, steps: &Receiver<Option<Step>>) {
        crate::thread::prepare_thread();
        let (mut was_busy, mut last) = (false, 0);
        loop {
            let next = spin_until(if was_busy { SPIN } else { Duration::ZERO }, || steps.try_recv().ok());
            let next = next.map_or_else(|| steps.recv_timeout(WATCH), Ok);
            was_busy = next.is_ok();
            match next {
                Ok(Some(step)) => {
                    let done = std::mem::replace(&mut last, step.number);
                    self.serve(step, done);
                }
                Err(RecvTimeoutError::Timeout) => _ = self.watch(last),
                Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// The step after `done` whose submit the stream has reached, if that is still to be raised.
    fn watch(&self, done: u32) -> Option<u32> {
        let (step, cause) = match self.shared.board.look() {
            Sighting::Nothing => return None,
            Sighting::Step(step) if Board::is_later(step, done) => return Some(step),
            Sighting::Step(step) => {
                (step, error!(Request, "a gate's steps arrived out of order; keep them on one stream"))
            }
            Sighting::UnannouncedReplay => (0, no_submit()),
        };
        self.shared.fail(cause);
        self.shared.board.raise(step, 0);
        None
    }

    fn serve(&self, Step { number, sequences, is_late, cancel, _served }: Step, done: u32) {
        // Until then an earlier replay may be reading the staging, and late tokens have not arrived.
        let reached = loop {
            if let Some(reached) = spin_until(SPIN, || self.watch(done)) {
                break reached;
            }
            while self.shared.board.look() == Sighting::Nothing && !self.shared.is_closed.load(Acquire) {
                thread::sleep(POLL);
            }
            if self.shared.is_closed.load(Acquire) {
                return;
            }
        };
        // The stream is at a later submit, so this step's launch was left out.
        if reached != number {
            return;
        }
        let staged = catch_unwind(AssertUnwindSafe(|| self.stage(sequences?, is_late, cancel)));
        let staged = staged
            .unwrap_or_else(|panic| Err(error!(Stopped, "the gate panicked: {}", panic_message(&*panic))));
        let lines = staged.unwrap_or_else(|error| {
            self.shared.fail(error);
            0
        });
        self.shared.board.raise(number, lines);
    }

    /// Returns the number of tokens.
    fn stage(
        &self,
        mut sequences: Vec<Context>,
        is_late: bool,
        cancel: Option<CancelToken>,
    ) -> Result<usize> {
        let Shared { board, catalog, table, heads, dtype, .. } = &*self.shared;
        self.shared.mailbox.check_running()?;
        if is_late {
            let (mut tokens, vocab_size) = (board.tokens(), self.shared.table().vocab_size());
            sequences
                .iter_mut()
                .try_for_each(|sequence| sequence.replace_new_tokens(&mut tokens, vocab_size))?;
        }
        let positions = sequences.iter().map(Context::len).sum();
        if positions == 0 {
            return Ok(0);
        }
        let deadline = Instant::now().checked_add(self.timeout);
        // A step that timed out may still have it.
        let space = self.receive(&self.home.1, deadline)?;

        let (outcome, outcomes) = bounded(1);
        let reply = Reply { outcome, mailbox: self.shared.mailbox.clone(), _place: self.place.clone() };
        let job = Arc::new(Job::new(0, Urgency::Decode, cancel, positions, None, Arc::new(reply)));
        let input = Input::Tokens { sequences, heads: heads.clone() };
        let order = Arc::new(RowOrder { input, positions, tables: vec![*table], dtype: *dtype });
        let output = Output::Gate(self.home.0.clone());
        let batch =
            Batch::hashed(space, (*table, catalog.checkpoint.tables()), (order, 0..positions), output, job);
        self.router.submit(Message::Deduper(DeduperMessage::Hashed(batch)));
        self.receive(&outcomes, deadline)?.map(|()| positions)
    }

    /// A closing engine frees device memory, which waits for the stream, before it drops its batches.
    fn receive<T>(&self, from: &Receiver<T>, deadline: Option<Instant>) -> Result<T> {
        let mut received = spin_until(SPIN.min(self.timeout), || from.try_recv().ok());
        loop {
            if let Some(received) = received {
                return Ok(received);
            }
            self.shared.mailbox.check_running()?;
            ensure!(
                deadline.is_none_or(|deadline| Instant::now() < deadline),
                Io,
                "a gate's rows did not arrive within {:?}",
                self.timeout
            );
            received = from.recv_timeout(STOP_POLL).ok();
        }
    }
}
