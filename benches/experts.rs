//! The expert store at DeepSeek V4.1's plane sizes, against fio on the same file.
//!
//! `cargo bench --bench experts -- FOLDER [ROUNDS] [CONFIG]` writes a 4 GB checkpoint there, and keeps it.
//! The sides take turns, because a drive's speed drifts more than they differ.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use understage::unstable::synth::DeepSeek;
use understage::{
    Acquire, Checkpoint, Config, Dtype, Engine, ExpertConfig, Gather, Pipeline, Policy, Sequence, Sharing,
};

const LAYERS: u32 = 2;
const EXPERTS: u32 = 150;
const TOP_K: usize = 6;
const SLOTS: usize = 12;
const TURN: Duration = Duration::from_secs(2);

struct Bench<'a> {
    path: &'a Path,
    checkpoint: Checkpoint,
    config: Config,
}

/// A run in which every expert is a miss.
struct Misses {
    /// The experts' own bytes, without alignment padding.
    bytes_per_second: f64,
    /// The p99 of the gathers that ran beside it, or NaN if there were none.
    rows_p99_seconds: f64,
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let Some(folder) = arguments.first().map(Path::new) else {
        println!("experts: skipped; give a folder on the drive to measure");
        return Ok(());
    };
    let rounds = arguments.get(1).map_or(Ok(5), |rounds| rounds.parse()).context("ROUNDS is a number")?;
    let config = arguments.get(2).map(Config::load).transpose()?.unwrap_or_default();
    let path = &folder.join("experts.gguf");
    if !path.exists() {
        let model = DeepSeek {
            table_bytes: Some(1 << 30),
            expert_layers: LAYERS,
            experts: EXPERTS,
            ..DeepSeek::published()
        };
        let partial = path.with_extension("partial");
        std::fs::create_dir_all(folder)?;
        let _ = std::fs::remove_file(&partial);
        model.blueprint().write(&partial, false, &mut |_| true)?;
        std::fs::rename(partial, path)?;
    }
    let bench = Bench { path, checkpoint: Checkpoint::open(path)?, config };

    println!("round  fio GB/s  layer/fio  pool/fio  rows p99 ms  with rows/fio  one read us  hit/read");
    let mut table = Vec::new();
    for round in 1..=rounds {
        let rate = |size, depth| bench.fio(size, depth)?["bw_bytes"].as_f64().context("fio gave no rate");
        let limit = rate("3m", 8)?.max(rate("1m", 4)?).max(rate("1m", 16)?);
        let layer = bench.all_miss(Sharing::Layer, false)?;
        let pool = bench.all_miss(Sharing::Pool, false)?;
        let beside_rows = bench.all_miss(Sharing::Pool, true)?;
        let read = bench.fio("512", 1)?["clat_ns"]["percentile"]["50.000000"]
            .as_f64()
            .context("fio gave no latency")?;
        let row = [
            limit / 1e9,
            layer.bytes_per_second / limit,
            pool.bytes_per_second / limit,
            beside_rows.rows_p99_seconds * 1e3,
            beside_rows.bytes_per_second / limit,
            read / 1e3,
            bench.all_hit()? * 1e9 / read,
        ];
        print_row(&round.to_string(), row);
        table.push(row);
    }
    print_row(
        "median",
        std::array::from_fn(|column| quantile(table.iter().map(|row| row[column]).collect(), 0.5)),
    );
    Ok(())
}

fn print_row(name: &str, row: [f64; 7]) {
    let cells = row.iter().zip([9, 11, 10, 13, 15, 13, 10]).map(|(value, width)| format!("{value:width$.2}"));
    println!("{name:<6}{}", cells.collect::<String>());
}

fn quantile(mut values: Vec<f64>, fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * fraction) as usize).copied().unwrap_or(f64::NAN)
}

impl Bench<'_> {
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

    fn engine(&self, change: impl FnOnce(&mut Config, &mut ExpertConfig)) -> Result<Engine> {
        let mut config = self.config.clone();
        let mut experts = ExpertConfig::new(SLOTS, 512);
        change(&mut config, &mut experts);
        config.experts = Some(experts);
        let engine = Engine::open(&self.checkpoint, &config)?;
        ensure!(engine.info().direct_io, "the folder has no direct I/O");
        Ok(engine)
    }

    /// Measures misses once every slot is full. With `with_rows`, another thread gathers rows meanwhile.
    fn all_miss(&self, sharing: Sharing, with_rows: bool) -> Result<Misses> {
        let engine = self.engine(|config, experts| {
            config.rows.enabled = with_rows;
            experts.sharing = sharing;
            experts.policy = Policy::Lru;
        })?;
        // Each layer goes round all its experts in strides, so that LRU never hits and no two are neighbours.
        let mut acquires = (0u32..).map(|turn| {
            let ids: [u32; TOP_K] =
                std::array::from_fn(|k| (turn / LAYERS * TOP_K as u32 + k as u32) * 37 % EXPERTS);
            engine.acquire(&Acquire::new(turn % LAYERS, &ids)).map(drop)
        });
        acquires.by_ref().take(8).collect::<Result<(), _>>()?;
        let is_over = AtomicBool::new(false);
        let before = engine.stats();
        let started = Instant::now();
        std::thread::scope(|scope| {
            let rows = with_rows.then(|| scope.spawn(|| decode_rows(&engine, &is_over)));
            let acquired = acquires.take_while(|_| started.elapsed() < TURN).collect::<Result<(), _>>();
            let seconds = started.elapsed().as_secs_f64();
            let after = engine.stats();
            is_over.store(true, Ordering::Relaxed);
            acquired?;
            let misses = after.expert_misses - before.expert_misses;
            ensure!(misses == after.expert_requests - before.expert_requests, "some experts were hits");
            let bytes = misses as f64 * self.checkpoint.expert_banks()[0].expert_bytes() as f64;
            let waits = rows.map_or(Ok(Vec::new()), |rows| rows.join().expect("it does not panic"))?;
            Ok(Misses { bytes_per_second: bytes / seconds, rows_p99_seconds: quantile(waits, 0.99) })
        })
    }

    /// The median seconds of an acquire and its release that find everything resident.
    fn all_hit(&self) -> Result<f64> {
        let engine = self.engine(|config, _| {
            config.pipeline = Pipeline::inline();
            config.rows.enabled = false;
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
