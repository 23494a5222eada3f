//! The real CUDA code against the fake driver in tests/fake_cuda. Each test runs again in a child
//! process that loads it. With UNDERSTAGE_TEST_GPU=1, those that can use the real driver do.

mod application;
mod fake;
mod faults;
mod fork;
mod gates;
mod machines;
mod releases;
mod selftest;
mod stalled_stream;
mod timeouts;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use understage::{Acquire, Config, Device, Dtype, Engine, ErrorKind, Pipeline, Rows};

use crate::experts::check_random_acquires;
use crate::pinned::pinned;
use crate::queue::close_while_busy;
use crate::rows::{check_random_gather, spoil_last_row};
use crate::support::{Model, WAIT, config, deployments, rerun_in_child, stderr, with_experts, write_tokens};

static FAKE_DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("fake-cuda");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fake_cuda/build");
    assert!(Command::new(script).arg(&folder).status().unwrap().success());
    folder
});

fn rerun_with_fake(variables: &[(&str, &str)]) -> bool {
    rerun_in_child(|child| child.env("LD_LIBRARY_PATH", &*FAKE_DRIVER).envs(variables.iter().copied()))
}

fn rerun_unless_on_gpu() -> bool {
    std::env::var_os("UNDERSTAGE_TEST_GPU").is_none() && rerun_with_fake(&[])
}

fn on_cuda(mut config: Config) -> Config {
    config.device = Device::Cuda(0);
    config
}

#[test]
fn rows_and_experts_match_the_oracle() {
    if rerun_unless_on_gpu() {
        return;
    }
    for model in [Model::qwen(false), Model::qwen(true), Model::deepseek()] {
        for (index, config) in (0..).zip(deployments(24)) {
            let engine = model.engine(&on_cuda(config));
            assert_eq!(engine.buffer(1).unwrap().cuda_device(), Some(0));
            std::thread::scope(|scope| {
                if !model.checkpoint.expert_banks().is_empty() {
                    scope.spawn(|| check_random_acquires(&model, &engine, index));
                }
                scope.spawn(|| {
                    for seed in 0..4 {
                        check_random_gather(&model, &engine, 100 * index + seed);
                    }
                });
                for seed in 4..8 {
                    check_random_gather(&model, &engine, 100 * index + seed);
                }
            });
        }
    }
}

#[test]
fn the_gpu_gathers_straight_from_a_pinned_table() {
    if rerun_unless_on_gpu() {
        return;
    }
    for model in [Model::qwen(false), Model::deepseek()] {
        let engine = model.engine(&on_cuda(pinned(Config::default())));
        for seed in 0..12 {
            check_random_gather(&model, &engine, seed);
        }
        assert_eq!(engine.stats().reads, 0);
    }
}

#[test]
fn the_host_cache_saves_reads_behind_device_slots() {
    if rerun_unless_on_gpu() {
        return;
    }
    let model = Model::deepseek();
    let cached = with_experts(config(Pipeline::fused(), 4), |experts| experts.host_cache_mib = 2);
    assert_eq!(Engine::open(&model.checkpoint, &cached).unwrap_err().kind(), ErrorKind::Config);
    let engine = model.engine(&on_cuda(cached));
    for first in (0..32).step_by(4).cycle().take(24) {
        let ids: Vec<u32> = (first..first + 4).collect();
        model.assert_holds_experts(0, &engine.acquire(&Acquire::new(0, &ids)).unwrap());
    }
    let stats = engine.stats();
    assert_eq!((stats.expert_misses, stats.experts_read, stats.expert_staging_hits), (96, 32, 64));
}

#[test]
fn all_65536_engram_pairs_match_the_host() {
    if rerun_unless_on_gpu() {
        return;
    }
    use std::os::unix::fs::FileExt;
    let mut model = Model::deepseek();
    // One row for each scale, at the end of the file, with zeros in place of the refused codes.
    let finite = |scale: u8, code: u8| {
        code & 0x7F != 0x7F && i32::from(code & 0x7F) < 120 - 8 * (i32::from(scale) - 247)
    };
    let row = |scale| (0..=255).map(move |code| if finite(scale, code) { code } else { 0 }).chain([scale; 8]);
    let rows: Vec<u8> = (0..255).flat_map(row).collect();
    let file = std::fs::File::options().write(true).open(&model.path).unwrap();
    file.write_all_at(&rows, file.metadata().unwrap().len() - rows.len() as u64).unwrap();
    model.checkpoint = understage::Checkpoint::open(&model.path).unwrap();

    let engine = model.engine(&on_cuda(Config::default()));
    let end = model.checkpoint.tables()[1].rows();
    let ids: Vec<u64> = (end - 255..end).collect();
    let expected: Vec<u8> =
        ids.iter().flat_map(|&id| model.oracle.row(1, id, Dtype::Bf16).unwrap()).collect();
    let ticket =
        engine.submit_rows(&Rows::new(1, &ids, Dtype::Bf16), engine.buffer(expected.len()).unwrap()).unwrap();
    assert!(engine.wait_for(ticket, WAIT).unwrap().buffer.unwrap().into_vec().unwrap() == expected);
}

#[test]
fn an_invalid_row_is_caught_before_the_upload() {
    if rerun_unless_on_gpu() {
        return;
    }
    let mut model = Model::deepseek();
    let ids = [0, spoil_last_row(&mut model)];
    let engine = model.engine(&on_cuda(Config::default()));
    let rows = Rows::new(1, &ids, Dtype::Bf16);
    let completion =
        engine.wait_for(engine.submit_rows(&rows, engine.buffer(1024).unwrap()).unwrap(), WAIT).unwrap();
    assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::InvalidRow);
    let rejected =
        model.engine(&Config::default()).submit_rows(&rows, completion.buffer.unwrap()).unwrap_err();
    assert_eq!(rejected.to_string(), "the destination is on cuda:0, but the engine is on host");
    assert_eq!(rejected.buffer.into_vec().unwrap(), [0; 1024]);
}

#[test]
fn closing_destroys_events_then_memory_then_streams() {
    let log = tempfile::NamedTempFile::new().unwrap();
    if !rerun_with_fake(&[("FAKE_CUDA_LOG", log.path().to_str().unwrap())]) {
        let model = Model::deepseek();
        for (micros, config) in (0..).step_by(700).zip(deployments(24)) {
            close_while_busy(model.engine(&on_cuda(config)), Duration::from_micros(micros));
        }
        return;
    }
    let log = std::fs::read_to_string(log).unwrap().replace("page-locked", "memory");
    let engines: Vec<&str> = log.split_terminator("context\n").collect();
    assert_eq!(engines.len(), 8);
    for engine in engines {
        let mut kinds: Vec<&str> = engine.lines().collect();
        kinds.dedup();
        // The application may have taken and dropped a buffer of its own before it closed.
        assert_eq!(
            kinds.strip_prefix(&["memory"]).unwrap_or(&kinds),
            ["event", "memory", "stream", "module"]
        );
    }
}

#[test]
fn a_missing_driver_or_device_is_a_clear_error() {
    let model = Model::qwen(false);
    write_tokens(&model.folder.path().join("tokens"), &[1]);
    let mut command = model.command("gather");
    command.args(["--tokens", "tokens", "--device", "cuda:99"]);
    let bare = command.output().unwrap();
    assert_eq!(bare.status.code(), Some(1));
    assert!(
        ["needs the NVIDIA driver", "driver reports", "cuInit"]
            .iter()
            .any(|text| stderr(&bare).contains(text))
    );
    let faked = command.env("LD_LIBRARY_PATH", &*FAKE_DRIVER).output().unwrap();
    assert!(stderr(&faked).contains("device is \"cuda:99\", but the driver reports 1 devices"));
}
