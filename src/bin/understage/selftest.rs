//! `understage selftest`: every path against the oracle, on this machine.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use understage::Device;
use understage::unstable::selftest::{self, Check, Options, Timing};

use crate::output::scratch_folder;
use crate::terminal;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the bytes go: host, cuda or cuda:N
    #[arg(long, default_value = "host")]
    device: Device,
    /// Where to put the checkpoints, up to 220 MB in all, while it runs [default: the temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Run every check with a tenth of the rounds, as under a sanitizer
    #[arg(long)]
    quick: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(&Arguments { device, ref dir, quick, json }: &Arguments) -> Result<()> {
    terminal::defer_interrupts()?;
    let started = Instant::now();
    let folder = scratch_folder(dir.as_deref(), "understage-selftest-")?;
    let report = selftest::run(&Options { device, folder: folder.path().into(), quick }, &mut |check| {
        terminal::check_interrupt()?;
        match check {
            Some(check) if !json => print_check(check),
            _ => Ok(()),
        }
    })?;
    for warning in &report.warnings {
        terminal::complain("warning", warning);
    }

    let failed = report.checks.iter().filter(|check| !check.passed).count();
    let all = report.checks.len();
    let seconds = started.elapsed().as_secs_f64();
    if json {
        terminal::print(json!({
            "device": device.to_string(), "gpu": report.gpu, "passed": failed == 0, "seconds": seconds,
            "checks": report.checks, "timings": report.timings, "warnings": report.warnings,
        }))?;
    } else {
        terminal::print("")?;
        report.timings.iter().try_for_each(print_timing)?;
        let gpu = report.gpu.map(|gpu| format!(" ({gpu})")).unwrap_or_default();
        terminal::print(format_args!(
            "\n{} of {all} checks passed on {device}{gpu} in {seconds:.1} s.",
            all - failed
        ))?;
    }
    ensure!(failed == 0, "{failed} of {all} checks failed");
    Ok(())
}

fn print_check(Check { name, passed, seconds, detail }: &Check) -> Result<()> {
    terminal::print(format_args!(
        "{}  {name:24}{seconds:5.1} s  {detail}",
        if *passed { "pass" } else { "FAIL" }
    ))
}

fn print_timing(&Timing { name, unit, value, target, met }: &Timing) -> Result<()> {
    let show =
        |value: f64| if unit == "ratio" { format!("{value:.2}") } else { format!("{value:.1} {unit}") };
    let verdict = met.map_or("", |met| if met { ": met" } else { ": missed" });
    let target =
        target.map(|target| format!("  target on an H100 {}{verdict}", show(target))).unwrap_or_default();
    terminal::print(format_args!("{name:32}{:>14}{target}", value.map_or("not measured".into(), show)))
}
