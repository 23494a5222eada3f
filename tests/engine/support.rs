use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use understage::unstable::Oracle;
use understage::unstable::synth::{Blueprint, DeepSeek, Qwen};
use understage::{
    Checkpoint, Config, DirectIo, Engine, ErrorKind, ExpertConfig, Lease, Pipeline, ReaderKind,
};

/// Long enough that reaching it means a hang.
pub const WAIT: Duration = Duration::from_secs(120);

pub const REPLICATED: &str = r#"
    queues = { prefill_batches = 4, decode_batches = 1, reads = 3 }
    thread = [
        { actors = ["hasher", "deduper", "lease-keeper", "uploader"], pin = "none" },
        { actors = ["reader"], replicas = 2 },
        { actors = ["decoder"], replicas = 3, pin = "core" },
    ]
"#;

pub struct Model {
    pub path: PathBuf,
    pub checkpoint: Checkpoint,
    pub oracle: Oracle,
    pub folder: TempDir,
}

impl Model {
    pub fn new(blueprint: &Blueprint) -> Self {
        Self::within(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), blueprint)
    }

    pub fn within(folder: TempDir, blueprint: &Blueprint) -> Self {
        let path = folder.path().join("model");
        blueprint.write(&path, false, &mut |_| true).unwrap();
        let checkpoint = Checkpoint::open(&path).unwrap();
        Self { oracle: Oracle::open(&checkpoint).unwrap(), path, checkpoint, folder }
    }

    pub fn qwen(bf16: bool) -> Self {
        Self::new(&Qwen { table_bytes: Some(4 << 20), bf16, seed: 1 }.blueprint().unwrap())
    }

    pub fn deepseek() -> Self {
        Self::new(&DeepSeek::small().blueprint())
    }

    /// Its tensors start on multiples of 32, as most GGUF files' do. So packed slots are filled from staging.
    pub fn unaligned() -> Self {
        let model = Self::new(&DeepSeek { alignment: 32, ..DeepSeek::small() }.blueprint());
        assert!(model.checkpoint.external_tensors().all(|tensor| tensor.range().start % 512 != 0));
        model
    }

    /// `config`, made to work on a file system without direct I/O too.
    pub fn adapt(&self, config: &Config) -> Config {
        let mut config = config.clone();
        if Engine::open(&self.checkpoint, &Config::default())
            .is_err_and(|error| error.kind() == ErrorKind::DirectIo)
        {
            config.io.direct = DirectIo::Off;
        }
        config
    }

    pub fn engine(&self, config: &Config) -> Engine {
        Engine::open(&self.checkpoint, &self.adapt(config)).unwrap()
    }

    pub fn assert_holds_experts(&self, layer: u32, lease: &Lease) {
        for (&id, &slot) in lease.ids().iter().zip(lease.slots()) {
            let mut served = Vec::new();
            for plane in lease.planes(slot).unwrap() {
                let start = served.len();
                served.resize(start + plane.len(), 0);
                plane.read(0, &mut served[start..]).unwrap();
            }
            let expected = self.oracle.expert(&self.checkpoint.expert_banks()[layer as usize], id).unwrap();
            assert!(served == expected, "expert {id} in slot {slot} of layer {layer}");
        }
    }

    /// Cuts the file short under a running engine.
    pub fn truncate(&self, len: u64) {
        std::fs::File::options().write(true).open(&self.path).unwrap().set_len(len).unwrap();
    }

    /// The binary, about to run `subcommand` on this model.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = binary();
        command.arg(subcommand).arg(&self.path).current_dir(self.folder.path());
        command
    }
}

pub fn binary() -> Command {
    Command::new(env!("CARGO_BIN_EXE_understage"))
}

/// Polls `condition` until it holds. `expected` names it in the failure, if it never does.
#[track_caller]
pub fn wait_until(expected: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {expected}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Says that this machine cannot run the calling test, or a part of it.
pub fn report_skip(reason: &str) {
    print_uncaptured(&format!("SKIPPED {}: {reason}", std::thread::current().name().unwrap()));
}

/// The test harness hides what `eprintln!` prints in a test that passes, but not this.
fn print_uncaptured(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Runs the calling test again in a process of its own and returns `true`, unless this is that run.
pub fn rerun_in_child(prepare: impl FnOnce(&mut Command) -> &mut Command) -> bool {
    output_of_rerun(prepare).is_some()
}

/// Like `rerun_in_child`, but returns what the child printed. In the child it returns `None`.
pub fn output_of_rerun(prepare: impl FnOnce(&mut Command) -> &mut Command) -> Option<Output> {
    const IN_CHILD: &str = "UNDERSTAGE_TEST_CHILD";
    if std::env::var_os(IN_CHILD).is_some() {
        return None;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(IN_CHILD, "1");
    let output = prepare(&mut child).output().unwrap();
    let ran = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(output.status.success() && ran, "{child:?}: {}", stderr(&output));
    for line in stderr(&output).lines() {
        if line.starts_with("SKIPPED ") {
            print_uncaptured(line);
        } else {
            eprintln!("{line}");
        }
    }
    Some(output)
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub fn write_tokens(path: &Path, tokens: &[u32]) {
    std::fs::write(path, format!("{tokens:?}")).unwrap();
}

pub fn config(pipeline: Pipeline, slots: usize) -> Config {
    let mut config = Config::default();
    config.pipeline = pipeline;
    config.experts = Some(sized_experts(slots, 16));
    config
}

/// Serves experts alone, from a memory figure.
pub fn config_from_memory(bytes: u64) -> Config {
    let mut config = Config::default();
    config.memory.total = Some(bytes);
    config.rows.enabled = false;
    config.experts = Some(ExpertConfig::default());
    config
}

pub fn with_experts(mut config: Config, change: impl FnOnce(&mut ExpertConfig)) -> Config {
    change(config.experts.as_mut().unwrap());
    config
}

/// Every topology with each reader. Batches are small, so that requests span several.
pub fn deployments(slots: usize) -> Vec<Config> {
    let pipelines =
        [Pipeline::inline(), Pipeline::fused(), Pipeline::staged(), Pipeline::from_toml(REPLICATED).unwrap()];
    let with_readers = pipelines.into_iter().flat_map(|pipeline| {
        [ReaderKind::Auto, ReaderKind::Pread].map(|reader| {
            let mut config = config(pipeline.clone(), slots);
            config.io.reader = reader;
            config.io.pread_threads = 4;
            config.io.expert_read = 8192;
            config.rows.batch_tokens = 48;
            config.rows.decode_tokens = 4;
            config
        })
    });
    with_readers.collect()
}

/// Tokens with many repeats, and with Qwen's boundary token if the vocabulary has it.
pub fn tokens(random: &mut fastrand::Rng, count: usize, vocab_size: u32) -> Vec<u32> {
    let token = |_| match random.u32(0..16) {
        0 => 248_044.min(vocab_size - 1),
        1..10 => random.u32(0..3),
        _ => random.u32(0..vocab_size),
    };
    (0..count).map(token).collect()
}

pub fn distinct_tokens(count: u32) -> Vec<u32> {
    (0..count).collect()
}

pub fn sized_experts(slots: usize, cache_mib: u64) -> ExpertConfig {
    let mut experts = ExpertConfig::default();
    experts.slots = Some(slots);
    experts.cache_mib = Some(cache_mib);
    experts
}
