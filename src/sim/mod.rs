//! A seeded simulator. It runs the real engine on a [`Platform`] of its own: a disk and a device that delay,
//! reorder, shorten and fail work, threads that take turns, and a clock that jumps ahead when all are asleep.
//!
//! `UNDERSTAGE_SIM_SEEDS=a..b` chooses the seeds.
//!
//! A run fails if:
//!
//! - a byte is wrong, or memory changes under a lease, a stream or a returned destination;
//! - the engine is idle with a ticket open, or never falls idle;
//! - a request gets `Busy` or `Capacity` where a model of the limits does not allow it, or succeeds where the model
//!   requires it;
//! - memory exceeds the plan, is freed too early, or is left at the end.
//!
//! Other tests fail each read, upload and allocation in turn, against a model of the expert store, and plant bugs
//! in the actors to show that the simulator finds the hang.
//!
//! It has one application thread, and no graph gates or requests that complete early on a stream; the fake driver
//! covers those two. It does not reorder memory accesses, which is loom's part.

// The platform.
mod device;
mod disk;
mod memory;
mod scheduler;
mod world;

// What runs on it.
mod client;
mod disk_cache;
mod each_fault;
mod fixture;
mod lending;
mod look_ahead;
mod mirrors;
mod planted_bugs;
mod random_config;
mod read_priority;
mod refusals;
mod slow_workers;
mod stalled_stream;
mod tier;
mod timeouts;
mod waiting_for_slots;

use std::sync::Arc;

use world::{Faults, World, world};

use crate::engine::Platform;
use crate::time::Timeouts;

fn platform() -> Platform {
    Platform {
        storage: Arc::new(disk::SimulatedStorage),
        open_accelerator: Box::new(device::open),
        memory: Arc::new(memory::SimulatedMemory),
        scheduler: Arc::new(scheduler::SimulatedScheduler),
        clock: Arc::new(scheduler::SimulatedClock),
        timeouts: Timeouts::default(),
    }
}

/// Runs `scenario` in a fresh world, and checks that it leaves nothing behind.
fn simulate<T>(seed: u64, faults: Faults, scenario: impl FnOnce() -> T) -> T {
    struct EndOfWorld {
        seed: u64,
    }
    impl Drop for EndOfWorld {
        fn drop(&mut self) {
            World::end();
            if std::thread::panicking() {
                let seed = self.seed;
                eprintln!("to replay: UNDERSTAGE_SIM_SEEDS={seed}..{} cargo test --lib sim::", seed + 1);
            }
        }
    }
    World::begin(seed, faults);
    let _end = EndOfWorld { seed };
    let outcome = scenario();
    world(World::require_nothing_left);
    check();
    outcome
}

/// Fails the test if the engine has broken a rule since the last check.
fn check() {
    let violations = world(|world| {
        world.threads.reset_turns();
        std::mem::take(&mut world.violations)
    });
    assert!(violations.is_empty(), "{violations:?}");
}

fn seeds(default: u64) -> std::ops::Range<u64> {
    let Ok(chosen) = std::env::var("UNDERSTAGE_SIM_SEEDS") else { return 0..default };
    let (first, end) = chosen.split_once("..").expect("UNDERSTAGE_SIM_SEEDS is a range such as 0..2000");
    first.parse().unwrap()..end.parse().unwrap()
}
