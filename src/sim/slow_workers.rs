//! Closing waits for a worker that is slow, and gives up on one that is stuck.

use std::time::Duration;

use super::fixture::{Fixture, config};
use super::planted_bugs::wrap_actors;
use super::scheduler::sleep_until;
use super::{Faults, simulate, world};
use crate::actor::Wait;
use crate::config::Role;
use crate::error::Result;
use crate::runtime::Router;
use crate::runtime::actor_set::Runnable;
use crate::time::Timeouts;
use crate::{Acquire, Device, Dtype, Engine, ErrorKind, Rows};

const FUSED: &str = include_str!("../../pipelines/fused.toml");
const HOUR: Duration = Duration::from_secs(3600);

/// A reader that never starts its reads, and calls `delay` before it unwinds.
struct SlowReader {
    reader: Box<dyn Runnable>,
    delay: fn(),
}

impl Runnable for SlowReader {
    fn step(&mut self, _: &Router) -> Result<bool> {
        Ok(false)
    }

    fn has_messages(&self) -> bool {
        false
    }

    fn waits_for(&self) -> Wait<'_> {
        Wait::Messages
    }

    fn unwind(&mut self) -> Result<()> {
        (self.delay)();
        self.reader.unwind()
    }
}

fn open_with_slow_reader(fixture: &Fixture, delay: fn()) -> Engine {
    let slow =
        |actors: &mut _| wrap_actors(actors, Role::Reader, |reader| Box::new(SlowReader { reader, delay }));
    fixture.open_with_changed_actors(&config(Device::Host, 4, FUSED), slow).unwrap()
}

#[test]
fn a_worker_that_does_not_stop_is_left_with_its_memory_and_its_tickets_complete() {
    let fixture = Fixture::ragged();
    simulate(0, Faults::None, || {
        let engine = open_with_slow_reader(&fixture, || sleep_until(world(|world| world.now) + HOUR));
        let tickets = [
            engine.submit_rows(&Rows::new(0, &[1], Dtype::Raw), vec![0; 34].into()).unwrap(),
            engine.submit_acquire(&Acquire::new(0, &[1])).unwrap(),
        ];
        assert!(engine.wait(Duration::from_secs(1)).is_none());
        let started = world(|world| world.now);
        let leak = engine.join().unwrap_err();
        assert_eq!(leak.kind(), ErrorKind::Stopped);
        assert_eq!(leak.to_string(), "a worker did not stop within 30s; its thread and memory are leaked");
        for ticket in tickets {
            let completion = engine.wait_for(ticket, Duration::ZERO).unwrap();
            assert_eq!(completion.result.unwrap_err().to_string(), leak.to_string());
            assert!(completion.buffer.is_none() && completion.lease.is_none());
        }
        assert_eq!(engine.join().unwrap_err().to_string(), leak.to_string());
        assert_eq!((world(|world| world.now) - started).as_secs(), Timeouts::default().workers.as_secs());
        // When it does stop, it frees the memory in the usual sequence, which `simulate` checks.
        sleep_until(started + 2 * HOUR);
        assert!(engine.poll().is_none(), "a ticket has a second completion");
    });
}

#[test]
fn a_stop_of_the_whole_process_is_not_held_against_a_worker() {
    let fixture = Fixture::ragged();
    simulate(0, Faults::None, || {
        let stop_and_go_on = || {
            world(|world| world.now += HOUR);
            sleep_until(world(|world| world.now) + Duration::from_secs(1));
        };
        open_with_slow_reader(&fixture, stop_and_go_on).close().unwrap();
    });
}
