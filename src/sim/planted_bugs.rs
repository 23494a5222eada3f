//! Tests of the simulator itself: it must catch an actor that makes its thread sleep for ever.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::client::run;
use super::fixture::Fixture;
use crate::actor::Wait;
use crate::config::Role;
use crate::error::{Result, panic_message};
use crate::runtime::actor_set::{Member, Runnable};
use crate::runtime::{ActorSet, Router};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Bug {
    /// It reports no progress after working.
    HidesProgress,
    /// It waits only for messages, when it should wait for the disk or the device.
    WaitsOnlyForMessages,
    /// It keeps its thread awake when it has nothing to do.
    AlwaysPolls,
}

struct Buggy {
    actor: Box<dyn Runnable>,
    bug: Bug,
}

impl Runnable for Buggy {
    fn step(&mut self, router: &Router) -> Result<bool> {
        Ok(self.actor.step(router)? && self.bug != Bug::HidesProgress)
    }

    fn has_messages(&self) -> bool {
        self.actor.has_messages()
    }

    fn waits_for(&self) -> Wait<'_> {
        match self.bug {
            Bug::HidesProgress => self.actor.waits_for(),
            Bug::WaitsOnlyForMessages => Wait::Messages,
            Bug::AlwaysPolls => Wait::Device,
        }
    }

    fn unwind(&mut self) -> Result<()> {
        self.actor.unwind()
    }
}

/// Replaces each actor of this role with what `wrap` makes of it.
pub(super) fn wrap_actors(
    actors: &mut ActorSet,
    role: Role,
    wrap: impl Fn(Box<dyn Runnable>) -> Box<dyn Runnable>,
) {
    for member in std::mem::take(&mut actors.members) {
        let actor = if member.role == role { wrap(member.actor) } else { member.actor };
        actors.members.push(Member { actor, ..member });
    }
}

fn assert_is_caught(bug: Bug, roles: &[Role]) {
    let fixture = Fixture::deepseek();
    for &role in roles {
        let plant = |actors: &mut ActorSet| wrap_actors(actors, role, |actor| Box::new(Buggy { actor, bug }));
        let failure =
            (0..1000).find_map(|seed| catch_unwind(AssertUnwindSafe(|| run(seed, &fixture, plant))).err());
        let failure = failure.unwrap_or_else(|| panic!("{bug:?} in the {role} is not caught"));
        let message = panic_message(&*failure);
        assert!(message.starts_with("the engine hangs"), "{bug:?} in the {role}: {message}");
    }
}

/// In two actors this bug is harmless. The lease-keeper does all that it can in one step, and each batch that
/// the hasher makes wakes it again, by returning its workspace.
#[test]
fn an_actor_that_reports_no_progress_after_working_is_caught() {
    assert_is_caught(Bug::HidesProgress, &[Role::Deduper, Role::Reader, Role::Decoder, Role::Uploader]);
}

#[test]
fn an_actor_that_waits_for_the_wrong_thing_is_caught() {
    assert_is_caught(Bug::WaitsOnlyForMessages, &[Role::Reader, Role::Uploader, Role::LeaseKeeper]);
}

#[test]
fn an_actor_that_never_falls_idle_is_caught() {
    assert_is_caught(Bug::AlwaysPolls, &[Role::Uploader]);
}
