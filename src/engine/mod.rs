//! The submit/complete queue that a host engine talks to.

mod admit;
mod assemble;
mod experts;
mod lease;
mod opening;
mod outcome;
mod plan;
mod stores;
mod waves;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use admit::CheckedRows;
pub use lease::Lease;
pub use opening::{MemoryPlan, OpenOptions, SlotArray};
pub use outcome::{Completion, EngineInfo, Rejected, Stats, Ticket};
use plan::ExpertPlan;
pub use waves::Waves;

use crate::actor::{
    Catalog, Finished, HasherMessage, HintCredit, HintCredits, Job, JobSink, Message, RowJob,
};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::device::Target;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Pages, Tiler};
use crate::request::{CancelToken, Gather, Rows};
use crate::runtime::{Crew, Pickup, Ticketing};

/// Serves one checkpoint's rows and experts. Any thread may call it.
///
/// A `submit_` call returns at once, and each ticket gets exactly one [`Completion`]. The blocking
/// calls wait for their own, which nothing else sees. Dropping the engine is [`Self::close`].
pub struct Engine {
    // The actors unwind first, and the device is released last.
    crew: Crew,
    catalog: Arc<Catalog>,
    config: Config,
    experts: ExpertPlan,
    hints: HintCredits,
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
            expert_requests: counters.expert_requests.load(Relaxed),
            expert_misses: counters.expert_misses.load(Relaxed),
            expert_staging_hits: counters.expert_staging_hits.load(Relaxed),
            experts_read: counters.experts_read.load(Relaxed),
        }
    }

    /// A zeroed destination on the engine's device. It is the caller's, and outside the budget.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        match self.target.allocate_on_gpu(len)? {
            Some(buffer) => Ok(buffer),
            None => Ok(Buffer::from_pages(Pages::new(len)?, None)),
        }
    }

    /// The bytes that a destination for `gather` needs.
    pub fn gather_len(&self, gather: &Gather<'_>) -> Result<usize> {
        Ok(self.check_gather(gather)?.len)
    }

    /// Starts a gather. The completion returns `destination`.
    pub fn submit_gather(&self, gather: &Gather<'_>, destination: Buffer) -> Result<Ticket, Rejected> {
        self.start_rows(self.check_gather(gather), destination, false)
    }

    /// Starts a request for rows by id. The completion returns `destination`.
    pub fn submit_rows(&self, rows: &Rows<'_>, destination: Buffer) -> Result<Ticket, Rejected> {
        self.start_rows(self.check_rows(rows), destination, false)
    }

    /// Gathers into host memory, and waits.
    pub fn gather(&self, gather: &Gather<'_>, out: &mut [u8]) -> Result<()> {
        self.fill(self.check_gather(gather), out)
    }

    /// Fetches rows by id into host memory, and waits.
    pub fn rows(&self, rows: &Rows<'_>, out: &mut [u8]) -> Result<()> {
        self.fill(self.check_rows(rows), out)
    }

    /// The oldest completion, if one is ready.
    pub fn poll(&self) -> Option<Completion> {
        self.wait(Duration::ZERO)
    }

    /// The oldest completion, or `None` after `timeout`. `Duration::MAX` waits for ever.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        self.take(Pickup::Any, timeout)
    }

    /// The completion of `ticket`, or `None` after `timeout` or if it has been taken already.
    pub fn wait_for(&self, ticket: Ticket, timeout: Duration) -> Option<Completion> {
        self.take(Pickup::Ticket(ticket.0), timeout)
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
        self.crew.mailbox.fd()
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
    fn hint_credit(&self, cancel: Option<&CancelToken>) -> Result<Option<HintCredit>> {
        if self.crew.mailbox.is_stopped() {
            return Err(self.crew.mailbox.stop_cause());
        }
        Ok(self.hints.take().filter(|_| !cancel.is_some_and(CancelToken::is_cancelled)))
    }

    fn send(&self, message: Message, blocking: bool) {
        self.crew.submit(message);
        if !blocking {
            self.crew.advance();
        }
    }

    fn start_rows(
        &self,
        request: Result<CheckedRows<'_>>,
        mut buffer: Buffer,
        blocking: bool,
    ) -> Result<Ticket, Rejected> {
        let admitted = request.and_then(|request| {
            self.check_destination(&request, &buffer)?;
            Ok((self.ticket(Ticketing { blocking, takes_lease: false })?, request))
        });
        let (ticket, CheckedRows { order, stride, priority, scheduling, .. }) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        let (cancel, units) = (scheduling.cancel.cloned(), order.positions * order.tables.len());
        let job = Job::new(ticket, priority, cancel, units, Some(&mut buffer), self.crew.mailbox.clone());
        let request = RowJob::new(Tiler::new(buffer, stride), order, job);
        self.send(Message::Hasher(HasherMessage::Submitted(request)), blocking);
        Ok(Ticket(ticket))
    }

    fn fill(&self, request: Result<CheckedRows<'_>>, out: &mut [u8]) -> Result<()> {
        Buffer::lend(out, |destination| self.finish(self.start_rows(request, destination, true)?).map(drop))
    }

    /// Waits for a blocking call's completion, and returns it if it is a success.
    fn finish(&self, ticket: Ticket) -> Result<Completion> {
        let completion =
            self.wait_for(ticket, Duration::MAX).ok_or_else(|| self.crew.mailbox.stop_cause())?;
        completion.result.clone().map(|()| completion)
    }

    fn take(&self, pickup: Pickup, timeout: Duration) -> Option<Completion> {
        let deadline = Instant::now().checked_add(timeout);
        let Finished { ticket, outcome, destination, grant } =
            self.crew.wait_until(deadline, || self.crew.mailbox.take(pickup))??;
        let lease = grant.map(|grant| Lease::new(grant, &self.crew));
        Some(Completion { ticket: Ticket(ticket), result: outcome, buffer: destination, lease })
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("info", &self.info).finish_non_exhaustive()
    }
}
