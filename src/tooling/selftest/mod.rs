//! Acts as an application that embeds the engine, and checks every path that it can take against the oracle.

mod experts;
mod gates;
mod replays;
mod rig;
mod rows;
mod stand_in;
mod streams;
mod timings;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};
use rig::Rig;
use serde::Serialize;

use crate::Device;
use crate::error::panic_message;
use crate::time::{Countdown, SystemClock};

/// A check that takes longer has hung.
const CHECK_TIMEOUT: Duration = Duration::from_secs(90);

/// One check. If it passes, it returns a few words on what it saw.
type CheckFn = fn(&Rig) -> Result<String>;

const ON_ANY_DEVICE: [(&str, CheckFn); 6] = [
    ("codecs", rows::codecs),
    ("gathers", rows::gathers),
    ("row cache", rows::cache),
    ("pinned backend", rows::pinned),
    ("failed requests", rows::failures),
    ("experts", experts::acquires),
];

const ON_A_GPU: [(&str, CheckFn); 15] = [
    ("host cache", experts::host_cache),
    ("streams", streams::ordering),
    ("work during a capture", streams::capture),
    ("slow consumer", experts::slow_consumer),
    ("piecewise capture", experts::piecewise),
    ("graph replays", gates::replays),
    ("gate on a pinned table", gates::pinned),
    ("two gates in a graph", gates::two_tables),
    ("late tokens", gates::late_tokens),
    ("run-ahead", gates::run_ahead),
    ("watchdog", gates::watchdog),
    ("gate timeout", gates::timeout),
    ("fill before launch", gates::fill_before_launch),
    ("shutdown under a graph", gates::shutdown),
    ("flat device memory", streams::flat_memory),
];

/// How to run the self-test.
#[derive(Debug, Clone)]
pub struct Options {
    /// Where the bytes go.
    pub device: Device,
    /// An empty folder for its checkpoints.
    pub folder: PathBuf,
    /// Fewer rounds and smaller files.
    pub quick: bool,
}

/// One check's verdict.
#[derive(Debug, Serialize)]
pub struct Check {
    /// What was checked.
    pub name: &'static str,
    /// Whether all was as expected.
    pub passed: bool,
    /// How long it took.
    pub seconds: f64,
    /// What it saw, or what was wrong.
    pub detail: String,
}

/// A median, or a ratio of rates.
#[derive(Debug, Serialize)]
pub struct Timing {
    /// What was measured.
    pub name: &'static str,
    /// `us`, where less is better, or `ratio`, where more is.
    pub unit: &'static str,
    /// `None` if this machine gave no sample.
    pub value: Option<f64>,
    /// The target on an H100 or H200. A run without a GPU has none.
    pub target: Option<f64>,
    /// Whether the value is within the target, if there are both.
    pub met: Option<bool>,
}

/// What the self-test found.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The GPU and its driver.
    pub gpu: Option<String>,
    /// The checks that ran, first to last.
    pub checks: Vec<Check>,
    /// For information only: a missed target does not fail the self-test.
    pub timings: Vec<Timing>,
    /// Fallbacks that this machine forced.
    pub warnings: Vec<String>,
}

/// What the thread that runs the checks tells the one that watches it.
enum Progress {
    Began(&'static str),
    Checked(Check),
    /// The report's `checks` are empty, because each has already been sent.
    Ended(Result<Report>),
}

/// Runs the checks on a thread of their own, so that one that hangs can be reported. That thread is then
/// left behind.
///
/// `watch` is called with each verdict, and with `None` at intervals while a check runs. If it returns an
/// error, the run ends.
pub fn run(options: &Options, watch: &mut dyn FnMut(Option<&Check>) -> Result<()>) -> Result<Report> {
    let (sender, progress) = bounded(0);
    let options = options.clone();
    std::thread::Builder::new().name("us-selftest".into()).spawn(move || {
        let report = run_checks(&options, &sender);
        // This fails only if `run` has already returned.
        let _ = sender.send(Progress::Ended(report));
    })?;
    follow(&progress, CHECK_TIMEOUT, watch)
}

/// Collects the verdicts, until the run ends or one check has taken `timeout`.
fn follow(
    progress: &Receiver<Progress>,
    timeout: Duration,
    watch: &mut dyn FnMut(Option<&Check>) -> Result<()>,
) -> Result<Report> {
    let mut checks = Vec::new();
    let mut current = "set-up";
    let mut started = Instant::now();
    let mut countdown = Countdown::new(&SystemClock, timeout);
    loop {
        let max_wait = countdown.next_wait();
        match progress.recv_timeout(max_wait.unwrap_or_default()) {
            Ok(Progress::Began(name)) => {
                current = name;
                started = Instant::now();
                countdown = Countdown::new(&SystemClock, timeout);
            }
            Ok(Progress::Checked(check)) => {
                watch(Some(&check))?;
                checks.push(check);
            }
            Ok(Progress::Ended(report)) => return Ok(Report { checks, ..report? }),
            Err(RecvTimeoutError::Timeout) if max_wait.is_some() => watch(None)?,
            Err(RecvTimeoutError::Timeout) => {
                let hang = anyhow!("it did not end within {timeout:?}, so the rest was not run");
                checks.push(verdict(current, started, Err(hang)));
                watch(checks.last())?;
                return Ok(Report { checks, ..Report::default() });
            }
            Err(RecvTimeoutError::Disconnected) => return Err(anyhow!("{current} ended unexpectedly")),
        }
    }
}

fn run_checks(options: &Options, progress: &Sender<Progress>) -> Result<Report> {
    let rig = Rig::new(options)?;
    let gpu = rig.app.as_ref().map(|app| app.describe()).transpose()?;
    let tell = |item| progress.send(item).ok().context("the self-test was stopped");
    let attempt = |name, check: &mut dyn FnMut() -> Result<String>| {
        tell(Progress::Began(name))?;
        let started = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(check))
            .unwrap_or_else(|panic| Err(anyhow!("it panicked: {}", panic_message(&*panic))));
        let outcome = outcome.and_then(|detail| {
            let is_current = rig.app.as_ref().map_or(Ok(true), |app| app.is_current())?;
            ensure!(is_current, "the thread's current context was changed");
            Ok(detail)
        });
        tell(Progress::Checked(verdict(name, started, outcome)))
    };
    let gpu_checks: &[_] = if gpu.is_some() { &ON_A_GPU } else { &[] };
    for (name, check) in ON_ANY_DEVICE.iter().chain(gpu_checks) {
        attempt(name, &mut || check(&rig))?;
    }
    let mut timings = Vec::new();
    attempt("timed runs", &mut || timings::measure(&rig, &mut timings))?;
    Ok(Report { gpu, checks: Vec::new(), timings, warnings: rig.warnings.take() })
}

fn verdict(name: &'static str, started: Instant, outcome: Result<String>) -> Check {
    let passed = outcome.is_ok();
    let seconds = started.elapsed().as_secs_f64();
    Check { name, passed, seconds, detail: outcome.unwrap_or_else(|error| format!("{error:#}")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_that_hangs_fails_and_ends_the_run() {
        let (sender, progress) = bounded(3);
        sender.send(Progress::Began("first")).unwrap();
        sender.send(Progress::Checked(verdict("first", Instant::now(), Ok(String::new())))).unwrap();
        sender.send(Progress::Began("second")).unwrap();
        let mut shown = Vec::new();
        let mut watch = |check: Option<&Check>| {
            shown.extend(check.map(|check| (check.name, check.passed)));
            Ok(())
        };
        let report = follow(&progress, Duration::from_millis(1), &mut watch).unwrap();
        assert_eq!(shown, [("first", true), ("second", false)]);
        assert_eq!(report.checks[1].detail, "it did not end within 1ms, so the rest was not run");
    }
}
