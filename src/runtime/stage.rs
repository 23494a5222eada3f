//! Actors joined to their inboxes, and the order in which they unwind.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Router;
use super::router::{Inbox, Waker};
use crate::actor::{Actor, Wait};
use crate::config::Role;
use crate::error::{Error, Result, error, panic_message};
use crate::thread::spin_until;

/// How often an idle thread asks a GPU whether it has finished.
const DEVICE_POLL: Duration = Duration::from_micros(10);

/// Reads are reaped, then events awaited and destroyed, and only then is memory let go.
const UNWINDING: [Role; 6] =
    [Role::Reader, Role::Uploader, Role::LeaseKeeper, Role::Decoder, Role::Deduper, Role::Hasher];

/// An actor and its inbox, with their message type hidden.
trait Runnable: Send {
    fn step(&mut self, router: &Router) -> Result<bool>;
    fn has_mail(&self) -> bool;
    fn waits_for(&self) -> Wait<'_>;
    fn unwind(&mut self) -> Result<()>;
}

impl<A: Actor> Runnable for (A, Arc<Inbox<A::Input>>) {
    fn step(&mut self, router: &Router) -> Result<bool> {
        let (actor, inbox) = self;
        while let Some(message) = inbox.queue.pop() {
            actor.receive(message);
        }
        actor.step(router)
    }

    fn has_mail(&self) -> bool {
        !self.1.queue.is_empty()
    }

    fn waits_for(&self) -> Wait<'_> {
        self.0.waits_for()
    }

    fn unwind(&mut self) -> Result<()> {
        self.0.unwind()
    }
}

struct Stage {
    role: Role,
    thread: usize,
    actor: Box<dyn Runnable>,
}

/// Some actors that one thread runs in turn. Dropping it unwinds them in order.
#[derive(Default)]
pub(crate) struct Shift {
    stages: Vec<Stage>,
    /// What its unwinding had to leak.
    leak: Option<Error>,
}

impl Shift {
    pub fn add<A: Actor>(&mut self, role: Role, actor: A, inbox: &Arc<Inbox<A::Input>>) {
        self.stages.push(Stage { role, thread: inbox.thread, actor: Box::new((actor, inbox.clone())) });
    }

    /// Takes out the actors that belong to `thread`.
    pub(super) fn split_off(&mut self, thread: usize) -> Self {
        Self { stages: self.stages.extract_if(.., |stage| stage.thread == thread).collect(), leak: None }
    }

    pub(super) fn merge(&mut self, mut other: Self) {
        self.stages.append(&mut other.stages);
    }

    /// Steps each actor once, and says whether any did something.
    pub(super) fn step(&mut self, router: &Router) -> Result<bool> {
        let mut progressed = false;
        for Stage { role, actor, .. } in &mut self.stages {
            #[cfg(test)]
            if crate::sim::is_active() {
                progressed = true;
                if crate::sim::dawdles(*role) {
                    continue;
                }
            }
            // After a panic the actor is only unwound and dropped.
            progressed |=
                catch_unwind(AssertUnwindSafe(|| actor.step(router))).unwrap_or_else(|payload| {
                    Err(error!(Stopped, "the {role} panicked: {}", panic_message(&*payload)))
                })?;
        }
        Ok(progressed)
    }

    /// The same, again and again for up to `limit` until one does.
    pub(super) fn step_patiently(&mut self, router: &Router, limit: Duration) -> Result<bool> {
        spin_until(limit, || Some(self.step(router)).filter(|step| !matches!(step, Ok(false))))
            .unwrap_or(Ok(false))
    }

    /// Whether the disk or a device has something of these actors'.
    pub(super) fn has_work_in_flight(&self) -> bool {
        self.stages.iter().any(|stage| matches!(stage.actor.waits_for(), Wait::Readable(_) | Wait::Device))
    }

    /// Sleeps until an actor may have work. Call it only after a step that did nothing.
    pub(super) fn sleep(
        &self,
        waker: &Waker,
        interrupted: impl FnOnce() -> bool,
        mut timeout: Option<Duration>,
    ) {
        let mut disk = None;
        for stage in &self.stages {
            let limit = match stage.actor.waits_for() {
                Wait::Messages => continue,
                Wait::Readable(fd) => {
                    disk = Some(fd);
                    continue;
                }
                Wait::Device => DEVICE_POLL,
                Wait::Until(due) => due.saturating_duration_since(Instant::now()),
            };
            timeout = Some(timeout.unwrap_or(limit).min(limit));
        }
        waker.sleep(
            || interrupted() || self.stages.iter().any(|stage| stage.actor.has_mail()),
            disk,
            timeout,
        );
    }

    /// Unwinds and drops every actor. The error says what had to be leaked.
    pub(super) fn unwind(&mut self) -> Result<()> {
        self.stages.sort_by_key(|stage| UNWINDING.iter().position(|&role| role == stage.role));
        for leak in self.stages.iter_mut().filter_map(|stage| stage.actor.unwind().err()) {
            tracing::error!("{leak}");
            self.leak.get_or_insert(leak);
        }
        self.stages.clear();
        self.leak.clone().map_or(Ok(()), Err)
    }
}

impl Drop for Shift {
    fn drop(&mut self) {
        let _ = self.unwind();
    }
}
