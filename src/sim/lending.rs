//! Which thread runs the actors of a pipeline that has one worker.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::GPU;
use super::fixture::{Fixture, config};
use super::planted_bugs::wrap_actors;
use super::scheduler::sleep_until;
use super::{Faults, simulate, world};
use crate::actor::Wait;
use crate::config::Role;
use crate::error::Result;
use crate::runtime::Router;
use crate::runtime::actor_set::Runnable;
use crate::{Acquire, Device, Dtype, Engine, Rows};

const FUSED: &str = include_str!("../../pipelines/fused.toml");

/// For each step in which the reader did something, whether the caller ran it.
type Log = Arc<Mutex<Vec<bool>>>;

struct WatchedReader(Box<dyn Runnable>, Log);

impl Runnable for WatchedReader {
    fn step(&mut self, router: &Router) -> Result<bool> {
        let progressed = self.0.step(router)?;
        if progressed {
            self.1.lock().unwrap().push(world(|world| world.threads.is_test_running()));
        }
        Ok(progressed)
    }

    fn has_messages(&self) -> bool {
        self.0.has_messages()
    }

    fn waits_for(&self) -> Wait<'_> {
        self.0.waits_for()
    }

    fn unwind(&mut self) -> Result<()> {
        self.0.unwind()
    }
}

fn let_the_worker_finish() {
    sleep_until(world(|world| world.now) + Duration::from_secs(1));
}

/// Runs `scenario` on an idle engine under several seeds, and checks who did all its reading.
fn assert_reader_runs_on_caller(device: Device, expected: bool, scenario: impl Fn(&Engine)) {
    let fixture = Fixture::ragged();
    for seed in 0..20 {
        simulate(seed, Faults::None, || {
            let log = Log::default();
            let watch = |actors: &mut _| {
                wrap_actors(actors, Role::Reader, |reader| Box::new(WatchedReader(reader, log.clone())))
            };
            let engine = fixture.open_with_changed_actors(&config(device, 4, FUSED), watch).unwrap();
            let_the_worker_finish();
            scenario(&engine);
            let log = log.lock().unwrap().clone();
            assert!(!log.is_empty() && log.iter().all(|&on_caller| on_caller == expected), "{log:?}");
        });
    }
}

fn fetch_rows(engine: &Engine) {
    for id in 0..5 {
        engine.rows(&Rows::new(0, &[id * 100], Dtype::Raw), &mut [0; 34]).unwrap();
    }
}

#[test]
fn blocking_calls_on_an_idle_engine_do_their_own_work() {
    assert_reader_runs_on_caller(Device::Host, true, fetch_rows);
    assert_reader_runs_on_caller(Device::Host, true, |engine| {
        engine.acquire(&Acquire::new(0, &[1, 2])).unwrap();
    });
}

#[test]
fn a_submit_is_served_while_its_caller_is_away() {
    assert_reader_runs_on_caller(Device::Host, false, |engine| {
        engine.rows(&Rows::new(0, &[], Dtype::Raw), &mut []).unwrap();
        engine.submit_rows(&Rows::new(0, &[1], Dtype::Raw), vec![0; 34].into()).unwrap();
        let_the_worker_finish();
        engine.poll().unwrap().result.unwrap();
    });
}

#[test]
fn an_engine_on_a_gpu_keeps_its_actors_on_the_worker() {
    assert_reader_runs_on_caller(GPU, false, fetch_rows);
}
