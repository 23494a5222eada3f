use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::index::Index;
use super::*;
use crate::io::SystemStorage;
use crate::lock::lock;
use crate::sys::file::FileStatus;
use crate::{RawCheckpoint, RawTable};

const FINGERPRINT: Fingerprint = Fingerprint([7; 32]);
const EVIDENCE: Evidence =
    Evidence { fingerprint: FINGERPRINT, files: [1; 32], contents: [2; 32], attributes: [3; 32] };
const ROWS_BYTES: usize = 48;

fn group(number: u64) -> GroupId {
    GroupId::new(&FINGERPRINT, 1, number..number + 3)
}

fn rows(number: u64) -> Vec<u8> {
    (0..ROWS_BYTES as u64).map(|at| (number * 31 + at) as u8).collect()
}

fn open(path: &Path, size: u64) -> (Layout, Arc<Mutex<Store>>, Writer) {
    let layout = Layout::within(size, CHECKSUM_BYTES + ROWS_BYTES).unwrap();
    let mut warnings = Vec::new();
    let file = CacheFile::open(
        path,
        (layout, size),
        &EVIDENCE,
        Arc::new(SystemStorage),
        crate::DirectIo::Off,
        &mut warnings,
    );
    assert_eq!(warnings, [""; 0]);
    let store = Arc::new(Mutex::new(Store::new(layout, vec![0; Store::bytes(layout)].into())));
    let scratch = vec![0; layout.segment_bytes()].into();
    let writer = Writer::load(
        file.unwrap().unwrap(),
        store.clone(),
        Arc::default(),
        scratch,
        Instant::now(),
        &mut Vec::new(),
    );
    (layout, store, writer)
}

/// Each holds groups 0 to 39, of which group `n` has been used `1 + n % 3` times.
const SAMPLES: [&[u8]; 2] = [
    include_bytes!("../../tests/samples/disk-cache-1.bin"),
    include_bytes!("../../tests/samples/disk-cache-2.bin"),
];

#[test]
fn a_file_of_each_version_opens_whole_and_becomes_the_latest() {
    for sample in SAMPLES {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cache");
        std::fs::write(&path, sample).unwrap();
        let size = stored_size(&path).unwrap().unwrap();
        let (layout, store, _) = open(&path, size);
        let stored = std::fs::read(&path).unwrap();
        let mut store = lock(&store);
        for number in 0..40 {
            let place = store.find(group(number)).unwrap();
            let record = &stored[layout.record_offset(place) as usize..];
            assert_eq!(group(number).rows_in(record, ROWS_BYTES).unwrap(), rows(number));
            assert_eq!(u64::from(store.usage_mut()[place]), number % 3);
        }
        assert!(stored == SAMPLES[1] && stored[BLOCK..] == sample[BLOCK..]);
    }
}

#[test]
fn no_record_waits_longer_because_it_needs_a_second_segment() {
    let folder = tempfile::tempdir().unwrap();
    let (layout, store, mut writer) = open(&folder.path().join("cache"), 1 << 20);
    let mut numbers = 0..;
    let mut now = Instant::now();
    for count in [layout.segment_records / 2, layout.segment_records - 1] {
        for number in numbers.by_ref().take(count) {
            lock(&store).note_use(group(number), &rows(number));
        }
        now += writer.step(now, false).unwrap();
        while let Some(wait) = writer.step(now, false) {
            assert!(wait.is_zero(), "{wait:?}");
        }
        assert_eq!(lock(&store).queued(), 0);
    }
}

/// A new way to compute it would lose every stored cache.
#[test]
fn the_fingerprint_is_that_of_version_1_and_follows_each_sign_of_a_change() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [1; 1000]).unwrap();
    let checkpoint = RawCheckpoint::new().table(RawTable::new(0, 10).extent(&file, 20, 30)).open().unwrap();
    let status = FileStatus { inode: 5, mtime: (6, 7), ctime: (8, 9), ..checkpoint.files()[0].status };
    let of = |status| Fingerprint::new(checkpoint.tables(), |_| status);
    assert_eq!(of(status).0[..8], [193, 79, 163, 190, 165, 251, 31, 123]);
    assert_eq!(of(FileStatus { device: 99, ..status }), of(status));
    for changed in [
        FileStatus { inode: 6, ..status },
        FileStatus { size: 999, ..status },
        FileStatus { mtime: (6, 8), ..status },
        FileStatus { ctime: (8, 10), ..status },
    ] {
        assert_ne!(of(changed), of(status));
    }
}

#[test]
fn a_record_passes_only_for_its_own_group_and_with_every_bit_right() {
    let mut place = [0; CHECKSUM_BYTES + ROWS_BYTES];
    group(0).write_record(&rows(0), &mut place);
    assert!(group(0).rows_in(&place, ROWS_BYTES).is_some());
    let others =
        [group(1), GroupId::new(&FINGERPRINT, 0, 0..3), GroupId::new(&Fingerprint([8; 32]), 1, 0..3)];
    assert!(others.iter().all(|other| other.rows_in(&place, ROWS_BYTES).is_none()));
    for bit in 0..8 * place.len() {
        let mut damaged = place;
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(group(0).rows_in(&damaged, ROWS_BYTES).is_none());
    }
}

#[test]
fn a_layout_fits_its_size_and_wastes_little_of_a_large_one() {
    let random = &mut fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let record_bytes = random.usize(18..33_000);
        let min_size = Layout::min_size(record_bytes);
        assert_eq!(Layout::within(min_size - 1, record_bytes), None);
        let spread = 1 << random.u8(..40);
        let size = min_size + random.u64(..spread);
        let layout = Layout::within(size, record_bytes).unwrap();
        assert!(layout.usage_offset() + layout.usage_bytes() as u64 <= size);
    }
    let layout = Layout::within(4 << 30, 1296).unwrap();
    assert!(layout.places() * 1296 > (4 << 30) / 100 * 99);
}

#[test]
fn the_index_agrees_with_a_map() {
    const PLACES: usize = 50;
    let random = &mut fastrand::Rng::with_seed(0);
    let mut index = Index::new(PLACES, vec![0; Index::bytes(PLACES)].into());
    let mut map = HashMap::new();
    for _ in 0..20_000 {
        let place = random.usize(..PLACES);
        let key = random.u64(1..200);
        if index.key_at(place) != 0 && random.u8(..4) == 0 {
            assert_eq!(map.remove(&index.key_at(place)), Some(place));
            index.remove(place);
        } else if index.key_at(place) == 0 && !map.contains_key(&key) {
            index.insert(key, place);
            map.insert(key, place);
        }
        let key = random.u64(1..200);
        assert_eq!(index.find(key), map.get(&key).copied());
    }
}
