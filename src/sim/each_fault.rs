//! The expert store against a model of it: under any timing, and with each operation failing in turn.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use super::device::{ApplicationStream, GPU};
use super::fixture::{EXPERTS, Fixture, TOP_K, config};
use super::random_config::random_threads;
use super::world::Operation;
use super::{Faults, check, simulate, world};
use crate::{Acquire, Config, Device, Engine, Policy, Sharing, SlotLayout};

const SLOTS: usize = 4;

/// An engine for experts alone. The seed chooses its threads.
fn store(device: Device, sharing: Sharing, policy: Policy, seed: u64) -> Config {
    let pipeline = format!("queues.reads = 3\n{}", random_threads(&mut Rng::with_seed(seed)));
    let mut config = config(device, SLOTS, &pipeline);
    config.rows.enabled = false;
    let experts = config.experts.as_mut().unwrap();
    experts.sharing = Some(sharing);
    experts.policy = policy;
    config
}

/// A layer, and up to `max_ids` of its experts.
fn routing(random: &mut Rng, layers: u32, max_ids: usize) -> (u32, Vec<u32>) {
    (random.u32(..layers), (0..random.usize(1..=max_ids)).map(|_| random.u32(..EXPERTS)).collect())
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
        let wanted: Vec<_> = BTreeSet::from_iter(ids).into_iter().map(|&id| (layer, id)).collect();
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
            assert_eq!(engine.resident(&Acquire::new(layer, &[id])).unwrap(), [id]);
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
    let experts = config.experts.as_ref().unwrap();
    let mut model = Model { residents: vec![Vec::new(); 2], is_pooled: experts.is_pooled() };
    // Padded slots have no staging, so the promise covers as many misses as there are spare slots.
    let max_ids = if experts.layout == SlotLayout::Padded { TOP_K } else { SLOTS };
    let mut random = Rng::with_seed(seed);
    for _ in 0..14 {
        let (layer, ids) = routing(&mut random, 2, max_ids);
        if random.u8(..3) == 0 {
            let (layer, hinted) =
                if random.bool() { (layer, ids.clone()) } else { routing(&mut random, 2, 3) };
            engine.hint_experts(&Acquire::new(layer, &hinted)).unwrap();
        }
        let misses = engine.stats().expert_misses;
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
    // A hint's read that has failed already would fail an acquire that joined it.
    assert!(engine.wait(Duration::from_secs(60)).is_none());
    fixture.check_all_slots(&engine, SLOTS);
    failure()
}

#[test]
fn no_single_failure_loses_a_slot_a_reference_or_a_byte() {
    let fixture = Fixture::ragged();
    let mut failed = Vec::new();
    let stores =
        [Device::Host, GPU].map(|device| [Sharing::Layer, Sharing::Pool].map(|sharing| (device, sharing)));
    for (seed, &(device, sharing)) in (0..8).zip(stores.as_flattened().iter().cycle()) {
        let config = store(device, sharing, Policy::Lru, seed);
        let run = |nth| simulate(seed, Faults::Nth(nth), || follow_the_model(&fixture, &config, seed));
        failed.extend((1..).map_while(run));
    }
    for operation in [Operation::Allocation, Operation::Read, Operation::Upload] {
        assert!(failed.iter().filter(|&&failed| failed == operation).count() > 50, "{operation:?}");
    }
}

#[test]
fn no_single_failure_of_a_read_into_a_slot_loses_anything() {
    // Where the disk's sectors are 512 bytes, the second fixture's packed slots take reads too.
    let stores = [(Fixture::ragged(), SlotLayout::Padded), (Fixture::deepseek(), SlotLayout::Packed)];
    for (fixture, layout) in &stores {
        let mut failed_reads = 0;
        for (seed, sharing) in (0..4).zip([Sharing::Pool, Sharing::Layer].into_iter().cycle()) {
            let mut config = store(Device::Host, sharing, Policy::Lru, seed);
            config.io.expert_read = 1 << 20;
            config.experts.as_mut().unwrap().layout = *layout;
            let run = |nth| simulate(seed, Faults::Nth(nth), || follow_the_model(fixture, &config, seed));
            failed_reads += (1..).map_while(run).filter(|&failed| failed == Operation::Read).count();
        }
        assert!(failed_reads > 50, "{layout}");
    }
}

/// The slots that an engine gives for the calls that `script` chooses. An acquire that is refused has none.
fn slots_given(fixture: &Fixture, config: &Config, script: u64) -> Vec<Option<Vec<u32>>> {
    let engine = fixture.open(config).unwrap();
    let random = &mut Rng::with_seed(script);
    let stream = ApplicationStream(0);
    let mut given = Vec::new();
    for _ in 0..20 {
        let (layer, guess) = routing(random, 3, 3);
        engine.hint_experts(&Acquire::new(layer, &guess)).unwrap();
        let requests = [0; 3].map(|_| routing(random, 3, 2));
        let tickets = requests.map(|(layer, ids)| engine.submit_acquire(&Acquire::new(layer, &ids)).unwrap());
        for lease in tickets.map(|ticket| engine.wait_for(ticket, Duration::MAX).unwrap().lease) {
            given.push(lease.as_ref().map(|lease| lease.slots().to_vec()));
            if let Some(lease) = lease {
                stream.read_slots(lease.slots().iter().flat_map(|&slot| lease.planes(slot).unwrap()));
                lease.release_on(stream.raw()).unwrap();
            }
        }
        check();
    }
    given
}

#[test]
fn slots_depend_on_the_sequence_of_calls_and_not_on_timing_or_threads() {
    let fixture = Fixture::ragged();
    for (script, sharing) in (0..20).zip([Sharing::Layer, Sharing::Pool].into_iter().cycle()) {
        let run = |timing| {
            let config = store(GPU, sharing, Policy::Forecast, timing);
            simulate(timing, Faults::None, || slots_given(&fixture, &config, script))
        };
        let first = run(0);
        for timing in 1..6 {
            assert_eq!(run(100 * script + timing), first);
        }
    }
}
