use std::path::Path;

use understage::unstable::synth::DeepSeek;
use understage::{Checkpoint, Config, Engine, ErrorKind, Pipeline};

use crate::support::Model;

fn shipped(folder: &str) -> impl Iterator<Item = std::path::PathBuf> {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path())
}

#[test]
fn shipped_files_load_and_match_the_built_in_defaults() {
    for path in shipped("pipelines") {
        assert_eq!(Pipeline::load(&path).unwrap(), Pipeline::load(path.file_stem().unwrap()).unwrap());
    }
    for path in shipped("configs") {
        assert_eq!(Config::load(&path).unwrap() == Config::default(), path.ends_with("default.toml"));
    }
}

#[test]
fn the_deepseek_deployment_fits_the_published_sizes() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("published.gguf");
    DeepSeek::published().blueprint().write(&path, true, &mut |_| true).unwrap();
    let checkpoint = Checkpoint::open(path).unwrap();
    assert_eq!(
        checkpoint.tables().iter().map(|table| table.rows()).collect::<Vec<_>>(),
        [384_006_168, 384_016_682]
    );
    assert_eq!(checkpoint.expert_banks().iter().map(|bank| bank.expert_bytes()).sum::<usize>(), 398_131_200);

    let mut config =
        Config::load(shipped("configs").find(|path| path.ends_with("deepseek-cuda.toml")).unwrap()).unwrap();
    config.device = understage::Device::Cuda(99);
    config.io.direct = understage::DirectIo::Off;
    config.io.check_download = false;
    // The device is opened only once the plan has been checked against the budgets.
    assert_eq!(Engine::open(&checkpoint, &config).unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn a_bad_pipeline_names_the_line_and_the_fix() {
    let rest =
        "[[thread]]\nactors = [\"hasher\", \"deduper\", \"decoder\", \"uploader\", \"lease-keeper\"]\n";
    for (text, expected) in [
        (
            format!("{rest}replica = 2"),
            "line 3: unknown field `replica`, expected one of `actors`, `replicas`, `pin`",
        ),
        (rest.to_owned(), "line 2: no thread runs reader; add \"reader\""),
        (
            format!("{rest}[[thread]]\nactors = [\"reader\", \"hasher\"]"),
            "line 4: hasher is placed twice; list it once",
        ),
        (format!("{rest}replicas = 2"), "line 3: only readers and decoders can be replicated; move hasher"),
        (
            format!("{rest}[[thread]]\nactors = [\"raeder\"]"),
            "line 4: unknown variant `raeder`, expected one of",
        ),
        (format!("driver = \"caller\"\n{rest}"), "line 2: driver = \"caller\" has no threads; remove"),
        (
            "driver = \"caller\"\n[queues]\n\nreads = 0".to_owned(),
            "line 4: queues.reads is 0; set it between 1 and 4096",
        ),
    ] {
        let message = Pipeline::from_toml(&text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_bad_setting_names_the_line_and_the_fix() {
    for (text, expected) in [
        ("[io]\nreeder = \"pread\"", "line 2: unknown field `reeder`, expected one of `reader`"),
        ("\ndevice = \"gpu\"", "line 2: unknown device `gpu`, expected `host`, `cuda` or `cuda:N`"),
        ("[experts]\nslots = 0\ncache_mib = 1", "line 2: experts.slots is 0; set it between 1 and"),
        ("[io]\nexpert_read = \"big\"", "line 2: expected a number of bytes, or a size such as \"16 KiB\""),
        ("[rows]\nbatch_tokens = 4096", "line 2: rows.batch_tokens is 4096; set it between 1 and 2048"),
        (
            "\npipeline = \"fuzed\"",
            "line 2: pipeline fuzed does not exist; name a TOML file, or inline, fused or staged",
        ),
    ] {
        let message = Config::from_toml(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn sizes_may_have_units() {
    for size in ["4294967296", "\"4GiB\"", "\"4 GiB\""] {
        let config = Config::from_toml(&format!("\u{feff}[memory]\r\nhost_budget = {size}\r\n")).unwrap();
        assert_eq!(config.memory.host_budget, Some(4 << 30));
    }
}

#[test]
fn a_plan_over_budget_is_refused_with_its_numbers() {
    let model = Model::qwen(false);
    let mut config = Config::default();
    let info = model.engine(&config).info().clone();
    let needed = info.host_bytes - info.cache_bytes;
    // The default cache shrinks to fit the budget.
    config.memory.host_budget = Some(needed + (1 << 20));
    assert_eq!((info.cache_bytes, model.engine(&config).info().cache_bytes), (256 << 20, 1 << 20));
    config.memory.host_budget = Some(needed);
    model.engine(&config);
    config.memory.host_budget = Some(needed - 1);
    let message = Engine::open(&model.checkpoint, &config).unwrap_err().to_string();
    assert!(
        message.starts_with(&format!("the plan needs {needed} bytes of host memory (row staging")),
        "{message}"
    );
    assert!(message.ends_with(&format!("but memory.host_budget is {} bytes", needed - 1)), "{message}");
}
