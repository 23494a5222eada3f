//! Whatever happens to the file or to the checkpoint, only cache is lost.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::{Command, Stdio};
use std::time::Duration;

use understage::unstable::Oracle;
use understage::{Backend, Checkpoint, Config, Dtype, Engine, ErrorKind, Gather, Sequence};

use super::{LARGE, SMALL, cache_path, gather, run, serve, share_found, text, with_cache};
use crate::support::{Model, rerun_in_child};

fn warnings(engine: &Engine) -> String {
    engine.info().warnings.join("\n")
}

#[test]
fn damaged_records_are_read_from_the_table_and_learned_again() {
    let model = Model::qwen(false);
    let config = with_cache(&model, LARGE);
    let text = text(0, 300);
    serve(&model, &config, &text);
    let file = File::options().write(true).open(cache_path(&model)).unwrap();
    for offset in (20_000..700_000).step_by(5000) {
        file.write_all_at(b"rot", offset).unwrap();
    }
    assert!(serve(&model, &config, &text).disk_cache_bad_records > 100);
    assert_eq!(share_found(&model, &config, &text), 1.0);

    let stats = run(&model, &config, |engine| {
        file.set_len(100_000).unwrap();
        gather(&model, engine, &text);
    });
    assert!(stats.disk_cache_bad_records > 400 && stats.failed_requests == 0, "{stats:?}");
    assert_eq!(share_found(&model, &config, &text), 1.0);

    file.write_all_at(b"rot", 41).unwrap();
    run(&model, &config, |engine| assert!(warnings(engine).contains("its header is damaged")));
}

#[test]
fn a_checkpoint_that_was_edited_in_place_gets_none_of_its_old_rows() {
    let mut model = Model::deepseek();
    let config = with_cache(&model, LARGE);
    let text = text(0, 100);
    serve(&model, &config, &text);
    let old_rows = model.oracle.gather(&Sequence::new(&[], &text), Dtype::Raw).unwrap();

    let file = File::options().write(true).open(&model.path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    let offset = fs::read(&model.path).unwrap().windows(264).position(|row| row == &old_rows[..264]).unwrap();
    file.write_all_at(&[old_rows[0] ^ 1], offset as u64).unwrap();
    file.set_modified(modified).unwrap();
    model.checkpoint = Checkpoint::open(&model.path).unwrap();
    model.oracle = Oracle::open(&model.checkpoint).unwrap();

    let stats = run(&model, &config, |engine| {
        assert!(warnings(engine).contains("starts afresh"), "{}", warnings(engine));
        gather(&model, engine, &text);
    });
    assert_eq!(stats.rows_from_disk_cache, 0);
}

#[test]
fn a_chmod_a_new_link_and_a_rename_keep_the_cache() {
    let mut model = Model::qwen(false);
    let config = with_cache(&model, LARGE);
    let text = text(0, 300);
    serve(&model, &config, &text);
    let weights = model.checkpoint.external_tensors().next().unwrap().path().to_owned();
    let elsewhere = model.folder.path().join("elsewhere");
    let changes: [&dyn Fn(); 3] = [
        &|| fs::set_permissions(&weights, PermissionsExt::from_mode(0o400)).unwrap(),
        &|| fs::hard_link(&weights, elsewhere.with_extension("link")).unwrap(),
        &|| {
            fs::rename(&weights, &elsewhere).unwrap();
            std::os::unix::fs::symlink(&elsewhere, &weights).unwrap();
        },
    ];
    for change in changes {
        change();
        model.checkpoint = Checkpoint::open(&model.path).unwrap();
        assert_eq!(share_found(&model, &config, &text), 1.0);
    }
}

#[test]
fn another_checkpoints_cache_is_refused_and_left_as_it_is() {
    let [first, second] = [false, false].map(Model::qwen);
    let config = with_cache(&first, LARGE);
    let text = text(0, 300);
    serve(&first, &config, &text);
    let refusal = Engine::open(&second.checkpoint, &second.adapt(&config)).unwrap_err();
    assert_eq!((refusal.kind(), refusal.path()), (ErrorKind::Config, Some(&*cache_path(&first))));
    assert!(refusal.to_string().contains("filled from other files"), "{refusal}");
    assert_eq!(share_found(&first, &config, &text), 1.0);
}

#[test]
fn a_file_that_is_no_cache_of_this_version_is_left_as_it_is() {
    let model = Model::deepseek();
    let notes = model.folder.path().join("notes");
    fs::write(&notes, "understage").unwrap();
    let before = fs::read(&model.path).unwrap();
    for (path, phrase) in [
        (notes.clone(), "is not a disk cache"),
        (model.path.clone(), "is not a disk cache"),
        (model.folder.path().to_owned(), "is not a regular file"),
        (notes.join("cache"), "a folder that exists"),
        (model.folder.path().join("missing/cache"), "a folder that exists"),
    ] {
        let mut config = model.adapt(&Config::default());
        config.rows.disk_cache = Some(path.clone());
        let error = Engine::open(&model.checkpoint, &config).unwrap_err();
        assert_eq!((error.kind(), error.path()), (ErrorKind::Config, Some(&*path)));
        assert!(error.to_string().contains(phrase), "{error}");
    }
    assert!(fs::read(&notes).unwrap() == b"understage" && fs::read(&model.path).unwrap() == before);

    let newer = [&b"understage cache\x03"[..], &[0; 5000]].concat();
    fs::write(cache_path(&model), &newer).unwrap();
    run(&model, &with_cache(&model, LARGE), |engine| {
        assert!(warnings(engine).contains("version 3, expected at most 2"));
        gather(&model, engine, &text(0, 10));
    });
    assert!(fs::read(cache_path(&model)).unwrap() == newer);
}

#[test]
fn settings_that_could_do_nothing_are_refused_or_reported() {
    let model = Model::qwen(false);
    let refusal = |config: &Config| Engine::open(&model.checkpoint, config).unwrap_err().to_string();
    assert!(refusal(&with_cache(&model, 1000)).contains("expected at least 37 KiB"));
    assert!(refusal(&with_cache(&model, 1 << 50)).contains("rows.disk_cache_size"));
    assert!(
        refusal(&Config::from_toml("rows.disk_cache_size = '1GiB'").unwrap())
            .contains("give the cache's file")
    );
    let mut config = with_cache(&model, LARGE);
    config.backend = Backend::Pinned;
    assert!(refusal(&config).contains("pinned"));
    config.backend = Backend::Disk;
    config.rows.enabled = false;
    assert!(warnings(&model.engine(&config)).contains("is not used"));
    assert!(!cache_path(&model).exists());
}

#[test]
fn a_full_disk_stops_only_the_learning() {
    if rerun_in_child(|command| command) {
        return;
    }
    let model = Model::qwen(false);
    let config = with_cache(&model, LARGE);
    let text = text(0, 3000);
    let limit = 2 << 20;
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_FSIZE, limit, limit).unwrap();
    assert!(serve(&model, &config, &text).disk_cache_dropped > 0);
    assert!((0.1..0.4).contains(&share_found(&model, &config, &text)));
}

#[test]
fn a_read_only_cache_is_read_and_a_read_only_folder_gives_a_warning() {
    if rerun_in_child(|command| command) {
        return;
    }
    // Root may write anywhere, until it gives up its capabilities.
    let mut header = [0x2008_0522_u32, 0];
    // SAFETY: these are the header and the two empty sets of version 3 of the call.
    assert_eq!(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), [0_u32; 6].as_ptr()) }, 0);
    let model = Model::qwen(false);
    let mut config = with_cache(&model, LARGE);
    let [known, new] = [0, 1].map(|seed| text(seed, 100));
    serve(&model, &config, &known);
    let set_mode =
        |path: &std::path::Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    set_mode(&cache_path(&model), 0o400);
    set_mode(model.folder.path(), 0o500);

    let stats = run(&model, &config, |engine| {
        assert!(warnings(engine).contains("is only read"), "{}", warnings(engine));
        gather(&model, engine, &known);
        gather(&model, engine, &new);
    });
    assert_eq!((stats.rows_from_disk_cache, stats.disk_cache_bytes_written), (1600, 0));
    config.rows.disk_cache = Some(model.folder.path().join("new"));
    run(&model, &config, |engine| {
        assert!(warnings(engine).contains("is not used: Permission denied"), "{}", warnings(engine));
        gather(&model, engine, &new);
    });
    set_mode(model.folder.path(), 0o700);
}

#[test]
fn a_process_that_keeps_the_lock_holds_up_no_request_and_no_close() {
    let model = Model::qwen(false);
    let config = with_cache(&model, LARGE);
    let known = text(0, 100);
    serve(&model, &config, &known);
    let holder = File::open(cache_path(&model)).unwrap();
    holder.lock().unwrap();
    let stats = serve(&model, &config, &[known, text(1, 100)].concat());
    assert_eq!((stats.rows_from_disk_cache, stats.disk_cache_dropped), (1600, 200));
}

/// Serves texts in turn for ever, each twice, and opens its engine again now and then. So it never stops writing.
fn write_until_killed(checkpoint: &str, config: &Config) -> ! {
    let checkpoint = Checkpoint::open(checkpoint).unwrap();
    loop {
        println!("opening");
        let engine = Engine::open(&checkpoint, config).unwrap();
        for _ in 0..6 {
            let text = text(fastrand::u64(..KILLED_TEXTS), 100);
            let sequence = [Sequence::new(&[], &text)];
            for _ in 0..2 {
                engine.gather(&Gather::new(&sequence, Dtype::Raw), &mut vec![0; 100 * 2560]).unwrap();
            }
        }
    }
}

/// Together they are twice what the cache holds.
const KILLED_TEXTS: u64 = 14;

#[test]
fn writers_that_are_killed_at_random_points_leave_no_wrong_byte() {
    const CHECKPOINT: &str = "UNDERSTAGE_TEST_CHECKPOINT";
    if let Ok(checkpoint) = std::env::var(CHECKPOINT) {
        let settings = format!("rows = {{ disk_cache = 'cache', disk_cache_size = {SMALL} }}");
        write_until_killed(&checkpoint, &Config::from_toml(&settings).unwrap());
    }
    let model = Model::qwen(false);
    let all_text: Vec<_> = (0..KILLED_TEXTS).map(|seed| text(seed, 100)).collect();
    let expected =
        all_text.iter().map(|text| model.oracle.gather(&Sequence::new(&[], text), Dtype::Raw).unwrap());
    let expected: Vec<_> = expected.collect();
    // It returns just before the writer opens its engine for the `nth` time, counted from 0.
    let start_writer = |nth: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.env(CHECKPOINT, &model.path).current_dir(model.folder.path()).stdout(Stdio::piped());
        let mut writer = command.spawn().unwrap();
        let lines = BufReader::new(writer.stdout.as_mut().unwrap()).lines();
        lines.map(Result::unwrap).filter(|line| line.ends_with("opening")).nth(nth).unwrap();
        writer
    };
    let random = &mut fastrand::Rng::with_seed(0);
    let mut rows_found = 0;
    for round in 0..40 {
        if round % 10 == 0 {
            let _ = fs::remove_file(cache_path(&model));
        }
        // Some get to close their engine once, so that there are records however slow the machine is.
        for mut writer in [start_writer(usize::from(round % 5 == 2)), start_writer(0)] {
            let max_micros = 500 << random.u8(..8);
            std::thread::sleep(Duration::from_micros(random.u64(..max_micros)));
            assert!(writer.try_wait().unwrap().is_none(), "a writer has failed");
            writer.kill().unwrap();
            writer.wait().unwrap();
        }
        // It checks a copy, so that it mends nothing for the next writers.
        let mut config = with_cache(&model, SMALL);
        let copy = config.rows.disk_cache.insert(model.folder.path().join("copy"));
        fs::write(copy, fs::read(cache_path(&model)).unwrap_or_default()).unwrap();
        let engine = model.engine(&config);
        assert!(!warnings(&engine).contains("afresh"), "{}", warnings(&engine));
        for (text, expected) in all_text.iter().zip(&expected) {
            let mut rows = vec![0; expected.len()];
            engine.gather(&Gather::new(&[Sequence::new(&[], text)], Dtype::Raw), &mut rows).unwrap();
            assert!(rows == *expected, "round {round}");
        }
        rows_found += engine.stats().rows_from_disk_cache;
    }
    assert!(rows_found > 0);
}
