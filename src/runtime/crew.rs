//! Runs the actors, on worker threads or on whichever caller is waiting, and stops them.

use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded};

use super::numa::Placement;
use super::{Mailbox, Router, Shift};
use crate::config::Pipeline;
use crate::error::{Error, Result, error};
use crate::io::PATIENCE;
use crate::thread::{prepare_thread, spin_until};

/// Once an inline engine has stopped, a completion can come from another caller's sweep, which
/// wakes no driver.
const STOPPED_POLL: Duration = Duration::from_millis(1);

pub(crate) struct Crew {
    pub router: Arc<Router>,
    pub mailbox: Arc<Mailbox>,
    /// The actors of an inline pipeline. Whoever holds the lock drives them.
    inline: Option<Mutex<Shift>>,
    workers: Vec<JoinHandle<()>>,
    spin: Duration,
    /// Hears from the last worker out. `None` once that has happened.
    unwound: Option<Receiver<Result<()>>>,
}

/// Collects the actors of workers that have stopped. The last worker to let go of it unwinds them
/// all, which keeps one order across threads.
struct Exit {
    stopped: Mutex<Shift>,
    router: Arc<Router>,
    unwound: Sender<Result<()>>,
}

impl Drop for Exit {
    fn drop(&mut self) {
        let outcome = self.stopped.get_mut().unwrap_or_else(PoisonError::into_inner).unwind();
        self.router.close();
        let _ = self.unwound.send(outcome);
    }
}

impl Crew {
    pub fn start(
        pipeline: &Pipeline,
        actors: Shift,
        router: Arc<Router>,
        placement: &Placement,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mailbox = Arc::new(Mailbox::new(pipeline.queues()));
        let (spin, cores) = (pipeline.spin(), thread::available_parallelism().map_or(1, usize::from));
        // Threads that spin must not keep those with work, or the caller, from a core.
        let spin = if cores > pipeline.thread_count() { spin } else { Duration::ZERO };
        let mut crew = Self { router, mailbox, inline: None, workers: Vec::new(), spin, unwound: None };
        if pipeline.threads().is_empty() {
            crew.inline = Some(Mutex::new(actors));
            return Ok(crew);
        }

        let (sender, receiver) = bounded(1);
        crew.unwound = Some(receiver);
        let exit =
            Arc::new(Exit { stopped: Mutex::new(actors), router: crew.router.clone(), unwound: sender });
        let threads =
            pipeline.threads().iter().flat_map(|thread| std::iter::repeat_n(thread, thread.replicas));
        for (index, thread) in threads.enumerate() {
            let (exit, mailbox, placement, pin) =
                (exit.clone(), crew.mailbox.clone(), placement.clone(), thread.pin);
            let (pinned, pinning) = bounded(1);
            let run = move || {
                prepare_thread();
                let actors = || exit.stopped.lock().unwrap_or_else(PoisonError::into_inner);
                let mut shift = actors().split_off(index);
                let _ = pinned.send(placement.pin_current_thread(pin, index));
                work(&mut shift, index, &exit.router, &mailbox, spin);
                actors().merge(shift);
            };
            let name = format!("us-{}", thread.actors[0]);
            let name = if thread.actors.len() == 1 { name } else { format!("us-worker-{index}") };
            let spawned = thread::Builder::new().name(name.clone()).spawn(run);
            crew.workers.push(spawned.map_err(|cause| error!(Io, "cannot start thread {name}: {cause}"))?);
            if let Ok(Err(cause)) = pinning.recv() {
                warnings.push(format!("thread {name} is not pinned: {cause}"));
            }
        }
        Ok(crew)
    }

    pub fn is_inline(&self) -> bool {
        self.inline.is_some()
    }

    /// In an inline pipeline, does all the work that needs no waiting.
    pub fn advance(&self) {
        if self.is_inline() {
            self.wait_until(Some(Instant::now()), || None::<()>);
        }
    }

    /// Waits until `look` finds something or the deadline passes, driving an inline pipeline.
    pub fn wait_until<T>(&self, deadline: Option<Instant>, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        if self.mailbox.is_inherited() {
            return None;
        }
        loop {
            let generation = self.mailbox.generation();
            if let Some(found) = look() {
                return Some(found);
            }
            let driving = self.inline.as_ref().and_then(|shift| match shift.try_lock() {
                Ok(shift) => Some(shift),
                Err(TryLockError::Poisoned(shift)) => Some(shift.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            });
            if let Some(mut shift) = driving {
                let found = self.drive(&mut shift, deadline, &mut look);
                // Another waiter has to take over.
                drop(shift);
                self.mailbox.nudge();
                return found;
            }
            let left = time_left(deadline);
            if left.is_some_and(|left| left.is_zero()) {
                return None;
            }
            if spin_until(self.spin_within(left), || (self.mailbox.generation() != generation).then_some(()))
                .is_none()
            {
                self.mailbox.sleep(generation, deadline);
            }
        }
    }

    fn spin_within(&self, left: Option<Duration>) -> Duration {
        left.map_or(self.spin, |left| left.min(self.spin))
    }

    fn drive<T>(
        &self,
        shift: &mut Shift,
        deadline: Option<Instant>,
        look: &mut impl FnMut() -> Option<T>,
    ) -> Option<T> {
        // One pass takes a batch as far as the disk; the rest bounds how far a deadline is overrun.
        const PASSES_AFTER_DEADLINE: u32 = 16;
        let (mut late_passes, mut spin) = (0, Duration::ZERO);
        loop {
            let progressed = shift.step_patiently(&self.router, spin).unwrap_or_else(|cause| {
                stop(&self.mailbox, &self.router, failure(&cause));
                true
            });
            let is_stopped = self.mailbox.is_stopped();
            if is_stopped {
                let _ = shift.unwind();
                self.router.close();
            }
            if let Some(found) = look() {
                return Some(found);
            }
            let (left, has_spun) = (time_left(deadline), !std::mem::take(&mut spin).is_zero());
            if left.is_some_and(|left| left.is_zero()) {
                late_passes += 1;
                if !progressed || late_passes == PASSES_AFTER_DEADLINE {
                    return None;
                }
            } else if !progressed && !has_spun && !self.spin.is_zero() && shift.has_work_in_flight() {
                spin = self.spin_within(left);
            } else if !progressed {
                let has_stopped_since = || self.mailbox.is_stopped() != is_stopped;
                shift.sleep(
                    &self.router.wakers[0],
                    has_stopped_since,
                    if is_stopped { Some(STOPPED_POLL) } else { left },
                );
            }
        }
    }

    /// Stops admitting, and has the actors unwind.
    pub fn shut_down(&self) {
        if !self.mailbox.is_inherited() {
            stop(&self.mailbox, &self.router, error!(Stopped, "the engine was closed"));
            self.advance();
        }
    }

    /// Stops admitting, unwinds the actors and ends the threads. The error says what was leaked.
    pub fn close(&mut self) -> Result<()> {
        if self.mailbox.is_inherited() {
            let threads = (std::mem::take(&mut self.workers), self.unwound.take());
            std::mem::forget((self.inline.take(), threads, self.router.clone(), self.mailbox.clone()));
            return Ok(());
        }
        self.shut_down();
        let mut outcome = Ok(());
        if let Some(shift) = &mut self.inline {
            outcome = shift.get_mut().unwrap_or_else(PoisonError::into_inner).unwind();
        }
        if let Some(unwound) = self.unwound.take() {
            // Readers and the device each get their own patience first.
            let patience = 3 * PATIENCE;
            outcome = unwound.recv_timeout(patience).map_err(|_| {
                error!(Stopped, "a worker did not stop within {patience:?}; its thread and memory are leaked")
            })?;
            for worker in self.workers.drain(..) {
                let _ = worker.join();
            }
        }
        self.router.close();
        self.mailbox.discard();
        outcome
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        if let Err(leak) = self.close() {
            tracing::error!("{leak}");
        }
    }
}

fn work(shift: &mut Shift, thread: usize, router: &Router, mailbox: &Mailbox, spin: Duration) {
    while !mailbox.is_stopped() {
        match shift.step_patiently(router, spin) {
            Ok(true) => {}
            Ok(false) => shift.sleep(&router.wakers[thread], || mailbox.is_stopped(), None),
            Err(cause) => stop(mailbox, router, failure(&cause)),
        }
    }
}

fn time_left(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

fn failure(cause: &Error) -> Error {
    tracing::error!("{cause}");
    error!(Stopped, "the engine has failed: {cause}")
}

fn stop(mailbox: &Mailbox, router: &Router, cause: Error) {
    mailbox.stop(cause);
    router.wake_all();
}
