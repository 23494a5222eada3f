//! Copies of a checkpoint that share its reads: how they are found, proved equal, remembered and dropped.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use understage::unstable::synth::DeepSeek;
use understage::{
    Acquire, CancelToken, Checkpoint, Config, Dtype, Engine, ErrorKind, OpenOptions, RawCheckpoint, RawTable,
    Rows,
};

use crate::failing_reads::fetch_row;
use crate::support::{Model, deployments, rerun_in_child, stderr, wait_until, write_tokens};

/// Runs the calling test again with a cache folder of its own, so that the user's gets no records.
fn rerun_with_own_cache() -> bool {
    let cache = folder();
    rerun_in_child(|child| child.env("XDG_CACHE_HOME", cache.path()))
}

fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn records() -> PathBuf {
    Path::new(&std::env::var_os("XDG_CACHE_HOME").unwrap()).join("understage/mirrors")
}

fn copy_of(model: &Model, name: &str) -> PathBuf {
    let path = model.folder.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::copy(&model.path, &path).unwrap();
    path
}

fn flip(path: &Path, offset: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

fn mirrored(mut config: Config, mirrors: &[&Path]) -> Config {
    config.mirror = mirrors.iter().map(Into::into).collect();
    config
}

fn refusal(model: &Model, mirror: &Path) -> String {
    let config = model.adapt(&mirrored(Config::default(), &[mirror]));
    Engine::open(&model.checkpoint, &config).unwrap_err().to_string()
}

/// Opens an engine, and returns it with the bytes that it compared.
fn open_counting(checkpoint: &Checkpoint, config: &Config) -> (Engine, u64) {
    let mut last = (0, 0);
    let mut report = |done, total| last = (done, total);
    let engine = Engine::open_with(checkpoint, config, OpenOptions::new().comparison_progress(&mut report));
    assert_eq!(last.0, last.1);
    (engine.unwrap(), last.1)
}

fn read_and_check(model: &Model, engine: &Engine, first: u32) {
    for id in first..first + 4 {
        fetch_row(model, engine, u64::from(id) * 50).unwrap();
        model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &[id, id + 8])).unwrap());
    }
}

#[test]
fn every_deployment_reads_from_both_copies_and_outlives_a_change_of_the_mirror() {
    if rerun_with_own_cache() {
        return;
    }
    let model = Model::unaligned();
    let mirror = copy_of(&model, "copy");
    let configs = deployments(4).into_iter().map(|config| model.adapt(&mirrored(config, &[&mirror])));
    let open = |config: Config| {
        let engine = model.engine(&config);
        let planned: u64 =
            Engine::plan(&model.checkpoint, &config).unwrap().host.iter().map(|item| item.1).sum();
        assert_eq!(engine.info().host_bytes, planned);
        read_and_check(&model, &engine, 0);
        let stats = engine.stats();
        assert!((1..stats.bytes_read).contains(&stats.mirror_bytes_read), "{stats:?}");
        assert_eq!(engine.info().mirrors, [&*mirror]);
        engine
    };
    let engines: Vec<_> = configs.map(open).collect();
    fs::write(&mirror, vec![0x5A; fs::metadata(&mirror).unwrap().len() as usize]).unwrap();
    for engine in engines {
        // A mirror that has seemed slow is read only now and then.
        wait_until("the mirror is dropped", || {
            [4, 16].into_iter().for_each(|first| read_and_check(&model, &engine, first));
            engine.stats().mirrors_dropped == 1
        });
        let info = engine.info();
        let warning = info.warnings.last().unwrap();
        assert!(warning.contains("copy: its mtime changed") && info.mirrors.is_empty(), "{warning}");
    }
}

#[test]
fn a_change_of_the_original_fails_requests_although_it_has_a_mirror() {
    if rerun_with_own_cache() {
        return;
    }
    let model = Model::deepseek();
    let engine = model.engine(&mirrored(Config::default(), &[&copy_of(&model, "copy")]));
    model.truncate(10);
    let error = engine.rows(&Rows::new(0, &[7], Dtype::Raw), &mut [0; 264]).unwrap_err();
    assert!(error.to_string().contains("model: its size changed"), "{error}");
}

#[test]
fn a_comparison_is_remembered_until_either_file_or_the_record_changes() {
    if rerun_with_own_cache() {
        return;
    }
    let model = Model::deepseek();
    let mirror = copy_of(&model, "copy");
    let size = fs::metadata(&mirror).unwrap().len();
    let config = model.adapt(&mirrored(Config::default(), &[&mirror, &mirror]));
    let compared = || open_counting(&Checkpoint::open(&model.path).unwrap(), &config).1;
    let token = CancelToken::new();
    token.cancel();
    let cancelled = Engine::open_with(&model.checkpoint, &config, OpenOptions::new().cancel_on(&token));
    assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!([compared(), compared()], [size, 0]);
    for path in [&mirror, &model.path] {
        let mtime = fs::metadata(path).unwrap().modified().unwrap();
        (0..2).for_each(|_| flip(path, size - 1));
        File::open(path).unwrap().set_modified(mtime).unwrap();
        assert_eq!([compared(), compared()], [size, 0]);
    }
    let [record] = &records().read_dir().unwrap().collect::<Vec<_>>()[..] else { panic!("one record") };
    flip(&record.as_ref().unwrap().path(), 40);
    assert_eq!([compared(), compared()], [size, 0]);

    fs::remove_dir_all(records()).unwrap();
    fs::write(records(), "not a folder").unwrap();
    assert_eq!([compared(), compared()], [size, size]);
}

#[test]
fn a_mirror_that_differs_or_matches_nothing_is_refused() {
    if rerun_with_own_cache() {
        return;
    }
    let model = Model::deepseek();
    let size = fs::metadata(&model.path).unwrap().len();
    let tensor = model.checkpoint.external_tensors().last().unwrap();
    let in_tensor = tensor.range().start + 5;
    for (offsets, place) in [
        (vec![size - 1, 0], "at byte 0".to_owned()),
        (vec![size - 1], format!("at byte {}", size - 1)),
        (vec![size - 1, in_tensor], format!("at byte {in_tensor}, in {}", tensor.name())),
    ] {
        let mirror = copy_of(&model, "other/any-name");
        offsets.into_iter().for_each(|offset| flip(&mirror, offset));
        let message = refusal(&model, mirror.parent().unwrap());
        assert!(
            message.contains("any-name is refused: it first differs") && message.contains(&place),
            "{message}"
        );
    }
    assert!(!records().exists());

    let short = copy_of(&model, "short/model");
    File::options().write(true).open(&short).unwrap().set_len(size - 1).unwrap();
    assert!(refusal(&model, short.parent().unwrap()).contains(&format!("it has {} bytes, but", size - 1)));
    assert!(refusal(&model, folder().path()).contains("it has no copy of a file of the model"));
    assert!(refusal(&model, &model.path).contains("the model's own files"));
    assert!(
        refusal(&model, Path::new("/no/such/mirror")).starts_with("cannot open the mirror /no/such/mirror")
    );
}

#[test]
fn among_several_models_the_mirror_of_another_is_only_a_warning() {
    if rerun_with_own_cache() {
        return;
    }
    let model = Model::deepseek();
    let usual = DeepSeek::small();
    // It has the same name, size and header.
    let twin = Model::new(&DeepSeek { seed: usual.seed + 1, ..usual }.blueprint());
    let (smaller, own) = (Model::qwen(false), copy_of(&model, "copy"));
    let mut config = model.adapt(&mirrored(Config::default(), &[twin.folder.path(), &smaller.path, &own]));
    config.has_other_models = true;
    let engine = model.engine(&config);
    let info = engine.info();
    assert_eq!(info.mirrors, [&*own]);
    for (other, verdict) in [(&twin.path, "refused: it first differs"), (&smaller.path, "not used")] {
        let start = format!("the mirror {} is {verdict}", other.display());
        assert!(info.warnings.iter().any(|warning| warning.starts_with(&start)), "{:?}", info.warnings);
    }
    (0..40).for_each(|id| fetch_row(&model, &engine, id * 20).unwrap());

    flip(&own, fs::metadata(&own).unwrap().len() - 1);
    assert_eq!(Engine::open(&model.checkpoint, &config).unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn a_partial_mirror_is_found_by_its_contents_behind_the_links_of_a_hub_cache() {
    if rerun_with_own_cache() {
        return;
    }
    const SHARD_ROWS: u64 = 1000;
    let (home, cache) = (folder(), folder());
    let mut random = fastrand::Rng::with_seed(1);
    let shards = [(); 3].map(|()| (0..SHARD_ROWS * 600).map(|_| random.u8(..)).collect::<Vec<u8>>());
    let mut table = RawTable::new(0, 600);
    for (number, bytes) in shards.iter().enumerate() {
        let path = home.path().join(format!("shard-{number}"));
        fs::write(&path, bytes).unwrap();
        table = table.extent(path, 0, SHARD_ROWS);
    }
    let (blob, snapshot) = (cache.path().join("blobs/0123"), cache.path().join("snapshots/main"));
    [blob.parent().unwrap(), &snapshot].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
    fs::write(&blob, &shards[1]).unwrap();
    symlink(&blob, snapshot.join("renamed")).unwrap();
    symlink("nowhere", snapshot.join("dangling")).unwrap();

    let checkpoint = RawCheckpoint::new().table(table).open().unwrap();
    for mirror in [cache.path(), &snapshot] {
        let engine = Engine::open(&checkpoint, &mirrored(Config::default(), &[mirror])).unwrap();
        let ids: Vec<u64> = (0..3 * SHARD_ROWS).collect();
        let mut rows = vec![0; ids.len() * 600];
        engine.rows(&Rows::new(0, &ids, Dtype::Raw), &mut rows).unwrap();
        assert!(rows == shards.concat());
        assert!(engine.info().mirrors.len() == 1 && engine.stats().mirror_bytes_read > 0);
    }
}

#[test]
fn the_command_takes_mirrors_from_flags_or_from_its_settings() {
    let model = Model::deepseek();
    let mirror = copy_of(&model, "settings/copy");
    write_tokens(&model.folder.path().join("tokens"), &Vec::from_iter(0..200));
    fs::write(mirror.with_file_name("own.toml"), "mirror = 'copy'").unwrap();
    let gather = |flags: &[&str]| {
        let mut command = model.command("gather");
        command.env("XDG_CACHE_HOME", model.folder.path()).args(["--tokens", "tokens", "--json"]);
        command.args(flags).output().unwrap()
    };
    gather(&["--out", "alone"]);
    let read = |name| fs::read(model.folder.path().join(name)).unwrap();
    for flags in [["--mirror", "settings"], ["--config", "settings/own.toml"]] {
        let output = gather(&[&flags[..], &["--out", "rows"]].concat());
        let figures: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(figures["mirror_bytes_read"].as_u64().unwrap() > 0 && read("rows") == read("alone"));
    }
    let output = gather(&["--mirror", "settings/copy", "--out", "settings/copy"]);
    assert!(stderr(&output).contains("would replace an input"));
}
