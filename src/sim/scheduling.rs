//! The order in which reads reach the disk.

use std::time::Duration;

use super::fixture::{Fixture, config};
use super::{Faults, simulate, world};
use crate::{Acquire, Device, Dtype, Engine, Gather, Sequence, Ticket};

/// Longer reads are of experts.
const ROW_READ: usize = 1024;

/// The world's reads, under each of a few timings.
fn reads_of(scenario: impl Fn(&Engine) -> Vec<Ticket>) -> Vec<Vec<(usize, usize)>> {
    let (fixture, mut config) = (Fixture::deepseek(), config(Device::Host, 8, "reads = 64"));
    (config.io.expert_window, config.io.max_row_read) = (8192, 512);
    let run = || {
        // Only the disk is slow.
        world(|world| (world.alignment, world.laziness) = (1, [0, 0, 0, 0, 0, 0, 15, 0]));
        let engine = fixture.open(&config).unwrap();
        for ticket in scenario(&engine) {
            engine.wait_for(ticket, Duration::MAX).unwrap().result.unwrap();
        }
        (0..50).for_each(|_| assert!(engine.poll().is_none()));
        world(|world| std::mem::take(&mut world.reads))
    };
    (0..5).map(|seed| simulate(seed, Faults::None, run)).collect()
}

fn token(engine: &Engine) -> Ticket {
    let step = [Sequence::new(&[1, 2, 3], &[4])];
    engine.submit_gather(&Gather::new(&step, Dtype::Raw), vec![0; 48 * 264].into()).unwrap()
}

#[test]
fn one_tokens_reads_are_in_flight_together() {
    for reads in reads_of(|engine| vec![token(engine)]) {
        assert!(reads.iter().any(|&(_, ahead)| ahead >= 23), "{reads:?}");
    }
}

#[test]
fn a_tokens_rows_do_not_queue_behind_whole_experts() {
    let scenario = |engine: &Engine| {
        vec![engine.submit_acquire(&Acquire::new(0, &[0, 1, 2, 3])).unwrap(), token(engine)]
    };
    for reads in reads_of(scenario) {
        let last_row = reads.iter().rposition(|&(len, _)| len == 264).unwrap();
        let ahead: usize = reads[..last_row].iter().map(|&(len, _)| len).filter(|&len| len > ROW_READ).sum();
        assert!(ahead < 2 * 55_296, "{ahead} bytes of experts went first");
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
        let first_hinted = reads.iter().position(|&(len, _)| len > ROW_READ).unwrap();
        assert_eq!((first_hinted, reads[first_hinted].1), (48, 0));
    }
}
