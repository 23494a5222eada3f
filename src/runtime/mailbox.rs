//! The host's side of the queue: admission, and completions waiting to be taken.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use crate::actor::{Finished, JobSink};
use crate::config::Queues;
use crate::error::{Error, Result, ensure, error};
use crate::io::Signal;
use crate::memory::ForkMark;

/// How a request is admitted.
#[derive(Clone, Copy)]
pub(crate) struct Ticketing {
    /// A blocking call's completion is its own: polls and the eventfd do not see it.
    pub blocking: bool,
    pub takes_lease: bool,
}

/// Which completion a caller wants.
#[derive(Clone, Copy)]
pub(crate) enum Pickup {
    Any,
    Ticket { number: u64, blocking: bool },
}

pub(crate) struct Mailbox {
    limits: Queues,
    state: Mutex<State>,
    changed: Condvar,
    /// Counts changes, so that a waiter cannot miss one. It moves only under the lock.
    generation: AtomicU64,
    origin: ForkMark,
    stop_cause: OnceLock<Error>,
    /// Made on request, so that only those who watch it pay for it.
    signal: OnceLock<Signal>,
}

#[derive(Default)]
struct State {
    last_ticket: u64,
    running: HashMap<u64, Ticketing>,
    /// For polls and waits.
    public: VecDeque<Finished>,
    /// For blocking calls.
    private: VecDeque<Finished>,
    leases: usize,
    sleepers: usize,
}

impl Mailbox {
    pub fn new(limits: Queues) -> Self {
        Self {
            limits,
            state: Mutex::default(),
            changed: Condvar::new(),
            generation: AtomicU64::new(0),
            origin: ForkMark::new(),
            stop_cause: OnceLock::new(),
            signal: OnceLock::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reserves room for a request all the way to its completion, and returns its ticket. `None`
    /// tells a blocking call that room will come without the host's help.
    pub fn admit(&self, ticketing: Ticketing) -> Result<Option<u64>> {
        self.check_running()?;
        let (mut state, Queues { requests, leases, .. }) = (self.lock(), self.limits);
        ensure!(
            !ticketing.takes_lease || state.leases < leases,
            Busy,
            "all {leases} of queues.leases are in use; drop a lease"
        );
        if !ticketing.blocking {
            let open = state.running.len() + state.public.len();
            ensure!(open < requests, Busy, "all {requests} of queues.requests are in use; take a completion");
        } else if state.running.len() >= requests {
            return Ok(None);
        }
        state.leases += usize::from(ticketing.takes_lease);
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        state.running.insert(ticket, ticketing);
        Ok(Some(ticket))
    }

    pub fn return_lease(&self) {
        self.lock().leases -= 1;
    }

    /// The outer `None` means "not yet", and the inner one that nothing is to come.
    pub fn take(&self, pickup: Pickup) -> Option<Option<Finished>> {
        let mut guard = self.lock();
        let state = &mut *guard;
        let was_ready = !state.public.is_empty();
        let taken = match pickup {
            Pickup::Any if self.is_stopped() && state.running.is_empty() => state.public.pop_front(),
            Pickup::Any => Some(state.public.pop_front()?),
            Pickup::Ticket { number, blocking } => {
                if state.running.get(&number).is_some_and(|ticketing| ticketing.blocking == blocking) {
                    return None;
                }
                let queue = if blocking { &mut state.private } else { &mut state.public };
                queue
                    .iter()
                    .position(|finished| finished.ticket == number)
                    .and_then(|place| queue.remove(place))
            }
        };
        if let Some(signal) = self.signal.get().filter(|_| was_ready && state.public.is_empty()) {
            signal.clear();
        }
        Some(taken)
    }

    /// Drops the completions that nobody took.
    pub fn discard(&self) {
        let untaken = std::mem::take(&mut self.lock().public);
        drop(untaken);
    }

    /// Readable while a public completion waits.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        let state = self.lock();
        if let Some(signal) = self.signal.get() {
            return Ok(signal.fd());
        }
        let signal = Signal::new()?;
        if !state.public.is_empty() {
            signal.raise();
        }
        Ok(self.signal.get_or_init(|| signal).fd())
    }

    /// Refuses all later requests with `cause`, unless there is an earlier one.
    pub fn stop(&self, cause: Error) {
        self.stop_cause.get_or_init(|| cause);
        self.nudge();
    }

    /// Whether this is a forked child's copy. Its threads are gone, its locks may be held for good, and
    /// its ring and descriptors are the parent's.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_in_child()
    }

    pub fn check_process(&self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            Stopped,
            "the engine belongs to process {}, from which this one was forked; open a new one here",
            self.origin.process()
        );
        Ok(())
    }

    pub fn check_running(&self) -> Result<()> {
        self.check_process()?;
        self.stop_cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    pub fn is_stopped(&self) -> bool {
        self.stop_cause.get().is_some()
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// Makes every waiter look again.
    pub(super) fn nudge(&self) {
        self.announce(self.lock());
    }

    fn announce(&self, state: MutexGuard<'_, State>) {
        self.generation.fetch_add(1, Ordering::Release);
        let sleepers = state.sleepers;
        drop(state);
        if sleepers > 0 {
            self.changed.notify_all();
        }
    }

    /// Sleeps if nothing has changed since `generation`. It may wake early.
    pub(super) fn sleep(&self, generation: u64, deadline: Option<Instant>) {
        let mut state = self.lock();
        if self.generation() == generation {
            state.sleepers += 1;
            state = match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(left) => {
                    self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
                }
            };
            state.sleepers -= 1;
        }
    }
}

impl JobSink for Mailbox {
    fn complete(&self, finished: Finished) {
        let mut state = self.lock();
        let Some(ticketing) = state.running.remove(&finished.ticket) else { return };
        state.leases -= usize::from(ticketing.takes_lease && finished.grant.is_none());
        if ticketing.blocking {
            state.private.push_back(finished);
        } else {
            if let Some(signal) = self.signal.get().filter(|_| state.public.is_empty()) {
                signal.raise();
            }
            state.public.push_back(finished);
        }
        self.announce(state);
    }

    fn stop_cause(&self) -> Error {
        // A panic drops the work in hand before its message is known.
        self.check_running()
            .err()
            .unwrap_or_else(|| error!(Stopped, "an actor panicked while it held this request"))
    }
}
