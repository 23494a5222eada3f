//! Closing gives up on what does not answer in time, leaks what that is using, and says so.

use std::time::Duration;

use super::device::{ApplicationStream, GPU};
use super::fixture::{Fixture, config};
use super::planted_bugs::wrap_actors;
use super::scheduler::sleep_until;
use super::world::World;
use super::{Faults, check, simulate, world};
use crate::actor::Wait;
use crate::config::Role;
use crate::error::Result;
use crate::runtime::Router;
use crate::runtime::actor_set::Runnable;
use crate::time::Timeouts;
use crate::{Acquire, Device, ErrorKind};

const FUSED: &str = include_str!("../../pipelines/fused.toml");
const HOUR: Duration = Duration::from_secs(3600);

/// An actor whose unwinding takes an hour.
struct SlowToUnwind(Box<dyn Runnable>);

impl Runnable for SlowToUnwind {
    fn step(&mut self, router: &Router) -> Result<bool> {
        self.0.step(router)
    }

    fn has_messages(&self) -> bool {
        self.0.has_messages()
    }

    fn waits_for(&self) -> Wait<'_> {
        self.0.waits_for()
    }

    fn unwind(&mut self) -> Result<()> {
        sleep_until(world(|world| world.now) + HOUR);
        self.0.unwind()
    }
}

#[test]
fn a_worker_that_does_not_stop_is_left_with_its_memory() {
    let fixture = Fixture::ragged();
    simulate(0, Faults::None, || {
        let slow_reader =
            |actors: &mut _| wrap_actors(actors, Role::Reader, |actor| Box::new(SlowToUnwind(actor)));
        let engine = fixture.open_with_changed_actors(&config(Device::Host, 4, FUSED), slow_reader).unwrap();
        let started = world(|world| world.now);
        let leak = engine.close().unwrap_err();
        assert_eq!(leak.kind(), ErrorKind::Stopped);
        assert_eq!(leak.to_string(), "a worker did not stop within 30s; its thread and memory are leaked");
        assert_eq!((world(|world| world.now) - started).as_secs(), Timeouts::default().workers.as_secs());
        // When it does stop, it frees the memory in the usual sequence, which `simulate` checks.
        sleep_until(started + 2 * HOUR);
    });
}

#[test]
fn a_stuck_stream_keeps_its_slots_and_costs_one_timeout() {
    let fixture = Fixture::ragged();
    // Not `simulate`, which would refuse the leak.
    World::begin(0, Faults::None);
    let engine = fixture.open(&config(GPU, 4, FUSED)).unwrap();
    let stream = ApplicationStream(0);
    for id in 0..3 {
        let lease = engine.acquire(&Acquire::new(0, &[id])).unwrap();
        stream.read_slots_for(HOUR, lease.planes(lease.slots()[0]).unwrap());
        lease.release_on(stream.raw()).unwrap();
    }
    assert!(engine.wait(Duration::from_secs(1)).is_none());
    let started = world(|world| world.now);
    let leak = engine.close().unwrap_err();
    assert!(leak.to_string().contains("the slots' memory is leaked"), "{leak}");
    assert_eq!((world(|world| world.now) - started).as_secs(), Timeouts::default().device.as_secs());
    assert!(world(|world| world.device.allocated_bytes()) > 0);
    check();
    World::end();
}
