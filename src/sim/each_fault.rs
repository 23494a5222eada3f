//! The expert store against a model of it: under any timing, and with each operation failing in turn.

use std::time::Duration;

use fastrand::Rng;

use super::device::Consumer;
use super::fixture::{EXPERTS, Fixture, config};
use super::{Faults, Operation, check, simulate, world};
use crate::{Acquire, Config, Device, Engine, Policy, Sharing};

const SLOTS: usize = 4;

fn store(device: Device, sharing: Sharing, policy: Policy) -> Config {
    let mut config = config(device, SLOTS, "reads = 3");
    let experts = config.experts.as_mut().unwrap();
    (config.rows.enabled, experts.sharing, experts.policy) = (false, sharing, policy);
    config
}

fn routing(random: &mut Rng, layers: u32, most: usize) -> (u32, Vec<u32>) {
    (random.u32(..layers), (0..random.usize(1..=most)).map(|_| random.u32(..EXPERTS)).collect())
}

/// The residents of a pool or of each layer, the least recently used first.
struct Model {
    residents: Vec<Vec<(u32, u32)>>,
    is_pooled: bool,
}

impl Model {
    /// Returns the misses.
    fn acquire(&mut self, layer: u32, ids: &[u32]) -> u64 {
        let (group, capacity) = if self.is_pooled { (0, 2 * SLOTS) } else { (layer as usize, SLOTS) };
        let wanted: Vec<_> = crate::engine::distinct(ids).into_iter().map(|id| (layer, id)).collect();
        let residents = &mut self.residents[group];
        let misses = wanted.iter().filter(|expert| !residents.contains(expert)).count();
        residents.retain(|expert| !wanted.contains(expert));
        residents.extend(wanted);
        residents.drain(..residents.len().saturating_sub(capacity));
        misses as u64
    }

    fn check_residents(&self, fixture: &Fixture, engine: &Engine) {
        let misses = engine.stats().expert_misses;
        for &(layer, id) in self.residents.iter().flatten() {
            fixture.check_lease(layer, &engine.acquire(&Acquire::new(layer, &[id])).unwrap());
        }
        assert_eq!(engine.stats().expert_misses, misses, "a failed read has evicted an expert");
    }
}

/// Returns what was made to fail, if anything was.
fn follow_the_model(fixture: &Fixture, config: &Config, seed: u64) -> Option<Operation> {
    let failure = || world(|world| world.failed.first().copied());
    let Ok(engine) = fixture.open(config) else {
        return Some(failure().expect("only a fault stops the opening"));
    };
    let is_pooled = config.experts.as_ref().unwrap().sharing == Sharing::Pool;
    let (mut model, mut random) = (Model { residents: vec![Vec::new(); 2], is_pooled }, Rng::with_seed(seed));
    for _ in 0..14 {
        let ((layer, ids), misses) = (routing(&mut random, 2, SLOTS), engine.stats().expert_misses);
        let mut slots = vec![-1; ids.len()];
        let Ok(lease) = engine.acquire_into(&Acquire::new(layer, &ids), &mut slots) else {
            assert!(slots.iter().all(|&slot| slot == 0));
            if failure().expect("only a fault fails an acquire") == Operation::Read {
                model.check_residents(fixture, &engine);
            }
            fixture.check_lease(layer, &engine.acquire(&Acquire::new(layer, &ids)).unwrap());
            break;
        };
        fixture.check_lease(layer, &lease);
        assert_eq!(engine.stats().expert_misses - misses, model.acquire(layer, &ids));
        check();
    }
    world(|world| world.faults = Faults::None);
    fixture.check_all_slots(&engine, SLOTS);
    failure()
}

#[test]
fn no_single_failure_loses_a_slot_a_pin_or_a_byte() {
    let (fixture, mut failed) = (Fixture::ragged(), Vec::new());
    let stores = [Device::Host, Device::Cuda(0)]
        .map(|device| [Sharing::Layer, Sharing::Pool].map(|sharing| (device, sharing)));
    for (seed, &(device, sharing)) in (0..8).zip(stores.as_flattened().iter().cycle()) {
        let config = store(device, sharing, Policy::Lru);
        let run = |nth| simulate(seed, Faults::Nth(nth), || follow_the_model(&fixture, &config, seed));
        failed.extend((1..).map_while(run));
    }
    for operation in [Operation::Allocation, Operation::Read, Operation::Upload] {
        assert!(failed.iter().filter(|&&failed| failed == operation).count() > 50, "{operation:?}");
    }
}

#[test]
fn slots_depend_on_the_order_of_calls_and_not_on_timing() {
    let fixture = Fixture::ragged();
    for (script, sharing) in (0..20).zip([Sharing::Layer, Sharing::Pool].into_iter().cycle()) {
        let config = store(Device::Cuda(0), sharing, Policy::Forecast);
        let slots_given = || {
            let (engine, random, mut given) =
                (fixture.open(&config).unwrap(), &mut Rng::with_seed(script), Vec::new());
            for _ in 0..20 {
                let (layer, guess) = routing(random, 3, 3);
                engine.hint_experts(&Acquire::new(layer, &guess)).unwrap();
                let requests = [0; 3].map(|_| routing(random, 3, 2));
                let tickets =
                    requests.map(|(layer, ids)| engine.submit_acquire(&Acquire::new(layer, &ids)).unwrap());
                for lease in tickets.map(|ticket| engine.wait_for(ticket, Duration::MAX).unwrap().lease) {
                    given.push(lease.as_ref().map(|lease| lease.slots().to_vec()));
                    lease
                        .into_iter()
                        .for_each(|mut lease| lease.release_behind(Some(Box::new(Consumer::default()))));
                }
                check();
            }
            given
        };
        let first = simulate(0, Faults::None, slots_given);
        (1..6)
            .for_each(|timing| assert_eq!(simulate(100 * script + timing, Faults::None, slots_given), first));
    }
}
