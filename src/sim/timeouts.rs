//! Closing gives up on what does not answer in time, leaks what that is using, and says so.

use std::time::Duration;

use super::device::{ApplicationStream, GPU, allocate};
use super::fixture::{Fixture, config};
use super::world::World;
use super::{Faults, check, world};
use crate::time::Timeouts;
use crate::{Acquire, Dtype, ErrorKind, Rows};

const FUSED: &str = include_str!("../../pipelines/fused.toml");
const HOUR: Duration = Duration::from_secs(3600);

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

#[test]
fn closing_reports_a_stuck_release_that_is_still_in_the_inbox() {
    let fixture = Fixture::ragged();
    World::begin(0, Faults::None);
    let engine = fixture.open(&config(GPU, 4, FUSED)).unwrap();
    let stream = ApplicationStream(0);
    let leases = [0, 1].map(|id| engine.acquire(&Acquire::new(0, &[id])).unwrap());
    // The worker is asleep after this, and next runs when closing waits for it.
    assert!(engine.wait(Duration::from_secs(60)).is_none());
    engine.shutdown();
    for lease in leases {
        stream.read_slots_for(HOUR, lease.planes(lease.slots()[0]).unwrap());
        lease.release_on(stream.raw()).unwrap();
    }
    let started = world(|world| world.now);
    let leak = engine.close().unwrap_err();
    assert!(leak.to_string().contains("the slots' memory is leaked"), "{leak}");
    assert_eq!((world(|world| world.now) - started).as_secs(), Timeouts::default().device.as_secs());
    check();
    World::end();
}

#[test]
fn stuck_transfers_fail_their_requests_and_keep_their_memory() {
    let fixture = Fixture::ragged();
    for pipeline in [FUSED, include_str!("../../pipelines/inline.toml")] {
        World::begin(0, Faults::None);
        let engine = fixture.open(&config(GPU, 4, pipeline)).unwrap();
        world(|world| world.device.max_latency = 1000 * HOUR);
        let destination = allocate(34).unwrap();
        let address = destination.address();
        let rows = engine.submit_rows(&Rows::new(0, &[1], Dtype::Raw), destination).unwrap();
        let acquire = engine.submit_acquire(&Acquire::new(0, &[1])).unwrap();
        let slots = engine.info().slot_arrays[0].address;
        assert!(engine.wait(Duration::from_millis(50)).is_none());
        engine.shutdown();

        let completion = engine.wait_for(rows, HOUR).expect("a ticket has a completion");
        assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::Device);
        assert!(completion.buffer.is_none());
        let completion = engine.wait_for(acquire, HOUR).expect("a ticket has a completion");
        assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::Stopped);
        assert_eq!(engine.close().unwrap_err().kind(), ErrorKind::Device);
        for leaked in [address, slots] {
            assert!(world(|world| world.device.bytes(leaked, 1).is_some()));
        }
        check();
        World::end();
    }
}
