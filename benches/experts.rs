//! The expert store at DeepSeek V4.1's plane sizes, against fio on the same file.
//!
//! `cargo bench --bench experts -- FOLDER [ROUNDS] [CONFIG]` writes two checkpoints of 4 GB there, and keeps them.

mod support;

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::Value;
use support::{Arguments, quantile};
use understage::unstable::synth::DeepSeek;
use understage::{
    Acquire, Checkpoint, Config, Dtype, Engine, ExpertConfig, Gather, Pipeline, Policy, Sequence, Sharing,
};

const LAYERS: u32 = 2;
const EXPERTS: u32 = 150;
const TOP_K: usize = 6;
const SLOTS: usize = 12;
const MEMORY_BYTES: u64 = 320 << 20;
const TURN: Duration = Duration::from_secs(2);
const NO_SPINNING: &str = r#"
spin_us = 0
thread = [{ actors = ["hasher", "deduper", "reader", "decoder", "uploader", "lease-keeper"] }]
"#;

struct Bench {
    path: PathBuf,
    checkpoint: Checkpoint,
    config: Config,
}

/// A run in which every expert is a miss.
struct Misses {
    /// The experts' own bytes, without alignment padding.
    bytes_per_second: f64,
    /// For each of those bytes, in the whole process.
    user_seconds_per_byte: f64,
    /// The p99 of the gathers that ran beside it, or NaN if there were none.
    rows_p99_seconds: f64,
}

fn main() -> Result<()> {
    let Some(arguments) = Arguments::parse("experts")? else { return Ok(()) };
    let open = |alignment| -> Result<Bench> {
        let path = arguments.folder.join(format!("experts-{alignment}.gguf"));
        let model = DeepSeek {
            table_bytes: Some(1 << 30),
            expert_layers: LAYERS,
            experts: EXPERTS,
            alignment,
            ..DeepSeek::published()
        };
        Ok(Bench { checkpoint: support::checkpoint(&path, &model)?, path, config: arguments.config.clone() })
    };
    let aligned = open(16384)?;
    let unaligned = open(32)?;
    ensure!(
        unaligned.checkpoint.external_tensors().all(|tensor| tensor.range().start % 512 != 0),
        "a tensor is aligned"
    );
    let no_spinning = Pipeline::from_toml(NO_SPINNING)?;
    let pooled =
        |config: &mut Config| config.experts.as_mut().expect("it has experts").sharing = Some(Sharing::Pool);

    arguments.report(|| {
        let limit = unaligned.fio_bytes_per_second()?;
        let chosen = unaligned.all_miss(from_memory)?;
        let sleeping = unaligned.all_miss(|config| {
            from_memory(config);
            config.pipeline = no_spinning.clone();
        })?;
        let beside_rows = unaligned.all_miss(|config| {
            from_memory(config);
            config.rows.enabled = true;
        })?;
        let copied_pool = unaligned.all_miss(pooled)?;
        let layer = unaligned.all_miss(|_| {})?;
        let aligned_limit = aligned.fio_bytes_per_second()?;
        let aligned_pool = aligned.all_miss(pooled)?;
        let latency = &aligned.fio("512", 1)?["clat_ns"]["percentile"]["50.000000"];
        let read_seconds = latency.as_f64().context("fio gave no latency")? / 1e9;
        Ok(vec![
            ("fio, GB/s", limit / 1e9),
            ("memory figure / fio", chosen.bytes_per_second / limit),
            ("memory figure, no spinning / fio", sleeping.bytes_per_second / limit),
            ("its user CPU time / memcpy's", sleeping.user_seconds_per_byte / memcpy_seconds_per_byte()),
            ("memory figure, beside rows / fio", beside_rows.bytes_per_second / limit),
            ("those rows' p99, ms", beside_rows.rows_p99_seconds * 1e3),
            ("packed pool, aligned file / fio", aligned_pool.bytes_per_second / aligned_limit),
            ("packed pool / fio", copied_pool.bytes_per_second / limit),
            ("packed slots for each layer / fio", layer.bytes_per_second / limit),
            ("hit / one read", aligned.all_hit()? / read_seconds),
        ])
    })
}

fn from_memory(config: &mut Config) {
    config.memory.total = Some(MEMORY_BYTES);
    config.experts.insert(ExpertConfig::default()).policy = Policy::Lru;
}

fn user_seconds() -> f64 {
    getrusage(UsageWho::RUSAGE_SELF)
        .map_or(f64::NAN, |usage| usage.user_time().num_microseconds() as f64 / 1e6)
}

/// The quickest of three copies between resident buffers of the slots' size.
fn memcpy_seconds_per_byte() -> f64 {
    let from = vec![1u8; MEMORY_BYTES as usize];
    let mut to = vec![2u8; from.len()];
    let time = |_| {
        let started = Instant::now();
        std::hint::black_box(&mut to).copy_from_slice(std::hint::black_box(&from));
        started.elapsed().as_secs_f64()
    };
    quantile((0..3).map(time).collect(), 0.0) / from.len() as f64
}

impl Bench {
    fn fio(&self, size: &str, depth: usize) -> Result<Value> {
        let job = format!(
            "--readonly --output-format=json --name=limit --ioengine=io_uring --direct=1 --rw=randread --bs={size} \
             --iodepth={depth} --randrepeat=0 --time_based --runtime={}",
            TURN.as_secs()
        );
        let file = self.path.to_string_lossy().replace(':', "\\:");
        let output = Command::new("fio")
            .args(job.split(' '))
            .args(["--filename", &file])
            // Huge pages, as the engine has, make for fewer and larger requests to the drive.
            .env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
            .output()
            .context("cannot run fio")?;
        ensure!(output.status.success(), "fio failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice::<Value>(&output.stdout)?["jobs"][0]["read"].take())
    }

    /// The best of three settings.
    fn fio_bytes_per_second(&self) -> Result<f64> {
        let rate = |size, depth| self.fio(size, depth)?["bw_bytes"].as_f64().context("fio gave no rate");
        Ok(rate("3m", 8)?.max(rate("1m", 4)?).max(rate("1m", 16)?))
    }

    /// Before `change`, it has no rows, and LRU slots for each layer.
    fn engine(&self, change: impl FnOnce(&mut Config)) -> Result<Engine> {
        let mut config = self.config.clone();
        config.rows.enabled = false;
        let experts = config.experts.insert(ExpertConfig::default());
        experts.slots = Some(SLOTS);
        experts.policy = Policy::Lru;
        change(&mut config);
        let engine = Engine::open(&self.checkpoint, &config)?;
        ensure!(engine.info().direct_io, "the folder has no direct I/O");
        Ok(engine)
    }

    /// Measures misses once every slot is full. If the engine serves rows, another thread gathers some meanwhile.
    fn all_miss(&self, change: impl FnOnce(&mut Config)) -> Result<Misses> {
        let engine = self.engine(change)?;
        let with_rows = engine.info().cache_bytes > 0;
        // Each layer goes round all its experts in strides, so that LRU never hits and no two are neighbours.
        let mut acquires = (0u32..).map(|turn| {
            let ids: [u32; TOP_K] =
                std::array::from_fn(|k| (turn / LAYERS * TOP_K as u32 + k as u32) * 37 % EXPERTS);
            engine.acquire(&Acquire::new(turn % LAYERS, &ids)).map(drop)
        });
        acquires.by_ref().take(8).collect::<Result<(), _>>()?;
        let is_over = AtomicBool::new(false);
        let before = engine.stats();
        let user_seconds_before = user_seconds();
        let started = Instant::now();
        std::thread::scope(|scope| {
            let rows = with_rows.then(|| scope.spawn(|| decode_rows(&engine, &is_over)));
            let acquired = acquires.take_while(|_| started.elapsed() < TURN).collect::<Result<(), _>>();
            let seconds = started.elapsed().as_secs_f64();
            let user_seconds = user_seconds() - user_seconds_before;
            let after = engine.stats();
            is_over.store(true, Ordering::Relaxed);
            acquired?;
            let misses = after.expert_misses - before.expert_misses;
            ensure!(misses == after.expert_requests - before.expert_requests, "some experts were hits");
            let bytes = misses as f64 * self.checkpoint.expert_banks()[0].expert_bytes() as f64;
            let waits = rows.map_or(Ok(Vec::new()), |rows| rows.join().expect("it does not panic"))?;
            Ok(Misses {
                bytes_per_second: bytes / seconds,
                user_seconds_per_byte: user_seconds / bytes,
                rows_p99_seconds: quantile(waits, 0.99),
            })
        })
    }

    /// The median seconds of an acquire and its release that find everything resident.
    fn all_hit(&self) -> Result<f64> {
        let engine = self.engine(|config| {
            config.pipeline = Pipeline::inline();
            config.experts.insert(ExpertConfig::default()).slots = Some(SLOTS);
        })?;
        let time = |turn: u32| {
            let ids: [u32; TOP_K] = std::array::from_fn(|k| (turn / LAYERS * 5 + k as u32) % SLOTS as u32);
            let started = Instant::now();
            drop(engine.acquire(&Acquire::new(turn % LAYERS, &ids))?);
            Ok(started.elapsed().as_secs_f64())
        };
        Ok(quantile((0..20_000).map(time).collect::<Result<_>>()?, 0.5))
    }
}

/// The seconds that each of a series of tokens takes, none of them cached.
fn decode_rows(engine: &Engine, is_over: &AtomicBool) -> Result<Vec<f64>> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut waits = Vec::new();
    let mut rows = vec![0; 48 * 512];
    while !is_over.load(Ordering::Relaxed) {
        let text: [u32; 4] = std::array::from_fn(|_| random.u32(..90_000));
        let started = Instant::now();
        engine.gather(&Gather::new(&[Sequence::new(&text[..3], &text[3..])], Dtype::Bf16), &mut rows)?;
        waits.push(started.elapsed().as_secs_f64());
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(waits)
}
