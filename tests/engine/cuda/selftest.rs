//! `understage selftest`, on the host and against the fake driver.

use std::process::Command;

use serde_json::Value;

use super::FAKE_DRIVER;
use crate::support::{binary, stderr};

/// The exit status and the standard output. It must leave nothing behind.
fn selftest(prepare: impl FnOnce(&mut Command) -> &mut Command) -> (Option<i32>, String) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let output =
        prepare(binary().args(["selftest", "--quick", "--dir"]).arg(folder.path())).output().unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0, "{}", stderr(&output));
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

fn on_fake(command: &mut Command) -> &mut Command {
    command.args(["--device", "cuda", "--json"]).env("LD_LIBRARY_PATH", &*FAKE_DRIVER)
}

#[test]
fn it_passes_on_the_host() {
    let (status, text) = selftest(|command| command);
    assert!(status == Some(0) && text.contains("7 of 7 checks passed on host"), "{text}");
    assert!(text.starts_with("pass  codecs") && text.contains("2,048 cached tokens"), "{text}");
}

#[test]
fn it_passes_against_the_fake_driver() {
    let (status, text) = selftest(on_fake);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(status == Some(0) && report["passed"] == true, "{report:#}");
    assert_eq!(report["checks"].as_array().unwrap().len(), 22);
    let targets: Vec<_> =
        report["timings"].as_array().unwrap().iter().map(|timing| &timing["target"]).collect();
    assert_eq!(targets, [20.0, 25.0, 25.0, 1000.0, 0.9]);
    assert!(!text.contains("cannot wait for a gate"), "{report:#}");
}

#[test]
fn it_passes_where_graph_launches_block() {
    let (status, text) = selftest(|command| on_fake(command).env("FAKE_CUDA_SLOW_LAUNCH", "1"));
    assert_eq!(status, Some(0), "{text}");
}

#[test]
fn it_passes_where_a_device_takes_one_context() {
    let (status, text) = selftest(|command| on_fake(command).env("FAKE_CUDA_EXCLUSIVE", "1"));
    assert_eq!(status, Some(0), "{text}");
}

#[test]
fn it_passes_on_an_integrated_gpu_whose_page_cache_grows() {
    let variables = [("FAKE_CUDA_INTEGRATED", "1"), ("FAKE_CUDA_FULL_PAGE_CACHE", "1")];
    let (status, text) = selftest(|command| on_fake(command).envs(variables));
    assert_eq!(status, Some(0), "{text}");
}

#[test]
fn it_fails_where_streams_do_not_wait() {
    let (status, text) = selftest(|command| on_fake(command).env("FAKE_CUDA_LOSE_WAITS", "1"));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(status == Some(1) && report["passed"] == false, "{report:#}");
    // Whether other checks notice too depends on which stream happens to run first.
    let streams = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == "streams");
    assert_eq!(streams.unwrap()["passed"], false, "{report:#}");
    assert!(streams.unwrap().to_string().contains("tokens on a stream"), "{report:#}");
    assert_eq!(report["checks"].as_array().unwrap().len(), 22, "a check hung: {report:#}");
}
