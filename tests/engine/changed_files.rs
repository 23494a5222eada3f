//! Files that change under a running engine, and files whose metadata alone does.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::Resource;
use understage::unstable::synth::DeepSeek;
use understage::{Acquire, Config, Dtype, Engine, ErrorKind, Pipeline, RawCheckpoint, RawTable, Rows};

use crate::failing_reads::fetch_row;
use crate::faults::rerun_under;
use crate::pinned::pinned;
use crate::support::{Model, config, deployments};

/// A request that needs no read has to fail too, if it starts this long after a change.
const PROMISED: Duration = Duration::from_secs(1);

/// The bytes of a checkpoint with the same size and the same header as `Model::deepseek`, and other weights.
fn other_weights() -> Vec<u8> {
    let usual = DeepSeek::small();
    fs::read(Model::new(&DeepSeek { seed: usual.seed + 1, ..usual }.blueprint()).path).unwrap()
}

fn touch(path: &Path) {
    assert!(Command::new("touch").arg(path).status().unwrap().success());
}

/// Engines that have a row in their cache and an expert in a slot.
fn used_engines(model: &Model) -> Vec<Engine> {
    let engines: Vec<_> = deployments(4).iter().map(|config| model.engine(config)).collect();
    for engine in &engines {
        fetch_row(model, engine, 0).unwrap();
        engine.acquire(&Acquire::new(0, &[0])).unwrap();
    }
    engines
}

fn assert_refuses_everything(model: &Model, engine: &Engine, kind: ErrorKind, change: &str) {
    // The first of each is in memory, where it could have been put after the change.
    let rows = [0, 500].map(|id| fetch_row(model, engine, id));
    let experts = [0, 1].map(|id| engine.acquire(&Acquire::new(0, &[id])).map(drop));
    for outcome in rows.into_iter().chain(experts) {
        let error = outcome.unwrap_err();
        let message = error.to_string();
        assert!(
            error.kind() == kind && message.contains("model: its ") && message.contains(change),
            "{message}"
        );
    }
}

#[test]
fn requests_fail_after_the_file_is_overwritten() {
    let other = other_weights();
    for (puts_mtime_back, change) in [(false, "its mtime changed"), (true, "its ctime changed")] {
        let model = Model::deepseek();
        let engines = used_engines(&model);
        let mtime = fs::metadata(&model.path).unwrap().modified().unwrap();
        fs::write(&model.path, &other).unwrap();
        if puts_mtime_back {
            File::open(&model.path).unwrap().set_modified(mtime).unwrap();
        }
        std::thread::sleep(PROMISED);
        for engine in &engines {
            assert_refuses_everything(&model, engine, ErrorKind::Checkpoint, change);
        }
    }
}

#[test]
fn no_read_that_follows_an_overwrite_is_delivered() {
    let other = other_weights();
    for config in deployments(4) {
        let model = Model::deepseek();
        let [for_rows, for_experts] = [(); 2].map(|()| model.engine(&config));
        fetch_row(&model, &for_rows, 0).unwrap();
        for_experts.acquire(&Acquire::new(0, &[0])).unwrap();
        File::options().write(true).open(&model.path).unwrap().write_all_at(&other, 0).unwrap();
        for_rows.rows(&Rows::new(0, &[500], Dtype::Raw), &mut [0; 264]).unwrap_err();
        for_experts.acquire(&Acquire::new(0, &[1])).unwrap_err();
        for engine in [for_rows, for_experts] {
            assert_refuses_everything(&model, &engine, ErrorKind::Checkpoint, "its mtime changed");
        }
    }
}

#[test]
fn a_truncated_file_is_an_io_error_whoever_notices_it() {
    let model = Model::deepseek();
    let engines = used_engines(&model);
    let unread = model.engine(&Config::default());
    model.truncate(fs::metadata(&model.path).unwrap().len() - 1);
    let last = [model.checkpoint.tables()[1].rows() - 1];
    for engine in &engines {
        let error = engine.rows(&Rows::new(1, &last, Dtype::Raw), &mut [0; 264]).unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().ends_with("was it truncated?"), "{error}");
    }
    let reopened = Engine::open(&model.checkpoint, &Config::default());
    for refusal in [fetch_row(&model, &unread, 0), unread.verify(), reopened.map(drop)] {
        let refusal = refusal.unwrap_err().to_string();
        assert!(refusal.contains("its size changed from"), "{refusal}");
    }
    std::thread::sleep(PROMISED);
    for engine in &engines {
        assert_refuses_everything(&model, engine, ErrorKind::Io, "its size changed");
    }
}

#[test]
fn a_pinned_table_is_served_whatever_becomes_of_its_file() {
    let model = Model::deepseek();
    let engine = model.engine(&pinned(Config::default()));
    let expected = model.oracle.row(0, 7, Dtype::Raw).unwrap();
    fs::write(&model.path, other_weights()).unwrap();
    std::thread::sleep(PROMISED);
    let mut row = [0; 264];
    engine.rows(&Rows::new(0, &[7], Dtype::Raw), &mut row).unwrap();
    assert_eq!(row[..], expected);
}

#[test]
fn a_change_of_metadata_alone_stops_nothing() {
    let changes: [fn(&Path); 7] = [
        touch,
        |path| fs::set_permissions(path, fs::metadata(path).unwrap().permissions()).unwrap(),
        |path| fs::set_permissions(path, Permissions::from_mode(0o400)).unwrap(),
        |path| fs::remove_file(path).unwrap(),
        |path| fs::rename(path, path.with_extension("moved")).unwrap(),
        |path| fs::hard_link(path, path.with_extension("linked")).unwrap(),
        |path| {
            fs::write(path.with_extension("new"), "another file").unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        },
    ];
    let config = config(Pipeline::fused(), 4);
    let cases = changes.map(|change| {
        let model = Model::deepseek();
        let engines = [model.engine(&config), model.engine(&config)];
        fetch_row(&model, &engines[0], 0).unwrap();
        change(&model.path);
        // The other one makes its first read only now.
        fetch_row(&model, &engines[1], 0).unwrap();
        (model, engines)
    });
    std::thread::sleep(PROMISED);
    for (model, engines) in &cases {
        for engine in engines {
            fetch_row(model, engine, 500).unwrap();
            model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &[3])).unwrap());
        }
    }
}

#[test]
fn an_edit_that_misses_the_samples_is_found_however_it_is_hidden() {
    let disguises: [fn(&Path); 3] =
        [|_| {}, touch, |path| fs::set_permissions(path, Permissions::from_mode(0o400)).unwrap()];
    for disguise in disguises {
        let model = Model::deepseek();
        let engine = model.engine(&Config::default());
        fetch_row(&model, &engine, 0).unwrap();
        let file = File::options().write(true).open(&model.path).unwrap();
        let status = file.metadata().unwrap();
        file.write_all_at(b"edit", status.len() - 4).unwrap();
        file.set_modified(status.modified().unwrap()).unwrap();
        disguise(&model.path);
        std::thread::sleep(PROMISED);
        let refusal = fetch_row(&model, &engine, 500).unwrap_err().to_string();
        assert!(refusal.contains("its ctime changed"), "{refusal}");
    }
}

#[test]
fn a_write_after_a_touch_is_found() {
    let model = Model::deepseek();
    let engine = model.engine(&Config::default());
    touch(&model.path);
    fetch_row(&model, &engine, 0).unwrap();
    let file = File::options().write(true).open(&model.path).unwrap();
    file.write_all_at(b"edit", file.metadata().unwrap().len() - 4).unwrap();
    assert_eq!(fetch_row(&model, &engine, 500).unwrap_err().kind(), ErrorKind::Checkpoint);
}

#[test]
fn files_without_a_descriptor_of_their_own_are_watched_too() {
    if rerun_under(Resource::RLIMIT_NOFILE, 64) {
        return;
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut table = RawTable::new(0, 100);
    for file in 0..100 {
        let path = folder.path().join(file.to_string());
        fs::write(&path, [file; 200]).unwrap();
        table = table.extent(&path, 0, 2);
    }
    let engine =
        Engine::open(&RawCheckpoint::new().table(table).open().unwrap(), &Config::default()).unwrap();
    let last = folder.path().join("99");
    let mut row = [0; 100];
    fs::set_permissions(&last, Permissions::from_mode(0o700)).unwrap();
    engine.rows(&Rows::new(0, &[198], Dtype::Raw), &mut row).unwrap();
    assert_eq!(row, [99; 100]);

    File::options().write(true).open(&last).unwrap().write_all_at(&[1], 0).unwrap();
    std::thread::sleep(PROMISED);
    let refusal = engine.rows(&Rows::new(0, &[198], Dtype::Raw), &mut row).unwrap_err().to_string();
    assert!(refusal.contains("99: its mtime changed"), "{refusal}");
}
