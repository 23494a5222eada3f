//! The statistics of all the engines so far, and why the plug-in last refused to serve.
//!
//! `understage llama` reads them from its board. Python asks for them.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex, Once};
use std::time::{Duration, Instant};

use serde_json::json;
use understage::Stats;
use understage::unstable::monitor::Monitor;
use understage::unstable::sys::board::Page;
use understage::unstable::sys::process::at_exit;
use understage::unstable::timeline::Recorder;

use crate::{lock, messages};

/// It has the path of the launcher's board.
pub const BOARD_VARIABLE: &str = "UNDERSTAGE_BOARD";
/// A program that is killed leaves a report that is about this old.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// For the launcher's `--profile`, with the file that it reads.
static PROFILE: LazyLock<Option<(Recorder, OsString)>> =
    LazyLock::new(|| Some((Recorder::start(), std::env::var_os("UNDERSTAGE_PROFILE")?)));

struct Report {
    saved_at: Option<Instant>,
    engines: Vec<Arc<Monitor>>,
    /// Of the engines that have closed.
    earlier: Option<Stats>,
    /// On the engine that closed last.
    verdict: Option<String>,
    refusal: Option<String>,
}

static REPORT: Mutex<Report> =
    Mutex::new(Report { saved_at: None, engines: Vec::new(), earlier: None, verdict: None, refusal: None });

impl Report {
    fn totals(&self) -> Stats {
        self.earlier.into_iter().chain(self.engines.iter().map(|engine| engine.stats())).sum()
    }

    fn to_json(&self) -> String {
        json!({ "stats": self.totals(), "refusal": self.refusal }).to_string()
    }

    fn save(&mut self) {
        self.saved_at = Some(Instant::now());
        if let Some(page) = Page::own() {
            // If this fails, the launcher has the report before.
            let _ = page.write_line(&self.to_json());
        }
    }
}

/// Writes the first report, which tells the launcher that the plug-in has been loaded.
pub fn start() {
    extern "C" fn finish() {
        // Another thread may be stopped for good with the lock held.
        if let Ok(mut report) = REPORT.try_lock() {
            report.save();
            if !report.engines.is_empty() {
                summarise_with(&report, report.engines.iter().filter_map(|engine| engine.verdict()));
            }
        }
    }
    static START: Once = Once::new();
    START.call_once(|| {
        messages::subscribe(PROFILE.as_ref().map(|(recorder, _)| recorder.clone()));
        std::env::var_os(BOARD_VARIABLE).inspect(|path| Page::join(path.as_ref()));
        lock(&REPORT).save();
        at_exit(finish);
    });
}

pub fn take_json() -> String {
    let mut report = lock(&REPORT);
    let json = report.to_json();
    report.refusal = None;
    json
}

/// The closing line, for a model that has just been freed.
pub fn summarise() {
    let report = lock(&REPORT);
    summarise_with(&report, report.verdict.clone());
}

fn summarise_with(report: &Report, verdicts: impl IntoIterator<Item = String>) {
    let parts: Vec<String> = [report.totals().to_string()].into_iter().chain(verdicts).collect();
    messages::say(parts.join("; "));
    if let Some((recorder, path)) = &*PROFILE {
        let write = |mut file: File| recorder.write(|text| file.write_all(text.as_bytes()));
        if let Err(cause) = File::create(path).and_then(write) {
            messages::say(format_args!("warning: cannot write the profile: {cause}"));
        }
    }
}

pub fn add_engine(engine: Arc<Monitor>) {
    let mut report = lock(&REPORT);
    report.engines.push(engine);
    report.refusal = None;
    report.save();
}

/// Keeps an engine's statistics, and lets go of it.
pub fn forget_engine(engine: &Arc<Monitor>) {
    let mut report = lock(&REPORT);
    report.earlier = Some(report.earlier.unwrap_or_default() + engine.stats());
    report.verdict = engine.verdict();
    report.engines.retain(|other| !Arc::ptr_eq(other, engine));
    report.save();
}

pub fn note_refusal(error: &anyhow::Error) {
    let mut report = lock(&REPORT);
    report.refusal = Some(format!("{error:#}"));
    report.save();
}

/// Notes a refusal, and prints it.
pub fn refuse(error: &anyhow::Error) {
    messages::error(error);
    note_refusal(error);
}

pub fn save_now_and_then() {
    let mut report = lock(&REPORT);
    if report.saved_at.is_none_or(|at| at.elapsed() >= SAVE_INTERVAL) {
        report.save();
    }
}
