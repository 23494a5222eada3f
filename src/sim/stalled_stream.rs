//! A stream that is slow to pass a lease's release holds up only the acquires that need those slots.

use std::time::Duration;

use super::device::{ApplicationStream, GPU};
use super::fixture::{EXPERTS, Fixture, config};
use super::{Faults, seeds, simulate, world};
use crate::Acquire;

/// Far longer than any read or transfer. The engine polls the fence throughout, so a longer one slows the test.
const STALL: Duration = Duration::from_millis(200);

#[test]
fn an_acquire_takes_the_staging_of_one_that_waits_for_a_stream() {
    let fixture = Fixture::ragged();
    // There is staging for eight experts.
    let half = EXPERTS / 2;
    let low: Vec<u32> = (0..half).collect();
    let high: Vec<u32> = (half..EXPERTS).collect();
    for seed in seeds(20).take(20) {
        simulate(seed, Faults::None, || {
            let config = config(GPU, low.len(), include_str!("../../pipelines/fused.toml"));
            let engine = fixture.open(&config).unwrap();
            let stream = ApplicationStream(0);
            let lease = engine.acquire(&Acquire::new(0, &low)).unwrap();
            let stall_end = world(|world| world.now) + STALL;
            stream.read_slots_for(STALL, lease.slots().iter().flat_map(|&slot| lease.planes(slot).unwrap()));
            lease.release_on(stream.raw()).unwrap();
            let held_up = engine.submit_acquire(&Acquire::new(0, &high)).unwrap();

            fixture.check_lease(1, &engine.acquire(&Acquire::new(1, &low)).unwrap());
            assert!(world(|world| world.now) < stall_end, "another layer's acquire waited for the stream");
            fixture.check_lease(0, &engine.wait_for(held_up, Duration::MAX).unwrap().lease.unwrap());
        });
    }
}
