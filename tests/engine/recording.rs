//! `experts.record` writes the routing as a trace, which the command reads back.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use understage::unstable::synth::DeepSeek;
use understage::{Acquire, Config, Engine, ErrorKind};

use crate::support::{Model, config_from_memory, stderr, with_experts};

/// Version 1, which every later release must read.
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/recorded-trace-1.jsonl");

fn model() -> Model {
    Model::new(&DeepSeek { top_k: 2, ..DeepSeek::small() }.blueprint())
}

fn recording_to(path: &Path) -> Config {
    with_experts(config_from_memory(3 << 20), |experts| experts.record = Some(path.to_owned()))
}

#[test]
fn it_has_a_line_for_each_token_however_the_layers_were_asked_for() {
    let model = model();
    let path = model.folder.path().join("trace.jsonl");
    // The second engine replaces the first one's trace.
    for _ in 0..2 {
        let engine = model.engine(&recording_to(&path));
        // A prefill whose last layer is computed for one token only.
        engine.waves(&Acquire::new(0, &[1, 2, 2, 3, 3, 1])).unwrap().for_each(drop);
        engine.look_ahead(&Acquire::new(1, &[20])).unwrap();
        engine.acquire(&Acquire::new(1, &[7, 8])).unwrap();
        engine.acquire(&Acquire::new(0, &[4, 5, Acquire::NONE, Acquire::NONE])).unwrap();
        engine.acquire(&Acquire::new(1, &[9, 7])).unwrap();
        engine.acquire(&Acquire::new(0, &[6])).unwrap();
        drop(engine);
        assert_eq!(fs::read_to_string(&path).unwrap(), fs::read_to_string(SAMPLE).unwrap());
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    }
}

#[test]
fn no_other_file_is_overwritten() {
    let model = model();
    let refusal = Engine::open(&model.checkpoint, &model.adapt(&recording_to(&model.path))).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Config && refusal.to_string().contains("is not a recorded trace"));
    model.checkpoint.verify().unwrap();
    let nowhere = model.folder.path().join("absent/trace.jsonl");
    let refusal = Engine::open(&model.checkpoint, &model.adapt(&recording_to(&nowhere))).unwrap_err();
    assert_eq!((refusal.kind(), refusal.path()), (ErrorKind::Io, Some(&*nowhere)));
}

#[test]
fn the_sample_is_replayed_and_a_later_version_is_refused() {
    let model = model();
    let replay = |trace: &Path| {
        let config = model.folder.path().join("config.toml");
        fs::write(&config, "memory = '3 MiB'\nio.direct = 'off'").unwrap();
        model
            .command("replay")
            .arg("--json")
            .arg("--config")
            .arg(config)
            .arg("--trace")
            .arg(trace)
            .output()
            .unwrap()
    };
    let figures: serde_json::Value = serde_json::from_slice(&replay(Path::new(SAMPLE)).stdout).unwrap();
    assert_eq!((&figures["requests"], &figures["misses"]), (&13.into(), &9.into()));

    let later = model.folder.path().join("later.jsonl");
    fs::write(&later, fs::read_to_string(SAMPLE).unwrap().replace("\"version\":1", "\"version\":2")).unwrap();
    assert!(stderr(&replay(&later)).contains("it has version 2, expected 1"));
}
