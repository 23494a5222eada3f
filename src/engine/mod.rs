//! The submit/complete queue that a host engine talks to.

mod admit;
mod assemble;
mod experts;
mod gate;
mod lease;
mod opening;
mod outcome;
mod plan;
mod rows;
mod stores;
mod waves;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

#[cfg(test)]
pub(crate) use experts::distinct;
pub use gate::{Gate, GateOptions, GateStep};
pub use lease::Lease;
pub use opening::{MemoryPlan, OpenOptions, SlotArray};
pub use outcome::{Completion, EngineInfo, Rejected, Stats, Ticket};
use plan::ExpertPlan;
pub use waves::Waves;

use crate::actor::{Catalog, Credit, Credits, Finished, Heads, JobSink, Message};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::device::Target;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Pages};
use crate::profile::StageProfile;
use crate::request::CancelToken;
use crate::runtime::{Crew, Pickup, Ticketing};

/// Serves one checkpoint's rows and experts. Any thread may call it.
///
/// A `submit_` call returns at once, and each ticket gets exactly one [`Completion`]. The blocking
/// calls wait for their own, which nothing else sees. Dropping the engine is [`Self::close`].
///
/// In a child made by `fork` every request fails, and dropping it leaves the parent's alone. Open a new one.
pub struct Engine {
    // The actors unwind first, and the device is released last.
    crew: Crew,
    catalog: Arc<Catalog>,
    config: Config,
    experts: ExpertPlan,
    all_heads: OnceLock<Result<Arc<Heads>>>,
    hints: Credits,
    gates: Credits,
    info: EngineInfo,
    target: Target,
}

impl Engine {
    /// Plans its memory, refuses with the numbers if that does not fit, then allocates and starts.
    pub fn open(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        Self::open_with(checkpoint, config, OpenOptions::new())
    }

    /// [`Self::open`], with more say for the host.
    pub fn open_with(checkpoint: &Checkpoint, config: &Config, options: OpenOptions<'_>) -> Result<Self> {
        assemble::open(checkpoint, config, options)
    }

    /// What [`Self::open`] would allocate, and whether that fits. This opens no device.
    pub fn plan(checkpoint: &Checkpoint, config: &Config) -> Result<MemoryPlan> {
        assemble::plan(checkpoint, config)
    }

    /// Checks that the files which it reads have not changed since the checkpoint was opened.
    pub fn verify(&self) -> Result<()> {
        self.crew.mailbox.check_running()?;
        self.catalog.files.verify()
    }

    /// The checkpoint that it serves.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.catalog.checkpoint
    }

    /// The modes in use, the memory planned, and any warnings.
    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// Totals since it opened.
    pub fn stats(&self) -> Stats {
        let counters = &self.catalog.counters;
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
        if self.crew.mailbox.is_inherited() { Vec::new() } else { self.catalog.profiler.snapshot() }
    }

    /// A zeroed destination on the engine's device. It is the caller's, and outside the budget.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.crew.mailbox.check_running()?;
        match self.target.allocate_on_gpu(len)? {
            Some(buffer) => Ok(buffer),
            None => Ok(Buffer::from_pages(Pages::new(len)?, None)),
        }
    }

    /// The oldest completion, if one is ready.
    pub fn poll(&self) -> Option<Completion> {
        self.wait(Duration::ZERO)
    }

    /// The oldest completion, or `None` after `timeout`. `Duration::MAX` waits for ever, or until the
    /// engine has stopped and has none left.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        self.take(Pickup::Any, timeout)
    }

    /// The completion of `ticket`, or `None` after `timeout` or if it has been taken already.
    pub fn wait_for(&self, ticket: Ticket, timeout: Duration) -> Option<Completion> {
        self.take(Pickup::Ticket { number: ticket.0, blocking: false }, timeout)
    }

    /// An eventfd that is readable while [`Self::poll`] has a completion. Watch it; do not read it.
    ///
    /// An inline pipeline has none, because nothing would run while the host sleeps.
    pub fn completion_fd(&self) -> Result<BorrowedFd<'_>> {
        ensure!(
            !self.crew.is_inline(),
            Config,
            "pipeline {} has no threads and so no eventfd; use fused or staged",
            self.info.pipeline
        );
        self.crew.mailbox.check_process()?;
        self.crew.mailbox.fd()
    }

    /// Refuses all later requests and ends the open ones, without waiting. Their completions can still be
    /// taken, and blocking calls on other threads return.
    pub fn shutdown(&self) {
        self.crew.shut_down();
    }

    /// Drops the work that has not started, waits for what has, and frees everything.
    ///
    /// An error means that the kernel or the GPU never answered, and that their memory was leaked.
    pub fn close(mut self) -> Result<()> {
        self.crew.close()
    }

    fn ticket(&self, ticketing: Ticketing) -> Result<u64> {
        let admit = || self.crew.mailbox.admit(ticketing).transpose();
        admit()
            .or_else(|| self.crew.wait_until(None, admit))
            .unwrap_or_else(|| Err(self.crew.mailbox.stop_cause()))
    }

    /// `None` if the hint is to be dropped.
    fn hint_credit(&self, cancel: Option<&CancelToken>) -> Result<Option<Credit>> {
        self.crew.mailbox.check_running()?;
        Ok(self.hints.take().filter(|_| !cancel.is_some_and(CancelToken::is_cancelled)))
    }

    fn send(&self, message: Message, blocking: bool) {
        self.crew.router.submit(message);
        if !blocking {
            self.crew.advance();
        }
    }

    /// Waits for a blocking call's completion.
    fn finish(&self, ticket: Ticket) -> Result<Completion> {
        let pickup = Pickup::Ticket { number: ticket.0, blocking: true };
        self.take(pickup, Duration::MAX).ok_or_else(|| self.crew.mailbox.stop_cause())
    }

    fn take(&self, pickup: Pickup, timeout: Duration) -> Option<Completion> {
        let deadline = Instant::now().checked_add(timeout);
        let Finished { ticket, outcome, destination, grant, stream_order } =
            self.crew.wait_until(deadline, || self.crew.mailbox.take(pickup))??;
        let lease = grant.map(|grant| Lease::new(grant, self));
        let result = outcome.and(stream_order.map_or(Ok(()), |order| order.hand_over()));
        Some(Completion { ticket: Ticket(ticket), result, buffer: destination, lease })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A child lacks some of the catalog's pages, and may have mapped others in their place.
        if self.crew.mailbox.is_inherited() {
            std::mem::forget((self.catalog.clone(), self.target.gpu().cloned()));
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("info", &self.info).finish_non_exhaustive()
    }
}
