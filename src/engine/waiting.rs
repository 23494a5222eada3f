//! The calls in which a caller waits, for a completion or for room, and the time that this costs it.

use std::os::fd::BorrowedFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::{Completion, Engine, Lease, Ticket, WaitError};
use crate::actor::{Finished, Message};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::runtime::{Admission, CompletionFilter, Ended, RequestKind};

/// A request that has its ticket, and has not been sent yet.
pub(super) struct Admitted {
    pub ticket: Ticket,
    pub request: Message,
}

impl Engine {
    /// The oldest completion, if one is ready.
    pub fn poll(&self) -> Option<Completion> {
        self.wait(Duration::ZERO)
    }

    /// The oldest completion, or `None` after `timeout`. `Duration::MAX` waits for ever, or until the
    /// engine has stopped and has none left.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        self.take(CompletionFilter::Any, timeout).ok()
    }

    /// The completion of `ticket`, or `None` after `timeout` or if it has been taken already.
    pub fn wait_for(&self, ticket: Ticket, timeout: Duration) -> Option<Completion> {
        self.try_wait_for(ticket, timeout).ok()
    }

    /// [`Self::wait_for`], which says why there is no completion.
    pub fn try_wait_for(&self, ticket: Ticket, timeout: Duration) -> Result<Completion, WaitError> {
        self.take(CompletionFilter::Tickets { numbers: &[ticket.0], is_blocking: false }, timeout)
    }

    /// An eventfd that is readable while [`Self::poll`] has a completion, or a
    /// [wave that was polled for](crate::Waves::try_next) has landed. Watch it; do not read it. Each of those
    /// is also an edge for `EPOLLET`, so a watcher need not take the completions that are not its own.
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

    /// Gets a ticket. A blocking call waits for one.
    pub(super) fn admit(&self, kind: RequestKind, is_blocking: bool) -> Result<u64> {
        let admission =
            Admission { kind, is_blocking, is_watched: false, submitted: self.executor.clock().now() };
        let mut has_waited = false;
        let try_admit = || match self.executor.completions().admit(admission) {
            Ok(ticket) => {
                has_waited |= ticket.is_pending();
                ticket.map(Ok)
            }
            Err(refusal) => Poll::Ready(Err(refusal)),
        };
        let admitted = self.executor.wait_until(None, try_admit);
        if has_waited {
            self.count_stall(admission, admission.submitted);
        }
        match admitted {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(self.status().stop_cause()),
        }
    }

    /// Sends a blocking call's request, and waits for its completion.
    pub(super) fn call(&self, Admitted { ticket, request }: Admitted) -> Result<Completion> {
        let started = self.executor.clock().now();
        self.shared.counters.waiters.during(|| self.executor.submit_blocking(ticket.0, request));
        let filter = CompletionFilter::Tickets { numbers: &[ticket.0], is_blocking: true };
        self.take_since(started, filter, Duration::MAX).map_err(|_| self.status().stop_cause())
    }

    /// Sends a request whose completion is taken later.
    pub(super) fn submit(&self, Admitted { ticket, request }: Admitted) -> Ticket {
        self.send(request);
        ticket
    }

    pub(super) fn take(
        &self,
        filter: CompletionFilter<'_>,
        timeout: Duration,
    ) -> Result<Completion, WaitError> {
        self.take_since(self.executor.clock().now(), filter, timeout)
    }

    /// For a caller that has been waiting since `started`.
    fn take_since(
        &self,
        started: Instant,
        filter: CompletionFilter<'_>,
        timeout: Duration,
    ) -> Result<Completion, WaitError> {
        if self.status().is_inherited() {
            return Err(WaitError::Forked);
        }
        let completions = self.executor.completions();
        let wait = || self.executor.wait_until(started.checked_add(timeout), || completions.take(filter));
        let taken = self.shared.counters.waiters.during(wait);
        match taken {
            Poll::Ready(Some(Ended { admission, finished })) => {
                let completion = self.completion(finished);
                let error_kind = completion.result.as_ref().err().map(Error::kind);
                // An acquire that finds too few slots is only refused, and changes nothing.
                if error_kind != Some(ErrorKind::Capacity) {
                    self.count_stall(admission, started);
                    let has_failed = error_kind.is_some_and(|kind| kind != ErrorKind::Cancelled);
                    self.shared.counters.failed_requests.add(has_failed.into());
                }
                Ok(completion)
            }
            Poll::Ready(None) => Err(WaitError::UnknownTicket),
            Poll::Pending => {
                if let CompletionFilter::Tickets { numbers, .. } = filter
                    && let Some(admission) = completions.admission_of(numbers[0])
                {
                    self.count_stall(admission, started);
                }
                Err(WaitError::TimedOut)
            }
        }
    }

    /// Counts a wait for a request that began at `started` and ends now. A thread that waits for any completion
    /// was only idle before that request was submitted.
    fn count_stall(&self, admission: Admission, started: Instant) {
        let stall = self.executor.clock().now().saturating_duration_since(started.max(admission.submitted));
        let counter = match admission.kind {
            RequestKind::Rows => &self.shared.counters.row_stall_ns,
            RequestKind::Acquire => &self.shared.counters.expert_stall_ns,
        };
        counter.add(stall.as_nanos() as u64);
    }

    fn completion(&self, finished: Finished) -> Completion {
        let Finished { ticket, outcome, destination, grant, on_stream } = finished;
        let lease = grant.map(|grant| Lease::new(grant, self));
        // Also after an error, because some of the writes may have been enqueued.
        let handed_over = on_stream.map_or(Ok(()), |on_stream| on_stream.sync.hand_over());
        Completion { ticket: Ticket(ticket), result: outcome.and(handed_over), buffer: destination, lease }
    }
}
