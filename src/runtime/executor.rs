//! Starts the actors, on worker threads or for the callers to drive. Callers wait here, and close it.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::task::Poll;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded};

use super::lending::Lending;
use super::runner::Runner;
use super::scheduler::{Scheduler, Thread};
use super::{ActorSet, CompletionQueue, Placement, Router};
use crate::actor::Message;
use crate::config::Pipeline;
use crate::error::{Result, error};
use crate::lock::lock;
use crate::time::{Clock, Countdown};

pub(crate) struct ExecutorOptions {
    pub scheduler: Arc<dyn Scheduler>,
    pub clock: Arc<dyn Clock>,
    pub placement: Placement,
    /// How long closing waits for the workers.
    pub timeout: Duration,
    /// Whether a blocking caller may run the actors of a pipeline that has one worker.
    pub lends_actors: bool,
}

pub(crate) struct Executor {
    runner: Arc<Runner>,
    /// The actors of an inline pipeline. Whoever holds the lock drives them.
    inline: Option<Mutex<ActorSet>>,
    lending: Option<Arc<Lending>>,
    workers: Mutex<Workers>,
    timeout: Duration,
}

#[derive(Default)]
struct Workers {
    threads: Vec<Box<dyn Thread>>,
    /// Gets the outcome of their unwinding.
    unwound: Option<Receiver<Result<()>>>,
    /// What joining them gave.
    outcome: Option<Result<()>>,
}

/// Holds the actors that no worker is running. Each worker takes its own from here, and brings them back
/// when it stops. The last to let go of this unwinds them all, so the sequence is the same with any threads.
struct Unwinder {
    actors: Mutex<ActorSet>,
    router: Arc<Router>,
    unwound: Sender<Result<()>>,
}

impl Drop for Unwinder {
    fn drop(&mut self) {
        let outcome = lock(&self.actors).unwind();
        self.router.close();
        let _ = self.unwound.send(outcome);
    }
}

impl Executor {
    pub fn start(
        pipeline: &Pipeline,
        actors: ActorSet,
        router: Arc<Router>,
        options: ExecutorOptions,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let ExecutorOptions { scheduler, clock, placement, timeout, lends_actors } = options;
        let completions = Arc::new(CompletionQueue::new(pipeline.queues(), scheduler.notifier()));
        // A thread that spins must not keep a core from one that has work, or from the caller.
        let has_spare_core = scheduler.parallelism() > pipeline.thread_count();
        let spin = if has_spare_core { pipeline.spin() } else { Duration::ZERO };
        let runner = Arc::new(Runner { router, completions, scheduler, clock, spin });
        let lending =
            (lends_actors && pipeline.thread_count() == 1).then(|| Arc::new(Lending::new(pipeline.spin())));
        let mut executor = Self { runner, inline: None, lending, workers: Mutex::default(), timeout };
        if pipeline.threads().is_empty() {
            executor.inline = Some(Mutex::new(actors));
        } else {
            executor.start_workers(pipeline, actors, &placement, warnings)?;
        }
        Ok(executor)
    }

    fn start_workers(
        &self,
        pipeline: &Pipeline,
        actors: ActorSet,
        placement: &Placement,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let (sender, receiver) = bounded(1);
        let mut workers = lock(&self.workers);
        workers.unwound = Some(receiver);
        let router = self.runner.router.clone();
        let unwinder = Arc::new(Unwinder { actors: Mutex::new(actors), router, unwound: sender });
        let threads =
            pipeline.threads().iter().flat_map(|thread| std::iter::repeat_n(thread, thread.replicas));
        for (index, thread) in threads.enumerate() {
            let unwinder = unwinder.clone();
            let runner = self.runner.clone();
            let lending = self.lending.clone();
            let body = Box::new(move || {
                let mut actors = lock(&unwinder.actors).split_off(index);
                match lending {
                    Some(lending) => actors = lending.work(&runner, actors),
                    None => runner.work(&mut actors, index),
                }
                lock(&unwinder.actors).merge(actors);
            });
            let name = match thread.actors[..] {
                [role] => format!("us-{role}"),
                _ => format!("us-worker-{index}"),
            };
            let affinity = placement.affinity(thread.affinity, index);
            workers.threads.push(self.runner.scheduler.spawn(&name, affinity, body, warnings)?);
        }
        Ok(())
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.runner.router
    }

    pub fn completions(&self) -> &Arc<CompletionQueue> {
        &self.runner.completions
    }

    pub fn clock(&self) -> &Arc<dyn Clock> {
        &self.runner.clock
    }

    pub fn is_inline(&self) -> bool {
        self.inline.is_some()
    }

    /// Sends the request of a call that waits for `ticket` next. This thread may do some or all of its work.
    pub fn submit_blocking(&self, ticket: u64, request: Message) {
        let Some(lending) = &self.lending else { return self.router().submit(request) };
        lending.submit_and_drive(&self.runner, request, || self.completions().admission_of(ticket).is_none());
    }

    pub fn releaser(&self) -> Releaser {
        Releaser { runner: self.runner.clone(), lending: self.lending.clone() }
    }

    /// In an inline pipeline, does the work that needs no waiting.
    pub fn advance(&self) {
        if self.is_inline() {
            let _ = self.wait_until(Some(self.clock().now()), || Poll::<()>::Pending);
        }
    }

    /// Waits until `poll` is ready, and drives an inline pipeline meanwhile. It returns `Pending` once the
    /// deadline has passed, and at once in a forked child.
    pub fn wait_until<T>(&self, deadline: Option<Instant>, mut poll: impl FnMut() -> Poll<T>) -> Poll<T> {
        let runner = &*self.runner;
        if runner.status().is_inherited() {
            return Poll::Pending;
        }
        let changed = &runner.completions.changed;
        loop {
            let seen = changed.generation();
            if let Poll::Ready(found) = poll() {
                return Poll::Ready(found);
            }
            if let Some(mut actors) = self.try_become_driver() {
                let outcome = runner.drive(&mut actors, deadline, &mut poll);
                drop(actors);
                // Any other caller that is waiting has to take over.
                changed.notify_all();
                return outcome;
            }
            let time_left = runner.clock.time_until(deadline);
            if time_left == Some(Duration::ZERO) {
                return Poll::Pending;
            }
            let spin = runner.spin_within(time_left);
            if !runner.scheduler.spin_until(spin, &mut || changed.generation() != seen) {
                changed.sleep(seen, runner.clock.time_until(deadline));
            }
        }
    }

    /// An inline pipeline's actors, unless another caller is driving them.
    fn try_become_driver(&self) -> Option<MutexGuard<'_, ActorSet>> {
        match self.inline.as_ref()?.try_lock() {
            Ok(actors) => Some(actors),
            Err(TryLockError::Poisoned(actors)) => Some(actors.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Stops admitting, and has the actors unwind.
    pub fn shut_down(&self) {
        if !self.runner.status().is_inherited() {
            self.runner.stop(error!(Stopped, "the engine was closed"));
            self.advance();
        }
    }

    /// Stops admitting, unwinds the actors and ends the threads. The error says what was leaked.
    pub fn join(&self) -> Result<()> {
        if self.runner.status().is_inherited() {
            return Ok(());
        }
        self.shut_down();
        self.wait_for_unwinding().and_then(|()| self.runner.router.check_leaks())
    }

    fn wait_for_unwinding(&self) -> Result<()> {
        if let Some(actors) = &self.inline {
            let outcome = lock(actors).unwind();
            self.runner.router.close();
            return outcome;
        }
        let mut workers = lock(&self.workers);
        if let Some(outcome) = &workers.outcome {
            return outcome.clone();
        }
        let outcome = self.join_workers(&mut workers);
        workers.outcome = Some(outcome.clone());
        outcome
    }

    fn join_workers(&self, workers: &mut Workers) -> Result<()> {
        let timeout = self.timeout;
        let mut countdown = Countdown::new(&**self.clock(), timeout);
        let have_ended = workers.threads.drain(..).all(|thread| thread.join(&mut countdown));
        if have_ended && let Some(Ok(outcome)) = workers.unwound.as_ref().map(Receiver::try_recv) {
            return outcome;
        }
        let leak =
            error!(Stopped, "a worker did not stop within {timeout:?}; its thread and memory are leaked");
        tracing::error!("{leak}");
        self.runner.completions.abandon_running(&leak);
        Err(leak)
    }

    /// [`Self::join`], after which no completion can be taken.
    pub fn close(&mut self) -> Result<()> {
        if self.runner.status().is_inherited() {
            std::mem::forget(self.inline.take());
            std::mem::forget(self.lending.take());
            std::mem::forget(std::mem::take(&mut self.workers));
            std::mem::forget(self.runner.clone());
            return Ok(());
        }
        let outcome = self.join();
        self.runner.completions.discard();
        outcome
    }
}

/// Sends a lease's release, even after the engine has gone.
pub(crate) struct Releaser {
    runner: Arc<Runner>,
    lending: Option<Arc<Lending>>,
}

impl Releaser {
    /// If the worker is idle, it does the little work itself. Waking a thread would take a core from the application.
    pub fn send(&self, release: Message) {
        match self.lending.as_ref().filter(|_| !std::thread::panicking()) {
            Some(lending) => lending.submit_and_drive(&self.runner, release, || true),
            None => self.runner.router.submit(release),
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // Any leak has been logged.
        let _ = self.close();
    }
}
