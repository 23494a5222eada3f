//! The actors that one thread runs, each joined to its inbox, and the sequence in which they unwind.

use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::Router;
use super::router::Inbox;
use crate::actor::{Actor, Wait};
use crate::config::Role;
use crate::error::{Error, Result, error, panic_message};
use crate::time::Clock;

/// How often an idle thread asks a device whether it has finished.
const DEVICE_POLL: Duration = Duration::from_micros(10);

/// First the reads in flight end, then the transfers, and only then is memory freed.
const UNWINDING_SEQUENCE: [Role; 6] =
    [Role::Reader, Role::Uploader, Role::LeaseKeeper, Role::Decoder, Role::Deduper, Role::Hasher];

/// An [`Actor`] and its inbox, with their message type hidden.
pub(crate) trait Runnable: Send {
    /// Delivers the messages in the inbox, and then steps the actor.
    fn step(&mut self, router: &Router) -> Result<bool>;
    fn has_messages(&self) -> bool;
    fn waits_for(&self) -> Wait<'_>;
    fn unwind(&mut self) -> Result<()>;
}

struct WithInbox<A: Actor> {
    actor: A,
    inbox: Arc<Inbox<A::Input>>,
    /// What was in the inbox at the unwinding. It holds memory, so it is dropped with the actor.
    undelivered: Vec<A::Input>,
}

impl<A: Actor> Runnable for WithInbox<A> {
    fn step(&mut self, router: &Router) -> Result<bool> {
        while let Some(message) = self.inbox.queue.pop() {
            self.actor.receive(message);
        }
        self.actor.step(router)
    }

    fn has_messages(&self) -> bool {
        !self.inbox.queue.is_empty()
    }

    fn waits_for(&self) -> Wait<'_> {
        self.actor.waits_for()
    }

    fn unwind(&mut self) -> Result<()> {
        while let Some(mut message) = self.inbox.queue.pop() {
            self.actor.take_over(&mut message);
            self.undelivered.push(message);
        }
        self.actor.unwind()
    }
}

pub(crate) struct Member {
    pub role: Role,
    /// The index of the thread that is to run it.
    pub thread: usize,
    pub actor: Box<dyn Runnable>,
}

/// What ends an idle thread's sleep, besides a message.
#[derive(Default)]
pub(super) struct WakeConditions<'a> {
    pub disk: Option<BorrowedFd<'a>>,
    pub timeout: Option<Duration>,
}

/// Some actors that one thread runs in turn. Dropping it unwinds them.
#[derive(Default)]
pub(crate) struct ActorSet {
    pub members: Vec<Member>,
    /// The first thing that its unwinding had to leak.
    leak: Option<Error>,
}

impl ActorSet {
    pub fn add<A: Actor>(&mut self, role: Role, actor: A, inbox: &Arc<Inbox<A::Input>>) {
        let actor = Box::new(WithInbox { actor, inbox: inbox.clone(), undelivered: Vec::new() });
        self.members.push(Member { role, thread: inbox.thread, actor });
    }

    /// Takes out the actors that belong to `thread`.
    pub(super) fn split_off(&mut self, thread: usize) -> Self {
        Self { members: self.members.extract_if(.., |member| member.thread == thread).collect(), leak: None }
    }

    pub(super) fn merge(&mut self, mut other: Self) {
        self.members.append(&mut other.members);
    }

    /// Steps each actor once, and says whether any did something.
    pub(super) fn step(&mut self, router: &Router) -> Result<bool> {
        let mut progressed = false;
        for Member { role, actor, .. } in &mut self.members {
            // After a panic the actor is only unwound and dropped, so its state need not be consistent.
            match catch_unwind(AssertUnwindSafe(|| actor.step(router))) {
                Ok(outcome) => progressed |= outcome?,
                Err(panic) => return Err(error!(Stopped, "the {role} panicked: {}", panic_message(&*panic))),
            }
        }
        Ok(progressed)
    }

    pub(super) fn has_messages(&self) -> bool {
        self.members.iter().any(|member| member.actor.has_messages())
    }

    /// Whether the disk or a device has something of these actors'.
    pub(super) fn has_work_in_flight(&self) -> bool {
        self.members.iter().any(|member| matches!(member.actor.waits_for(), Wait::Disk(_) | Wait::Device))
    }

    pub(super) fn waits_only_for_messages(&self) -> bool {
        self.members.iter().all(|member| matches!(member.actor.waits_for(), Wait::Messages))
    }

    pub(super) fn waits_for(&self, clock: &dyn Clock) -> WakeConditions<'_> {
        let mut conditions = WakeConditions::default();
        for member in &self.members {
            let timeout = match member.actor.waits_for() {
                Wait::Messages => None,
                Wait::Disk(fd) => {
                    // A thread runs at most one reader.
                    conditions.disk = Some(fd);
                    None
                }
                Wait::Device => Some(DEVICE_POLL),
                Wait::Until(due) => clock.time_until(Some(due)),
            };
            conditions.timeout = [conditions.timeout, timeout].into_iter().flatten().min();
        }
        conditions
    }

    /// Unwinds and drops every actor. The error says what had to be leaked, in this call or an earlier one.
    pub(super) fn unwind(&mut self) -> Result<()> {
        self.members.sort_by_key(|member| UNWINDING_SEQUENCE.iter().position(|&role| role == member.role));
        for member in &mut self.members {
            if let Err(leak) = member.actor.unwind() {
                tracing::error!("{leak}");
                self.leak.get_or_insert(leak);
            }
        }
        self.members.clear();
        self.leak.clone().map_or(Ok(()), Err)
    }
}

impl Drop for ActorSet {
    fn drop(&mut self) {
        let _ = self.unwind();
    }
}
