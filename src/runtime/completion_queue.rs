//! The callers' side of an engine: tickets for the requests that are admitted, and completions that wait
//! to be taken.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use super::Status;
use super::scheduler::Notifier;
use crate::actor::{Finished, JobSink};
use crate::config::Queues;
use crate::error::{Error, Result, ensure};
use crate::lock::lock;
use crate::sys::EventFd;

/// What a request needs in order to be admitted.
#[derive(Clone, Copy)]
pub(crate) struct Admission {
    /// A blocking call's completion is its own: polls and the eventfd do not see it.
    pub is_blocking: bool,
    pub takes_lease: bool,
}

/// Which completion a caller wants.
#[derive(Clone, Copy)]
pub(crate) enum CompletionFilter {
    Any,
    Ticket { number: u64, is_blocking: bool },
}

pub(crate) struct CompletionQueue {
    limits: Queues,
    state: Mutex<State>,
    pub status: Arc<Status>,
    /// Notified after each completion, and whenever else a waiting caller should look again.
    pub(super) changed: Box<dyn Notifier>,
    /// Made on request, so that only those who watch it pay for it.
    event_fd: OnceLock<EventFd>,
}

#[derive(Default)]
struct State {
    last_ticket: u64,
    running: HashMap<u64, Admission>,
    /// Completions for polls and waits.
    public: VecDeque<Finished>,
    /// Completions for blocking calls.
    private: VecDeque<Finished>,
    /// Leases that exist, and acquires that may yet give one.
    leases: usize,
}

impl CompletionQueue {
    pub(super) fn new(limits: Queues, changed: Box<dyn Notifier>) -> Self {
        Self {
            limits,
            state: Mutex::default(),
            status: Arc::new(Status::new()),
            changed,
            event_fd: OnceLock::new(),
        }
    }

    /// Reserves room for a request all the way to its completion, and returns its ticket. Only a blocking call
    /// gets `Pending`, which means that there will be room once a running request ends.
    pub fn admit(&self, admission: Admission) -> Result<Poll<u64>> {
        self.status.check_running()?;
        let Queues { requests, leases, .. } = self.limits;
        let mut state = lock(&self.state);
        ensure!(
            !admission.takes_lease || state.leases < leases,
            Busy,
            "all {leases} of queues.leases are in use; drop a lease"
        );
        if !admission.is_blocking {
            let open = state.running.len() + state.public.len();
            ensure!(open < requests, Busy, "all {requests} of queues.requests are in use; take a completion");
        } else if state.running.len() >= requests {
            return Ok(Poll::Pending);
        }
        if admission.takes_lease {
            state.leases += 1;
        }
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        state.running.insert(ticket, admission);
        Ok(Poll::Ready(ticket))
    }

    pub fn return_lease(&self) {
        lock(&self.state).leases -= 1;
    }

    /// Takes the oldest completion that `filter` accepts. `Ready(None)` means that none will ever come.
    pub fn take(&self, filter: CompletionFilter) -> Poll<Option<Finished>> {
        let mut state = lock(&self.state);
        let was_readable = !state.public.is_empty();
        let taken = match filter {
            CompletionFilter::Any => {
                let is_over = self.status.is_stopped() && state.running.is_empty();
                if state.public.is_empty() && !is_over {
                    return Poll::Pending;
                }
                state.public.pop_front()
            }
            CompletionFilter::Ticket { number, is_blocking } => {
                if state.running.get(&number).is_some_and(|admission| admission.is_blocking == is_blocking) {
                    return Poll::Pending;
                }
                let queue = if is_blocking { &mut state.private } else { &mut state.public };
                let index = queue.iter().position(|finished| finished.ticket == number);
                index.and_then(|index| queue.remove(index))
            }
        };
        if was_readable
            && state.public.is_empty()
            && let Some(event_fd) = self.event_fd.get()
        {
            event_fd.clear();
        }
        Poll::Ready(taken)
    }

    /// Drops the completions that nobody took.
    pub(super) fn discard(&self) {
        // They are dropped outside the lock, because freeing a buffer may wait for its device.
        let untaken = std::mem::take(&mut lock(&self.state).public);
        drop(untaken);
    }

    /// Readable while a public completion waits.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        let state = lock(&self.state);
        if let Some(event_fd) = self.event_fd.get() {
            return Ok(event_fd.fd());
        }
        let event_fd = EventFd::new()?;
        if !state.public.is_empty() {
            event_fd.raise();
        }
        Ok(self.event_fd.get_or_init(|| event_fd).fd())
    }
}

impl JobSink for CompletionQueue {
    fn complete(&self, finished: Finished) {
        let mut state = lock(&self.state);
        let Some(admission) = state.running.remove(&finished.ticket) else { return };
        if admission.takes_lease && finished.grant.is_none() {
            state.leases -= 1;
        }
        if admission.is_blocking {
            state.private.push_back(finished);
        } else {
            if state.public.is_empty()
                && let Some(event_fd) = self.event_fd.get()
            {
                event_fd.raise();
            }
            state.public.push_back(finished);
        }
        drop(state);
        self.changed.notify_all();
    }

    fn stop_cause(&self) -> Error {
        self.status.stop_cause()
    }
}
