//! Lets a blocking caller run a lone worker's actors while that worker is idle. Its request then crosses no
//! threads, and only one thread spins.
//!
//! A caller runs the actors only for its own request. When anything else is submitted it hands them back, because
//! the kernel completes a read on the thread that started it, and a caller may go off to compute.

use std::sync::Mutex;
use std::time::Duration;

use super::ActorSet;
use super::runner::Runner;
use crate::actor::{Message, Outbox};
use crate::lock::lock;

/// The worker's index among the router's wakers. Whoever has the actors sleeps on that waker.
const THREAD: usize = 0;
/// After a completion, one pass over the actors takes the workspaces back, and the next finds nothing to do.
const FINAL_PASSES: usize = 3;

pub(super) struct Lending {
    /// `Some` while nobody is running them.
    idle_actors: Mutex<Option<ActorSet>>,
    /// How long a caller polls for the disk before it sleeps.
    caller_spin: Duration,
}

impl Lending {
    pub fn new(caller_spin: Duration) -> Self {
        Self { idle_actors: Mutex::default(), caller_spin }
    }

    /// The worker's loop. It returns the actors once the engine has stopped.
    pub fn work(&self, runner: &Runner, mut actors: ActorSet) -> ActorSet {
        while !runner.status().is_stopped() {
            // This comes before the step, which then finds whatever the summons was for.
            runner.router.summons.answer();
            let spin = if actors.waits_only_for_messages() { Duration::ZERO } else { runner.spin };
            if runner.step(&mut actors, spin) {
                continue;
            }
            if actors.waits_only_for_messages() {
                actors = self.stand_by(runner, actors);
            } else {
                runner.sleep(&actors, THREAD, None, || runner.status().is_stopped());
            }
        }
        actors
    }

    /// Offers the actors to callers until the worker is needed again.
    fn stand_by(&self, runner: &Runner, actors: ActorSet) -> ActorSet {
        *lock(&self.idle_actors) = Some(actors);
        runner.scheduler.spin_until(runner.spin, &mut || is_worker_needed(runner));
        loop {
            if is_worker_needed(runner)
                && let Some(actors) = lock(&self.idle_actors).take()
            {
                return actors;
            }
            let can_work = || is_worker_needed(runner) && lock(&self.idle_actors).is_some();
            runner.router.summons.waker.sleep_unless(can_work, None, None);
        }
    }

    /// Sends a blocking call's request. If the worker is idle, it runs the actors until `has_ended`, or until
    /// the worker has to take over.
    pub fn submit_and_drive(&self, runner: &Runner, request: Message, has_ended: impl Fn() -> bool) {
        let borrowed = if is_worker_needed(runner) { None } else { lock(&self.idle_actors).take() };
        let Some(mut actors) = borrowed else { return runner.router.submit(request) };
        runner.router.send(request);
        while !is_worker_needed(runner) && !has_ended() {
            let mut poll = || is_worker_needed(runner) || runner.step_once(&mut actors);
            if !runner.scheduler.spin_until(self.caller_spin, &mut poll) {
                runner.sleep(&actors, THREAD, None, || is_worker_needed(runner));
            }
        }
        let has_settled =
            (0..FINAL_PASSES).any(|_| is_worker_needed(runner) || !runner.step_once(&mut actors));
        let is_idle = has_settled && actors.waits_only_for_messages() && !actors.has_messages();
        *lock(&self.idle_actors) = Some(actors);
        // A worker that was needed meanwhile has found no actors, and has gone back to sleep.
        if !is_idle || is_worker_needed(runner) {
            runner.router.summons.raise();
        }
    }
}

fn is_worker_needed(runner: &Runner) -> bool {
    runner.router.summons.is_raised() || runner.status().is_stopped()
}
