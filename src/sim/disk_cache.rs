//! Engines that share a disk cache, while its reads and writes fail and tear. The random client has one too.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use fastrand::Rng;

use super::fixture::{Fixture, config, for_this_world};
use super::random_config::random_threads;
use super::scheduler::{preempt, sleep_until};
use super::{Faults, platform, seeds, simulate, world};
use crate::engine::assemble::Assembly;
use crate::{Config, Device, Dtype, Engine, ErrorKind, OpenOptions, Priority, Rows};

const GROUP: usize = 4;
const ROW_BYTES: usize = 34;
const SIZE: u64 = 64 << 10;

fn with_cache(fixture: &Fixture, pipeline: &str, size: u64) -> Config {
    let mut config = for_this_world(&config(Device::Host, 4, pipeline));
    config.rows.disk_cache = Some(fixture.cache_path());
    config.rows.disk_cache_size = Some(size);
    config.rows.disk_cache_group = Some(GROUP);
    config
}

/// The fixture's own way of opening expects the world's memory to be one engine's.
fn open(fixture: &Fixture, config: &Config) -> Engine {
    Assembly::new(&fixture.checkpoint, config, OpenOptions::new(), &platform()).unwrap().start().unwrap()
}

/// Fetches the rows of a made-up n-gram, and checks them.
fn fetch(fixture: &Fixture, engine: &Engine, ngram: u64, priority: Priority) {
    let random = &mut Rng::with_seed(ngram);
    let ids = [(); GROUP].map(|()| random.u64(..800));
    let mut rows = [0; GROUP * ROW_BYTES];
    match engine.rows(&Rows::new(0, &ids, Dtype::Raw).priority(priority), &mut rows) {
        Ok(()) => {
            let mut right = Vec::new();
            ids.iter().for_each(|&id| fixture.append_row(&mut right, 0, id, Dtype::Raw));
            assert!(rows[..] == right, "the rows are wrong");
        }
        Err(error) => {
            let has_cause = world(|world| !world.failed.is_empty());
            assert!(has_cause && [ErrorKind::Io, ErrorKind::Stopped].contains(&error.kind()), "{error}");
            assert_ne!(error.path(), Some(&*fixture.cache_path()), "the cache failed a request");
        }
    }
}

/// Overwrites a little of the cache after its header, or cuts it short.
pub(super) fn damage(fixture: &Fixture, random: &mut Rng) {
    let Ok(file) = std::fs::File::options().write(true).open(fixture.cache_path()) else { return };
    let offset = random.u64(4096..SIZE);
    if random.u8(..8) == 0 {
        file.set_len(offset).unwrap();
    } else {
        file.write_all_at(&vec![random.u8(..); random.usize(1..2000)], offset).unwrap();
    }
}

#[test]
fn engines_that_share_a_cache_serve_the_right_rows_through_faults_and_damage() {
    let fixture = Fixture::ragged();
    let mut rows_found = 0;
    let mut bad_records = 0;
    let seeds = seeds(150);
    let is_one_seed = seeds.end - seeds.start == 1;
    for seed in seeds {
        let random = &mut Rng::with_seed(seed);
        fixture.remove_cache();
        simulate(seed, [Faults::None, Faults::OneIn(50)][random.usize(..2)], || {
            let open_one = |random: &mut Rng| {
                let mut config = with_cache(&fixture, &random_threads(random), SIZE);
                config.rows.cache_mib = Some(random.u64(..2));
                open(&fixture, &config)
            };
            let mut engines = [open_one(random), open_one(random)];
            for _ in 0..400 {
                let which = random.usize(..engines.len());
                match random.u8(..100) {
                    0 => damage(&fixture, random),
                    1 => {
                        let old = std::mem::replace(&mut engines[which], open_one(random));
                        rows_found += old.stats().rows_from_disk_cache;
                        bad_records += old.stats().disk_cache_bad_records;
                        old.close().unwrap();
                    }
                    _ => {
                        let spread = 10 << random.u8(..5);
                        fetch(&fixture, &engines[which], random.u64(..spread), Priority::Prefill);
                    }
                }
                preempt();
            }
        });
    }
    assert!(is_one_seed || (rows_found > 0 && bad_records > 0), "{rows_found} found, {bad_records} bad");
}

#[test]
fn writes_wait_for_a_pause_in_decode() {
    let fixture = Fixture::ragged();
    for (priority, expects_writes) in [(Priority::Decode, false), (Priority::Prefill, true)] {
        fixture.remove_cache();
        simulate(0, Faults::None, || {
            world(|world| world.disk.max_latency = Duration::from_micros(20));
            let engine = open(&fixture, &with_cache(&fixture, "driver = 'caller'", 1 << 20));
            let has_written = || world(|world| !world.disk.writes.is_empty());
            // That fills two segments, and half of the queue at most.
            (0..600).for_each(|ngram| fetch(&fixture, &engine, ngram, priority));
            assert_eq!(has_written(), expects_writes);
            sleep_until(world(|world| world.now) + Duration::from_millis(10));
            assert!(has_written());
        });
    }
}

#[test]
fn records_that_fill_no_segment_are_written_within_a_minute() {
    let fixture = Fixture::ragged();
    simulate(0, Faults::None, || {
        let config = with_cache(&fixture, "driver = 'caller'", 1 << 20);
        let engine = open(&fixture, &config);
        fetch(&fixture, &engine, 1, Priority::Decode);
        sleep_until(world(|world| world.now) + Duration::from_secs(60));
        let other = open(&fixture, &config);
        fetch(&fixture, &other, 1, Priority::Decode);
        assert_eq!(other.stats().reads, 1);
    });
}

#[test]
fn writes_stay_under_their_cap() {
    let fixture = Fixture::ragged();
    simulate(0, Faults::None, || {
        let opened = world(|world| world.now);
        let engine = open(&fixture, &with_cache(&fixture, "driver = 'caller'", SIZE));
        // Each n-gram comes twice, so each is worth keeping.
        (0..30_000).for_each(|step| fetch(&fixture, &engine, step / 2, Priority::Prefill));
        let mut written = 0;
        for (time, bytes) in world(|world| world.disk.writes.clone()) {
            written += bytes as u64;
            assert!(written <= 4 * SIZE + ((time - opened).as_secs() << 20), "{written} bytes");
        }
        assert!(written > 3 * SIZE && engine.stats().disk_cache_dropped > 0);
    });
}
