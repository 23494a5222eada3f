//! Prefill of tokens that never repeat, against the disk's highest rate of reads.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use understage::unstable::lab::{Drive, Load};

use super::subject::{Caller, Subject};
use super::texts::Requests;
use super::{Text, Workload};

const DEPTHS: [usize; 5] = [32, 64, 128, 256, 512];
const MAX_TOKENS: usize = 32_768;

pub fn run(subject: &Subject, asked: Option<usize>, with_fio: bool) -> Result<Value> {
    let drive = &subject.drive;
    let count = asked.map_or(subject.tokens_for(1 << 16), |asked| asked.min(MAX_TOKENS));
    let sector = drive.alignment().unwrap_or(4096);
    let sizes = if sector < 4096 { vec![sector, 4096] } else { vec![sector] };
    let loads: Vec<_> =
        sizes.into_iter().flat_map(|bytes| DEPTHS.map(|depth| Load { depth, bytes })).collect();
    let rates =
        drive.survey(&loads, Duration::from_micros(count as u64 * 8).min(Duration::from_millis(100)))?;
    let (&load, _) = loads.iter().zip(rates).max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are loads");

    let tokens = subject.tokens(Text::Unique, count)?;
    let requests = Requests::of(Workload::Prefill, &tokens);
    let engine = subject.cold_engine(&subject.config)?;
    let mut caller = Caller::new(&engine, subject, requests.tokens_each())?;
    let mut ours = Duration::ZERO;
    let mut raw = Duration::ZERO;
    let mut raw_reads = 0;
    for index in 0..requests.count() {
        let took = caller.gather(&engine, &requests.get(index))?;
        let (reads, raw_took) = drive.saturate(load, took)?;
        ours += took;
        raw += raw_took;
        raw_reads += reads;
    }
    let own_loop = raw_reads as f64 / raw.as_secs_f64();
    let fio = with_fio.then(|| fio(drive, load, ours.min(Duration::from_secs(2)))).transpose()?;
    let limit = own_loop.max(fio.unwrap_or(0.0));
    let tokens = requests.count() * requests.tokens_each();
    let rows_per_second = (tokens * subject.rows_per_token()) as f64 / ours.as_secs_f64();
    Ok(json!({
        "tokens": tokens,
        "depth": load.depth,
        "read_bytes": load.bytes,
        "loop_reads_per_second": own_loop,
        "fio_reads_per_second": fio,
        "rows_per_second": rows_per_second,
        "reads_per_second": engine.stats().reads as f64 / ours.as_secs_f64(),
        "ratio": rows_per_second / limit,
    }))
}

pub fn check_fio() -> Result<()> {
    Command::new("fio").arg("--version").output().map(drop).context("--fio needs fio, which cannot be run")
}

/// fio's reads a second: the better of a run at our own loop's best depth and a run at a usual depth.
fn fio(drive: &Drive, load: Load, duration: Duration) -> Result<f64> {
    let names: Vec<_> = drive.paths().iter().map(|path| path.to_string_lossy().replace(':', "\\:")).collect();
    let mut command = Command::new("fio");
    command.args([
        "--readonly",
        "--output-format=json",
        "--ioengine=io_uring",
        "--direct=1",
        "--rw=randread",
    ]);
    command.args(["--allow_file_create=0", "--norandommap", "--randrepeat=0", "--file_service_type=random"]);
    command.args(["--time_based", "--gtod_reduce=1", "--iodepth_batch_submit=0", "--stonewall"]);
    command.args([format!("--runtime={}ms", duration.as_millis().max(50)), format!("--bs={}", load.bytes)]);
    for depth in [load.depth, if load.depth == 128 { 256 } else { 128 }] {
        command.args([format!("--name=depth{depth}"), format!("--filename={}", names.join(":"))]);
        command.args([format!("--iodepth={depth}"), format!("--iodepth_batch_complete_max={depth}")]);
    }
    let output = command.output().context("cannot run fio")?;
    ensure!(output.status.success(), "fio failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    // It may print notes before its report.
    let start = output.stdout.iter().position(|&byte| byte == b'{').unwrap_or(0);
    let report: Value =
        serde_json::from_slice(&output.stdout[start..]).context("cannot parse fio's report")?;
    let rates = super::figures::items(&report["jobs"]).iter().filter_map(|job| job["read"]["iops"].as_f64());
    rates.reduce(f64::max).context("fio's report has no reads a second")
}
