//! Plays a host engine, and checks every path that it can take against the oracle.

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
use crossbeam::channel::{RecvTimeoutError, Sender, bounded};
use rig::Rig;
use serde::Serialize;

use crate::Device;
use crate::error::panic_message;

/// A check that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(90);
const STOP_POLL: Duration = Duration::from_millis(100);

/// It returns what it has seen, in a few words.
type Trial = fn(&Rig) -> Result<String>;

const ON_ANY_DEVICE: [(&str, Trial); 6] = [
    ("codecs", rows::codecs),
    ("gathers", rows::gathers),
    ("row cache", rows::cache),
    ("pinned backend", rows::pinned),
    ("failed requests", rows::failures),
    ("experts", experts::acquires),
];

const ON_A_GPU: [(&str, Trial); 15] = [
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

/// How to run it.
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
    /// For an H100 or H200. The host has none.
    pub target: Option<f64>,
    /// Whether the value is within the target, if there are both.
    pub met: Option<bool>,
}

/// What it has found.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The GPU and its driver.
    pub gpu: Option<String>,
    /// Those that ran, in order.
    pub checks: Vec<Check>,
    /// They decide nothing.
    pub timings: Vec<Timing>,
    /// Fallbacks that this machine forced.
    pub warnings: Vec<String>,
}

enum News {
    Began(&'static str),
    Checked(Check),
    /// All but the checks.
    Ended(Result<Report>),
}

/// Runs the checks on a thread of their own, so that one that hangs can be reported. That thread is then
/// left behind.
///
/// `watch` hears of each verdict, and of `None` now and then. Its error ends the run.
pub fn run(options: &Options, watch: &mut dyn FnMut(Option<&Check>) -> Result<()>) -> Result<Report> {
    let ((sender, news), options) = (bounded(0), options.clone());
    let play = move || _ = sender.send(News::Ended(play(&options, &sender)));
    std::thread::Builder::new().name("us-selftest".into()).spawn(play)?;

    let (mut checks, mut current) = (Vec::new(), ("set-up", Instant::now()));
    loop {
        match news.recv_timeout(STOP_POLL) {
            Ok(News::Began(name)) => current = (name, Instant::now()),
            Ok(News::Checked(check)) => {
                watch(Some(&check))?;
                checks.push(check);
            }
            Ok(News::Ended(report)) => return Ok(Report { checks, ..report? }),
            Err(RecvTimeoutError::Timeout) if current.1.elapsed() < PATIENCE => watch(None)?,
            Err(RecvTimeoutError::Timeout) => {
                let hang = anyhow!("it did not end within {PATIENCE:?}, so the rest was not run");
                checks.push(verdict(current.0, current.1, Err(hang)));
                return watch(checks.last()).map(|()| Report { checks, ..Report::default() });
            }
            Err(RecvTimeoutError::Disconnected) => return Err(anyhow!("{} ended unexpectedly", current.0)),
        }
    }
}

fn play(options: &Options, news: &Sender<News>) -> Result<Report> {
    let rig = Rig::new(options)?;
    let gpu = rig.host.as_ref().map(|host| host.describe()).transpose()?;
    let tell = |item| news.send(item).ok().context("nobody listens");
    let attempt = |name, trial: &mut dyn FnMut() -> Result<String>| {
        tell(News::Began(name))?;
        let started = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(trial))
            .unwrap_or_else(|panic| Err(anyhow!("it panicked: {}", panic_message(&*panic))));
        let outcome = outcome.and_then(|detail| {
            let is_current = rig.host.as_ref().map_or(Ok(true), |host| host.is_current())?;
            ensure!(is_current, "the thread's current context was changed");
            Ok(detail)
        });
        tell(News::Checked(verdict(name, started, outcome)))
    };
    for (name, trial) in ON_ANY_DEVICE.iter().chain(ON_A_GPU.iter().filter(|_| gpu.is_some())) {
        attempt(name, &mut || trial(&rig))?;
    }
    let mut timings = Vec::new();
    attempt("timed runs", &mut || timings::measure(&rig, &mut timings))?;
    Ok(Report { gpu, checks: Vec::new(), timings, warnings: rig.warnings.take() })
}

fn verdict(name: &'static str, started: Instant, outcome: Result<String>) -> Check {
    let (passed, seconds) = (outcome.is_ok(), started.elapsed().as_secs_f64());
    Check { name, passed, seconds, detail: outcome.unwrap_or_else(|error| format!("{error:#}")) }
}
