//! Which reads reach the disk first.

use std::time::Duration;

use super::disk::LoggedRead;
use super::fixture::{Fixture, config};
use super::{Faults, simulate, world};
use crate::{Acquire, Device, Dtype, Engine, Gather, Priority, Sequence, Ticket};

/// A token's rows in both tables.
const ROWS: usize = 48;
const ROW_BYTES: usize = 264;
const EXPERT_BYTES: usize = 55_296;
/// Longer reads are of experts.
const MAX_ROW_READ: usize = 1024;

/// The disk's reads, under each of a few timings.
fn reads_of(scenario: impl Fn(&Engine) -> Vec<Ticket>) -> Vec<Vec<LoggedRead>> {
    let fixture = Fixture::deepseek();
    let mut config = config(Device::Host, 8, "driver = 'caller'\nqueues.reads = 64");
    config.io.expert_window = 8192;
    config.io.max_row_read = 512;
    let run = || {
        world(|world| {
            world.disk.alignment = 1;
            // Far slower than anything else.
            world.disk.max_latency = Duration::from_secs(1);
        });
        let engine = fixture.open(&config).unwrap();
        for ticket in scenario(&engine) {
            engine.wait_for(ticket, Duration::MAX).unwrap().result.unwrap();
        }
        // Lets hints finish.
        assert!(engine.wait(Duration::from_secs(60)).is_none());
        world(|world| std::mem::take(&mut world.disk.log))
    };
    (0..5).map(|seed| simulate(seed, Faults::None, run)).collect()
}

fn token(engine: &Engine) -> Ticket {
    let step = [Sequence::new(&[1, 2, 3], &[4])];
    engine.submit_gather(&Gather::new(&step, Dtype::Raw), vec![0; ROWS * ROW_BYTES].into()).unwrap()
}

#[test]
fn one_tokens_reads_are_in_flight_together() {
    for reads in reads_of(|engine| vec![token(engine)]) {
        assert!(reads.iter().any(|read| read.ahead >= 23), "{reads:?}");
    }
}

#[test]
fn a_tokens_rows_do_not_queue_behind_whole_experts() {
    let scenario = |engine: &Engine| {
        vec![engine.submit_acquire(&Acquire::new(0, &[0, 1, 2, 3])).unwrap(), token(engine)]
    };
    for reads in reads_of(scenario) {
        let last_row = reads.iter().rposition(|read| read.len == ROW_BYTES).unwrap();
        let ahead: usize =
            reads[..last_row].iter().map(|read| read.len).filter(|&len| len > MAX_ROW_READ).sum();
        assert!(ahead < 2 * EXPERT_BYTES, "{ahead} bytes of experts went first");
    }
}

#[test]
fn a_hint_waits_until_the_disk_is_idle() {
    let scenario = |engine: &Engine| {
        let ticket = token(engine);
        engine.hint_experts(&Acquire::new(0, &[5])).unwrap();
        vec![ticket]
    };
    for reads in reads_of(scenario) {
        let first_hinted = reads.iter().position(|read| read.len > MAX_ROW_READ).unwrap();
        assert_eq!(first_hinted, ROWS);
        assert_eq!(reads[first_hinted].ahead, 0);
    }
}

#[test]
fn a_token_does_not_wait_for_a_large_request_that_is_marked_as_decode() {
    let fixture = Fixture::deepseek();
    let config = config(Device::Host, 8, "driver = 'caller'\nqueues.reads = 16");
    simulate(0, Faults::None, || {
        world(|world| world.disk.max_latency = Duration::from_secs(1));
        let engine = fixture.open(&config).unwrap();
        let tokens: Vec<u32> = (0..200).collect();
        let text = [Sequence::new(&[], &tokens)];
        let large = Gather::new(&text, Dtype::Raw).priority(Priority::Decode);
        engine.submit_gather(&large, vec![0; tokens.len() * ROWS * ROW_BYTES].into()).unwrap();
        let ticket = token(&engine);
        assert_eq!(engine.wait(Duration::MAX).unwrap().ticket, ticket);
        let reads = engine.stats().reads as usize;
        assert!(reads < 3 * ROWS, "{reads} reads had started by then");
    });
}
