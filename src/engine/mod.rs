//! The submit/complete queue that an application talks to.

mod actor_builder;
mod allocator;
pub(crate) mod assemble;
mod experts;
mod gate;
mod lease;
mod opening;
mod outcome;
mod plan;
mod platform;
mod rows;
mod validate;
mod waves;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use assemble::Assembly;
pub use gate::{Gate, GateOptions, GateStep};
pub use lease::Lease;
pub use opening::{MemoryPlan, OpenOptions, SlotArray};
pub use outcome::{Completion, EngineInfo, Rejected, Stats, Ticket};
use plan::ExpertPlan;
pub(crate) use platform::Platform;
pub use waves::Waves;

use crate::actor::{Credit, Credits, Finished, Heads, Message, SharedState};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::device::DeviceContext;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, HostMemory};
use crate::profile::StageProfile;
use crate::request::CancelToken;
use crate::runtime::{Admission, CompletionFilter, Executor, Status};

/// Serves one checkpoint's rows and experts. Any thread may call it.
///
/// A `submit_` call returns at once, and each ticket gets exactly one [`Completion`]. The blocking
/// calls wait for their own, which nothing else sees. Dropping the engine is [`Self::close`].
///
/// In a child made by `fork` every request fails, and dropping it leaves the parent's alone. Open a new one.
pub struct Engine {
    // The actors unwind first, and the device is released last.
    executor: Executor,
    shared: Arc<SharedState>,
    config: Config,
    experts: ExpertPlan,
    all_heads: OnceLock<Result<Arc<Heads>>>,
    hints: Credits,
    gates: Credits,
    info: EngineInfo,
    memory: Arc<dyn HostMemory>,
    device: DeviceContext,
}

impl Engine {
    /// Plans its memory, refuses with the numbers if that does not fit, then allocates and starts.
    pub fn open(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        Self::open_with(checkpoint, config, OpenOptions::new())
    }

    /// [`Self::open`], with options that a configuration file cannot express.
    pub fn open_with(checkpoint: &Checkpoint, config: &Config, options: OpenOptions<'_>) -> Result<Self> {
        Assembly::new(checkpoint, config, options, &Platform::system())?.start()
    }

    /// What [`Self::open`] would allocate, and whether that fits. This opens no device.
    pub fn plan(checkpoint: &Checkpoint, config: &Config) -> Result<MemoryPlan> {
        assemble::plan(checkpoint, config, &Platform::system())
    }

    /// Checks that the files which it reads have not changed since the checkpoint was opened.
    pub fn verify(&self) -> Result<()> {
        self.status().check_running()?;
        self.shared.files.verify()
    }

    /// The checkpoint that it serves.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.shared.checkpoint
    }

    /// The modes in use, the memory planned, and any warnings.
    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// Totals since it opened.
    pub fn stats(&self) -> Stats {
        let counters = &self.shared.counters;
        Stats {
            reads: counters.reads.load(Relaxed),
            bytes_read: counters.bytes_read.load(Relaxed),
            keep_alive_reads: counters.keep_alive_reads.load(Relaxed),
            rows_from_cache: counters.rows_from_cache.load(Relaxed),
            expert_requests: counters.expert_requests.load(Relaxed),
            expert_misses: counters.expert_misses.load(Relaxed),
            expert_staging_hits: counters.expert_staging_hits.load(Relaxed),
            experts_read: counters.experts_read.load(Relaxed),
        }
    }

    /// How long work has waited for each actor, and taken in it, since it opened.
    pub fn profile(&self) -> Vec<StageProfile> {
        if self.status().is_inherited() { Vec::new() } else { self.shared.profiler.snapshot() }
    }

    /// A zeroed destination on the engine's device. It is the caller's, and outside the budget.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.status().check_running()?;
        match self.device.allocate_on_accelerator(len)? {
            Some(buffer) => Ok(buffer),
            None => Ok(Buffer::from_pages(self.memory.allocate(len)?, None)),
        }
    }

    /// The oldest completion, if one is ready.
    pub fn poll(&self) -> Option<Completion> {
        self.wait(Duration::ZERO)
    }

    /// The oldest completion, or `None` after `timeout`. `Duration::MAX` waits for ever, or until the
    /// engine has stopped and has none left.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        self.take(CompletionFilter::Any, timeout)
    }

    /// The completion of `ticket`, or `None` after `timeout` or if it has been taken already.
    pub fn wait_for(&self, ticket: Ticket, timeout: Duration) -> Option<Completion> {
        self.take(CompletionFilter::Ticket { number: ticket.0, is_blocking: false }, timeout)
    }

    /// An eventfd that is readable while [`Self::poll`] has a completion. Watch it; do not read it.
    ///
    /// An inline pipeline has none, because nothing would run while the application sleeps.
    pub fn completion_fd(&self) -> Result<BorrowedFd<'_>> {
        ensure!(
            !self.executor.is_inline(),
            Config,
            "pipeline {} has no threads and so no eventfd; use fused or staged",
            self.info.pipeline
        );
        self.status().check_process()?;
        self.executor.completions().fd()
    }

    /// Refuses all later requests and ends the open ones, without waiting. Their completions can still be
    /// taken, and blocking calls on other threads return.
    pub fn shutdown(&self) {
        self.executor.shut_down();
    }

    /// Drops the work that has not started, waits for what has, and frees everything.
    ///
    /// An error means that the kernel or the GPU never answered, and that their memory was leaked.
    pub fn close(mut self) -> Result<()> {
        self.executor.close()
    }

    fn status(&self) -> &Arc<Status> {
        &self.executor.completions().status
    }

    /// Gets a ticket. A blocking call waits for one.
    fn admit(&self, admission: Admission) -> Result<u64> {
        let try_admit = || match self.executor.completions().admit(admission) {
            Ok(ticket) => ticket.map(Ok),
            Err(refusal) => Poll::Ready(Err(refusal)),
        };
        match self.executor.wait_until(None, try_admit) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(self.status().stop_cause()),
        }
    }

    /// `None` if the hint is to be dropped.
    fn hint_credit(&self, cancel: Option<&CancelToken>) -> Result<Option<Credit>> {
        self.status().check_running()?;
        if cancel.is_some_and(CancelToken::is_cancelled) {
            return Ok(None);
        }
        Ok(self.hints.take())
    }

    fn send(&self, message: Message, is_blocking: bool) {
        self.executor.router().submit(message);
        // A blocking call drives an inline pipeline while it waits.
        if !is_blocking {
            self.executor.advance();
        }
    }

    /// Waits for a blocking call's completion.
    fn finish(&self, ticket: Ticket) -> Result<Completion> {
        let filter = CompletionFilter::Ticket { number: ticket.0, is_blocking: true };
        self.take(filter, Duration::MAX).ok_or_else(|| self.status().stop_cause())
    }

    fn take(&self, filter: CompletionFilter, timeout: Duration) -> Option<Completion> {
        let deadline = self.executor.clock().now().checked_add(timeout);
        let taken = self.executor.wait_until(deadline, || self.executor.completions().take(filter));
        let Poll::Ready(Some(finished)) = taken else { return None };
        let Finished { ticket, outcome, destination, grant, on_stream } = finished;
        let lease = grant.map(|grant| Lease::new(grant, self));
        // Also after an error, because some of the writes may have been enqueued.
        let handed_over = on_stream.map_or(Ok(()), |on_stream| on_stream.sync.hand_over());
        Some(Completion {
            ticket: Ticket(ticket),
            result: outcome.and(handed_over),
            buffer: destination,
            lease,
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.status().is_inherited() {
            // A forked child lacks the resident tables' pages, and may have mapped others at their addresses.
            std::mem::forget(self.shared.clone());
            // It may not call the accelerator's driver either.
            std::mem::forget(self.device.accelerator().cloned());
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("info", &self.info).finish_non_exhaustive()
    }
}
