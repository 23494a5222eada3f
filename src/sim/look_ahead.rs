//! Guesses are read when they pay, and only then. The times are simulated.

use std::time::Duration;

use fastrand::Rng;

use super::device::GPU;
use super::fixture::{EXPERTS, Fixture, config};
use super::scheduler::sleep_until;
use super::{Faults, check, simulate, world};
use crate::{Acquire, Device, SlotLayout, Stats};

const FUSED: &str = include_str!("../../pipelines/fused.toml");
const TURNS: usize = 400;

/// Decodes with one random expert for each acquire. `guess` is given the next one, and the application computes for
/// `compute` before it acquires that.
fn decode(device: Device, compute: Duration, guess: impl Fn(u32, &mut Rng) -> Vec<u32>) -> Stats {
    let fixture = Fixture::ragged();
    simulate(0, Faults::None, || {
        world(|world| world.disk.max_latency = Duration::from_millis(1));
        let mut config = config(device, 3, FUSED);
        config.rows.enabled = false;
        if device == Device::Host {
            config.experts.as_mut().unwrap().layout = SlotLayout::Padded;
        }
        let engine = fixture.open(&config).unwrap();
        let mut routing = Rng::with_seed(1);
        let mut guessing = Rng::with_seed(2);
        for layer in [0, 1].into_iter().cycle().take(TURNS) {
            let id = routing.u32(..EXPERTS);
            // These are replaced.
            engine.look_ahead(&Acquire::new(layer, &[])).unwrap();
            engine.look_ahead(&Acquire::new(layer, &guess(id, &mut guessing))).unwrap();
            sleep_until(world(|world| world.now) + compute);
            fixture.check_lease(layer, &engine.acquire(&Acquire::new(layer, &[id])).unwrap());
            check();
        }
        engine.stats()
    })
}

#[test]
fn the_rank_that_is_right_is_read_and_the_one_that_is_wrong_is_not() {
    for device in [Device::Host, GPU] {
        let compute = Duration::from_millis(10);
        let alone = decode(device, compute, |_, _| Vec::new());
        let guided = decode(device, compute, |id, _| vec![(id + 1) % EXPERTS, id]);
        assert_eq!(guided.expert_misses, alone.expert_misses);
        assert_eq!(guided.experts_read, alone.experts_read);
        assert!(guided.expert_hints_used * 10 > guided.expert_misses * 9, "{device}: {guided:?}");
        assert!(guided.expert_stall_ns < alone.expert_stall_ns);
    }
}

#[test]
fn useless_guesses_are_not_read() {
    for device in [Device::Host, GPU] {
        let random_ids = |_, random: &mut Rng| (0..4).map(|_| random.u32(..EXPERTS)).collect();
        let stats = decode(device, Duration::from_millis(10), random_ids);
        // One guess in ten is right by chance, so a run of luck may get a few read.
        assert!(stats.experts_read * 100 <= stats.expert_misses * 101, "{device}: {stats:?}");
    }
}
