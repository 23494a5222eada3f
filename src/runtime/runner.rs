//! Runs actors on the calling thread: steps them, spins, and sleeps when they have nothing to do. The workers
//! and the callers all do it through one [`Runner`].

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::scheduler::Scheduler;
use super::{ActorSet, CompletionQueue, Router, Status};
use crate::error::{Error, error};
use crate::time::Clock;

/// Once an inline engine has stopped, another caller's submit can complete a request, by discarding its
/// message. That does not wake the caller who is driving, so that one polls this often.
const STOPPED_POLL: Duration = Duration::from_millis(1);
/// One pass over the actors takes a batch as far as the disk. A caller makes at most this many after its
/// deadline, so that a poll gets work done and still returns soon.
const MAX_LATE_PASSES: u32 = 16;

pub(super) struct Runner {
    pub router: Arc<Router>,
    pub completions: Arc<CompletionQueue>,
    pub scheduler: Arc<dyn Scheduler>,
    pub clock: Arc<dyn Clock>,
    /// How long a thread with nothing to do keeps polling before it sleeps.
    pub spin: Duration,
}

impl Runner {
    pub fn status(&self) -> &Status {
        &self.completions.status
    }

    /// Runs a worker's actors until the engine stops.
    pub fn work(&self, actors: &mut ActorSet, thread: usize) {
        while !self.status().is_stopped() {
            if !self.step(actors, self.spin) {
                self.sleep(actors, thread, None, || self.status().is_stopped());
            }
        }
    }

    /// Steps the actors until one does something or `spin` has passed, and says whether one did.
    pub fn step(&self, actors: &mut ActorSet, spin: Duration) -> bool {
        self.scheduler.spin_until(spin, &mut || self.step_once(actors))
    }

    /// Steps each actor, and says whether one did something. An actor's error stops the engine, and counts as
    /// something.
    pub fn step_once(&self, actors: &mut ActorSet) -> bool {
        actors.step(&self.router).unwrap_or_else(|cause| {
            tracing::error!("{cause}");
            self.stop(error!(Stopped, "the engine has failed: {cause}").following(&cause));
            true
        })
    }

    /// Sleeps until an actor may have work, or `timeout` has passed. Call it only after a step that did
    /// nothing. `is_interrupted` is asked at the last moment.
    pub fn sleep(
        &self,
        actors: &ActorSet,
        thread: usize,
        timeout: Option<Duration>,
        is_interrupted: impl FnOnce() -> bool,
    ) {
        let wait = actors.waits_for(&*self.clock);
        let timeout = [timeout, wait.timeout].into_iter().flatten().min();
        self.router.wakers[thread].sleep_unless(
            || is_interrupted() || actors.has_messages(),
            wait.disk,
            timeout,
        );
    }

    pub fn stop(&self, cause: Error) {
        self.status().stop(cause);
        self.completions.changed.notify_all();
        self.router.wake_all();
    }

    pub fn spin_within(&self, time_left: Option<Duration>) -> Duration {
        time_left.map_or(self.spin, |left| left.min(self.spin))
    }

    /// Runs an inline pipeline's actors on this thread, until `poll` is ready or the deadline has passed.
    pub fn drive<T>(
        &self,
        actors: &mut ActorSet,
        deadline: Option<Instant>,
        poll: &mut impl FnMut() -> Poll<T>,
    ) -> Poll<T> {
        let mut late_passes = 0;
        let mut spin = Duration::ZERO;
        loop {
            let progressed = self.step(actors, spin);
            let has_spun = !spin.is_zero();
            spin = Duration::ZERO;
            let is_stopped = self.status().is_stopped();
            if is_stopped {
                // The set remembers any leak, for `close` to report.
                let _ = actors.unwind();
                self.router.close();
            }
            if let Poll::Ready(found) = poll() {
                return Poll::Ready(found);
            }
            let time_left = self.clock.time_until(deadline);
            if time_left == Some(Duration::ZERO) {
                late_passes += 1;
                if !progressed || late_passes == MAX_LATE_PASSES {
                    return Poll::Pending;
                }
            } else if progressed {
                continue;
            } else if !has_spun && !self.spin.is_zero() && actors.has_work_in_flight() {
                spin = self.spin_within(time_left);
            } else {
                let timeout = if is_stopped { Some(STOPPED_POLL) } else { time_left };
                self.sleep(actors, 0, timeout, || self.status().is_stopped() != is_stopped);
            }
        }
    }
}
