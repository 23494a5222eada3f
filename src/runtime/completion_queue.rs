//! The callers' side of an engine: tickets for the requests that are admitted, and completions that wait
//! to be taken.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Instant;

use nohash_hasher::IntMap;

use super::Status;
use super::scheduler::Notifier;
use crate::actor::{Finished, JobSink};
use crate::config::Queues;
use crate::error::{Error, Result, ensure};
use crate::lock::lock;
use crate::sys::EventFd;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestKind {
    Rows,
    Acquire,
}

/// What the queue knows of a request.
#[derive(Clone, Copy)]
pub(crate) struct Admission {
    pub kind: RequestKind,
    /// A blocking call's completion is its own: polls and the eventfd do not see it.
    pub is_blocking: bool,
    /// Whether the eventfd sees it all the same.
    pub is_watched: bool,
    pub submitted: Instant,
}

impl Admission {
    /// An acquire may wait for other callers' leases, so it must not take the room that they need to get on.
    /// `queues.leases` limits those instead.
    fn takes_blocking_room(self) -> bool {
        self.is_blocking && self.kind == RequestKind::Rows
    }
}

/// A request whose completion has not been taken.
pub(crate) struct Ended {
    pub admission: Admission,
    pub finished: Finished,
}

/// Which completion a caller wants.
#[derive(Clone, Copy)]
pub(crate) enum CompletionFilter<'a> {
    Any,
    /// One of these tickets', which are all blocking calls or all submits.
    Tickets {
        numbers: &'a [u64],
        is_blocking: bool,
    },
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
    running: IntMap<u64, Admission>,
    /// How many of those are submits.
    submits: usize,
    /// How many are blocking calls for rows.
    blocking: usize,
    /// Completions for polls and waits.
    public: VecDeque<Ended>,
    /// Completions for blocking calls.
    private: VecDeque<Ended>,
    /// Leases that exist, and acquires that may yet give one.
    leases: usize,
}

impl State {
    fn is_readable(&self) -> bool {
        !self.public.is_empty() || self.private.iter().any(|ended| ended.admission.is_watched)
    }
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
    /// gets `Pending`, which means that there will be room once another blocking call ends.
    ///
    /// Blocking calls and submits each have `queues.requests` of their own. Otherwise a submit could be refused
    /// for a request whose end the application never hears of.
    pub fn admit(&self, admission: Admission) -> Result<Poll<u64>> {
        self.status.check_running()?;
        let Queues { requests, leases, .. } = self.limits;
        let takes_lease = admission.kind == RequestKind::Acquire;
        let mut state = lock(&self.state);
        ensure!(
            !takes_lease || state.leases < leases,
            Busy,
            "all {leases} of queues.leases are in use; drop a lease"
        );
        if !admission.is_blocking {
            let open = state.submits + state.public.len();
            ensure!(open < requests, Busy, "all {requests} of queues.requests are in use; take a completion");
            state.submits += 1;
        } else if admission.takes_blocking_room() {
            if state.blocking == requests {
                return Ok(Poll::Pending);
            }
            state.blocking += 1;
        }
        if takes_lease {
            state.leases += 1;
        }
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        state.running.insert(ticket, admission);
        Ok(Poll::Ready(ticket))
    }

    /// `None` unless that request is running.
    pub fn admission_of(&self, ticket: u64) -> Option<Admission> {
        lock(&self.state).running.get(&ticket).copied()
    }

    pub fn return_lease(&self) {
        lock(&self.state).leases -= 1;
    }

    /// Takes the oldest completion that `filter` accepts. `Ready(None)` means that none will ever come.
    pub fn take(&self, filter: CompletionFilter<'_>) -> Poll<Option<Ended>> {
        self.change(|state| match filter {
            CompletionFilter::Any => {
                let is_over = self.status.is_stopped() && state.running.is_empty();
                if state.public.is_empty() && !is_over {
                    Poll::Pending
                } else {
                    state.public.pop_front().into()
                }
            }
            CompletionFilter::Tickets { numbers, is_blocking } => {
                let is_running = |number| {
                    state.running.get(number).is_some_and(|admission| admission.is_blocking == is_blocking)
                };
                if numbers.iter().all(is_running) {
                    return Poll::Pending;
                }
                let queue = if is_blocking { &mut state.private } else { &mut state.public };
                let index = queue.iter().position(|ended| numbers.contains(&ended.finished.ticket));
                index.and_then(|index| queue.remove(index)).into()
            }
        })
    }

    /// Has the eventfd announce these blocking calls' completions.
    pub fn watch(&self, tickets: &[u64]) {
        self.change(|State { running, private, .. }| {
            let ended = private.iter_mut().filter(|ended| tickets.contains(&ended.finished.ticket));
            ended.for_each(|ended| ended.admission.is_watched = true);
            for ticket in tickets {
                running.entry(*ticket).and_modify(|admission| admission.is_watched = true);
            }
        });
    }

    /// Changes the state, and keeps the eventfd in step with it.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let Some(event_fd) = self.event_fd.get() else { return change(&mut state) };
        let was_readable = state.is_readable();
        let outcome = change(&mut state);
        match (was_readable, state.is_readable()) {
            (false, true) => event_fd.raise(),
            (true, false) => event_fd.clear(),
            _ => {}
        }
        outcome
    }

    /// Completes every running request with `cause`, and without its destination. If one ends after all, that
    /// is ignored.
    pub(super) fn abandon_running(&self, cause: &Error) {
        let mut tickets: Vec<u64> = lock(&self.state).running.keys().copied().collect();
        tickets.sort_unstable();
        for ticket in tickets {
            let outcome = Err(cause.clone());
            self.complete(Finished { ticket, outcome, destination: None, grant: None, on_stream: None });
        }
    }

    /// Drops the completions that nobody took.
    pub(super) fn discard(&self) {
        // They are dropped outside the lock, because freeing a buffer may wait for its device.
        let untaken = std::mem::take(&mut lock(&self.state).public);
        drop(untaken);
    }

    /// Readable while a public or a watched completion waits.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        let state = lock(&self.state);
        if let Some(event_fd) = self.event_fd.get() {
            return Ok(event_fd.fd());
        }
        let event_fd = EventFd::new()?;
        if state.is_readable() {
            event_fd.raise();
        }
        Ok(self.event_fd.get_or_init(|| event_fd).fd())
    }
}

impl JobSink for CompletionQueue {
    fn complete(&self, finished: Finished) {
        let abandoned = self.change(|state| {
            let Some(admission) = state.running.remove(&finished.ticket) else { return Some(finished) };
            if admission.kind == RequestKind::Acquire && finished.grant.is_none() {
                state.leases -= 1;
            }
            state.blocking -= usize::from(admission.takes_blocking_room());
            state.submits -= usize::from(!admission.is_blocking);
            let was_readable = self.event_fd.get().is_some() && state.is_readable();
            let queue = if admission.is_blocking { &mut state.private } else { &mut state.public };
            queue.push_back(Ended { admission, finished });
            // An edge-triggered watcher must hear of this one too, even if others are still waiting.
            if let Some(event_fd) = self.event_fd.get()
                && was_readable
                && (!admission.is_blocking || admission.is_watched)
            {
                event_fd.raise();
            }
            None
        });
        // This is outside the lock, because freeing a buffer may wait for its device.
        drop(abandoned);
        self.changed.notify_all();
    }

    fn stop_cause(&self) -> Error {
        self.status.stop_cause()
    }
}
