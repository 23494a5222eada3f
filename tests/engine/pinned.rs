use understage::unstable::synth::{DeepSeek, Qwen};
use understage::{
    Backend, CancelToken, Checkpoint, Config, Dtype, Engine, Error, ErrorKind, OpenOptions, Rows,
};

use crate::process::status_mib;
use crate::rows::{check_random_gather, spoil_last_row};
use crate::support::{Model, deployments, report_skip, rerun_in_child};

/// `config` with the pinned backend. Its tables are locked in memory if this process may lock 128 MiB.
pub fn pinned(mut config: Config) -> Config {
    let probe = vec![0u8; 128 << 20];
    // SAFETY: locks and unlocks memory that we own, which changes no contents.
    config.memory.lock = unsafe {
        libc::mlock2(probe.as_ptr().cast(), probe.len(), libc::MLOCK_ONFAULT) == 0
            && libc::munlock(probe.as_ptr().cast(), probe.len()) == 0
    };
    config.backend = Backend::Pinned;
    config
}

fn large_model() -> Model {
    Model::new(&Qwen { table_bytes: Some(96 << 20), bf16: false, seed: 1 }.blueprint().unwrap())
}

#[test]
fn a_pinned_table_gives_the_same_rows_with_no_reads() {
    for model in [Model::qwen(false), Model::qwen(true), Model::deepseek()] {
        for (index, config) in (0..).zip(deployments(1).into_iter().step_by(2)) {
            let engine = model.engine(&pinned(config));
            for seed in 0..4 {
                check_random_gather(&model, &engine, 10 * index + seed);
            }

            let ids: Vec<u64> = (0..model.checkpoint.tables()[0].rows()).step_by(7).collect();
            let expected: Vec<u8> =
                ids.iter().flat_map(|&id| model.oracle.row(0, id, Dtype::Raw).unwrap()).collect();
            let mut rows = vec![0; expected.len()];
            engine.rows(&Rows::new(0, &ids, Dtype::Raw), &mut rows).unwrap();
            assert!(rows == expected);
            assert_eq!((engine.stats().reads, engine.info().backend), (0, Backend::Pinned));
        }
    }
}

#[test]
fn an_invalid_pinned_row_is_named() {
    let mut model = Model::deepseek();
    let last = spoil_last_row(&mut model);
    let engine = model.engine(&pinned(Config::default()));
    let error = engine.rows(&Rows::new(1, &[0, last], Dtype::Bf16), &mut [0; 1024]).unwrap_err();
    assert!(error.to_string().contains(&format!("blk.14.engram_embd.weight, row {last}:")), "{error}");
}

#[test]
fn a_fill_that_stops_halfway_leaves_nothing_behind() {
    // Otherwise malloc's spare arenas and the symbols for a backtrace would stay mapped, and look like leaks.
    if rerun_in_child(|child| child.env("MALLOC_ARENA_MAX", "1").env("RUST_BACKTRACE", "0")) {
        return;
    }
    let model = large_model();
    let config = pinned(Config::default());
    let token = CancelToken::new();
    let footprint = || ["VmRSS:", "VmSize:", "VmLck:"].map(status_mib);
    // The C library keeps the stacks of threads that have ended, so one whole fill comes before the measuring.
    let engine = model.engine(&config);
    assert_eq!(status_mib("VmLck:") >= 95, config.memory.lock);
    drop(engine);
    if !config.memory.lock {
        report_skip("this process may not lock 128 MiB, so the table is not locked");
    }

    let fail_halfway = |fault: &dyn Fn()| -> Error {
        let before = footprint();
        let mut peak = 0;
        let mut report = |done: u64, total: u64| {
            if done >= total / 2 && peak == 0 {
                peak = status_mib("VmRSS:");
                fault();
            }
        };
        let options = OpenOptions::new().progress(&mut report).cancel_on(&token);
        let error = Engine::open_with(&model.checkpoint, &config, options).unwrap_err();
        let after = footprint();
        assert!(peak >= before[0] + 40, "{peak} MiB at halfway, from {before:?}");
        assert!(
            after.iter().zip(before).all(|(&after, before)| after <= before + 2),
            "{before:?} to {after:?}"
        );
        assert_eq!(after[2], 0);
        error
    };
    assert!(fail_halfway(&|| panic!("planted")).to_string().ends_with("planted"));
    assert_eq!(fail_halfway(&|| token.cancel()).kind(), ErrorKind::Cancelled);
}

#[test]
fn a_file_that_changes_during_the_fill_is_refused() {
    let model = Model::deepseek();
    let config = pinned(Config::default());
    let config = model.adapt(&config);
    let grown = std::fs::metadata(&model.path).unwrap().len() + 1;
    let mut grow = |_, _| model.truncate(grown);
    let error =
        Engine::open_with(&model.checkpoint, &config, OpenOptions::new().progress(&mut grow)).unwrap_err();
    assert!(
        error.to_string().contains(&format!("its size changed from {} to {grown}", grown - 1)),
        "{error}"
    );
}

#[test]
fn a_read_that_fails_halfway_is_the_error() {
    let model = Model::new(&DeepSeek { table_bytes: Some(96 << 20), ..DeepSeek::small() }.blueprint());
    let config = model.adapt(&pinned(Config::default()));
    let half = 32 << 20;
    let mut cut = |_, _| model.truncate(half);
    let error =
        Engine::open_with(&model.checkpoint, &config, OpenOptions::new().progress(&mut cut)).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("was it truncated?"), "{error}");
}

#[test]
fn a_plan_that_just_fits_the_budget_opens_and_one_byte_more_is_refused() {
    let model = Model::qwen(false);
    let mut config = pinned(Config::default());
    let needed = Engine::plan(&model.checkpoint, &config).unwrap().host.iter().map(|(_, bytes)| bytes).sum();
    config.memory.host_budget = Some(needed);
    assert_eq!(model.engine(&config).info().host_bytes, needed);
    config.memory.host_budget = Some(needed - 1);
    let refusal = Engine::open(&model.checkpoint, &config).unwrap_err().to_string();
    assert!(refusal.starts_with(&format!("the plan needs {needed} bytes")), "{refusal}");
    assert!(refusal.contains("pinned tables") && refusal.ends_with(&format!("is {} bytes", needed - 1)));
    assert_eq!(Engine::plan(&model.checkpoint, &config).unwrap().refusal.unwrap().to_string(), refusal);
}

#[test]
fn tables_larger_than_the_machine_are_refused_before_any_allocation() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("model.gguf");
    DeepSeek::published().blueprint().write(&path, true, &mut |_| true).unwrap();
    let checkpoint = Checkpoint::open(path).unwrap();
    let mut config = pinned(Config::default());
    config.io.direct = understage::DirectIo::Off;
    config.io.check_download = false;
    if understage::usable_host_bytes().is_none_or(|bytes| bytes >= 180 << 30) {
        return report_skip("this machine's memory is unknown, or enough for the published tables");
    }
    let refusal = Engine::open(&checkpoint, &config).unwrap_err().to_string();
    assert!(refusal.contains("pinned tables 188.8 GiB") && refusal.contains("but 88% of the"), "{refusal}");
}
