//! Shards on several drives, and mirrors that are slow, fail or change while they are being read.

use std::time::Duration;

use fastrand::Rng;

use super::client::run;
use super::disk::Mishap;
use super::fixture::{EXPERTS, Fixture, config};
use super::{Faults, seeds, simulate, world};
use crate::{Acquire, Device, Dtype, Engine, ErrorKind, RawCheckpoint, RawTable, Rows};

const ORIGINAL: usize = 0;
const MIRROR: usize = 1;
const READ_TIME: Duration = Duration::from_millis(1);

fn with_mirrors(count: usize) -> Fixture {
    let mut fixture = Fixture::ragged();
    fixture.copy_mirrors(count);
    fixture
}

fn open(fixture: &Fixture) -> Engine {
    let mut config = config(Device::Host, 4, "driver = 'caller'\nqueues.reads = 16");
    config.mirror = fixture.mirrors.clone();
    config.io.max_row_read = 512;
    config.rows.batch_tokens = 32;
    fixture.open(&config).unwrap()
}

fn set_read_times(times: [Duration; 2]) {
    world(|world| {
        world.disk.drives.iter_mut().zip(times).for_each(|(drive, time)| drive.read_time = Some(time))
    });
}

/// Reads rows and experts that are never in memory, checks them, and returns how long that took.
fn read_and_check(fixture: &Fixture, engine: &Engine, rounds: u32) -> Duration {
    let start = world(|world| world.now);
    for round in 0..rounds {
        let ids: Vec<u64> = (0..25).map(|step| u64::from(step * 32 + round % 16)).collect();
        let mut right = Vec::new();
        ids.iter().for_each(|&id| fixture.append_row(&mut right, 0, id, Dtype::Raw));
        let mut rows = vec![0; right.len()];
        engine.rows(&Rows::new(0, &ids, Dtype::Raw), &mut rows).unwrap();
        assert!(rows == right, "the rows are wrong");
        let experts = [0, 1, 2, 3].map(|id| (4 * round + id) % EXPERTS);
        fixture.check_lease(0, &engine.acquire(&Acquire::new(0, &experts)).unwrap());
    }
    world(|world| world.now) - start
}

/// The mirror's share of the reads since the last call.
fn take_mirror_share() -> f64 {
    let log = world(|world| std::mem::take(&mut world.disk.log));
    log.iter().filter(|read| read.drive == MIRROR).count() as f64 / log.len() as f64
}

#[test]
fn shards_on_different_drives_are_read_side_by_side() {
    let (Ok(first), Ok(second)) = (tempfile::tempdir(), tempfile::tempdir_in("/dev/shm")) else {
        return crate::testing::skip("there is no second file system");
    };
    let mut table = RawTable::new(0, 512);
    for path in [&first, &second].map(|folder| folder.path().join("shard")) {
        std::fs::write(&path, [7; 512 * 400]).unwrap();
        table = table.extent(path, 0, 400);
    }
    let fixture = Fixture::new(RawCheckpoint::new().table(table).open().unwrap(), first);
    let mut config = config(Device::Host, 4, "driver = 'caller'\nqueues.reads = 4");
    config.rows.batch_tokens = 400;
    // Each shard's rows take its drive 200 ms. In one batch, those of the slow drive come first.
    let ids: Vec<u64> = (0..40).step_by(2).chain((400..800).step_by(2)).collect();
    simulate(0, Faults::None, || {
        world(|world| world.disk.alignment = 512);
        set_read_times([10 * READ_TIME, READ_TIME]);
        let engine = fixture.open(&config).unwrap();
        let start = world(|world| world.now);
        engine.rows(&Rows::new(0, &ids, Dtype::Raw), &mut vec![0; ids.len() * 512]).unwrap();
        let time = world(|world| world.now) - start;
        assert!(time < 260 * READ_TIME, "{time:?}");
    });
}

#[test]
fn reads_are_shared_by_speed_and_a_slow_mirror_holds_nothing_up() {
    let time_of = |fixture: &Fixture, slowness: u32| {
        simulate(0, Faults::None, || {
            world(|world| world.disk.alignment = 512);
            set_read_times([READ_TIME, slowness * READ_TIME]);
            let engine = open(fixture);
            read_and_check(fixture, &engine, 10);
            take_mirror_share();
            (read_and_check(fixture, &engine, 100).as_secs_f64(), take_mirror_share())
        })
    };
    let (alone, _) = time_of(&with_mirrors(0), 1);
    let fixture = with_mirrors(1);
    for (slowness, least_gain) in [(1, 1.8), (3, 1.2), (100, 0.97)] {
        let (time, share) = time_of(&fixture, slowness);
        assert!(alone / time > least_gain, "{slowness} times as slow: {time} s against {alone} s");
        assert!((share - 1.0 / f64::from(1 + slowness)).abs() < 0.05, "{slowness} times as slow: {share}");
    }
}

#[test]
fn a_mirror_that_was_slow_for_a_while_gets_its_share_back() {
    let fixture = with_mirrors(1);
    simulate(0, Faults::None, || {
        set_read_times([READ_TIME, 100 * READ_TIME]);
        let engine = open(&fixture);
        read_and_check(&fixture, &engine, 10);
        set_read_times([READ_TIME; 2]);
        read_and_check(&fixture, &engine, 400);
        take_mirror_share();
        read_and_check(&fixture, &engine, 20);
        assert!(take_mirror_share() > 0.45);
    });
}

fn mishaps(fixture: &Fixture, mirror: usize) -> [(usize, Mishap); 4] {
    let (drive, path) = (MIRROR + mirror, &fixture.mirrors[mirror]);
    [
        (drive, Mishap::Fails),
        (drive, Mishap::Changes(path.clone())),
        (drive, Mishap::Shrinks(path.clone())),
        (ORIGINAL, Mishap::Fails),
    ]
}

#[test]
fn a_copy_that_fails_or_changes_at_any_read_is_dropped_and_no_request_notices() {
    let mut fixture = Fixture::ragged();
    for (kind, attempts) in (0..4).flat_map(|kind| (0..20).map(move |attempts| (kind, attempts))) {
        fixture.copy_mirrors(1);
        simulate(attempts.into(), Faults::None, || {
            let engine = open(&fixture);
            let (drive, mishap) = mishaps(&fixture, 0).into_iter().nth(kind).unwrap();
            set_read_times([READ_TIME; 2]);
            world(|world| world.disk.drives[drive].mishap = Some((attempts, mishap)));
            read_and_check(&fixture, &engine, 6);
            take_mirror_share();
            read_and_check(&fixture, &engine, 1);
            assert_eq!(take_mirror_share(), if drive == ORIGINAL { 1.0 } else { 0.0 });
            let result =
                if drive == ORIGINAL { "reading its mirror instead" } else { "that mirror is dropped" };
            assert!(engine.info().warnings.last().unwrap().ends_with(result));
            assert_eq!((engine.stats().mirrors_dropped, engine.stats().failed_requests), (1, 0));
        });
    }
}

#[test]
fn requests_fail_while_every_copy_does_and_the_original_is_the_last_resort() {
    let fixture = with_mirrors(1);
    simulate(0, Faults::None, || {
        let engine = open(&fixture);
        for drive in [ORIGINAL, MIRROR] {
            read_and_check(&fixture, &engine, 1);
            world(|world| world.disk.drives[drive].mishap = Some((0, Mishap::Fails)));
        }
        let error = engine.acquire(&Acquire::new(1, &[0])).unwrap_err();
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Io, Some(libc::EIO)));
        world(|world| world.disk.drives[ORIGINAL].mishap = None);
        read_and_check(&fixture, &engine, 2);
    });
}

#[test]
fn random_clients_see_every_promise_kept_whatever_befalls_a_copy() {
    let mut fixture = Fixture::ragged();
    for seed in seeds(200) {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(1..=2);
        fixture.copy_mirrors(count);
        let (drive, mishap) =
            mishaps(&fixture, random.usize(..count)).into_iter().nth(random.usize(..4)).unwrap();
        run(seed, &fixture, |_| {
            world(|world| {
                world.disk.drives[random.usize(..=count)].read_time = Some(READ_TIME / random.u32(1..100));
                world.disk.drives[drive].mishap = Some((random.u32(..40), mishap));
                if drive == ORIGINAL {
                    // Other faults would drop the mirrors too, and leave nothing to read.
                    world.faults = Faults::None;
                }
            });
        });
    }
}
