//! The statistics of all the engines so far, and why the plug-in last refused to serve.
//!
//! `understage llama` reads them from the file that `UNDERSTAGE_REPORT` names. Python asks for them.

use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};
use std::{env, process};

use serde_json::json;
use understage::unstable::sys::process::at_exit;
use understage::unstable::sys::report_file::ReportFile;
use understage::{Engine, Stats};

use crate::{lock, messages};

/// A program that is killed leaves a report that is about this old.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

struct Report {
    /// The file, and the process that writes it. A forked child does not.
    file: Option<(ReportFile, u32)>,
    saved_at: Option<Instant>,
    engines: Vec<Arc<Engine>>,
    /// Of the engines that have closed.
    earlier: Option<Stats>,
    refusal: Option<String>,
    has_served: bool,
}

static REPORT: Mutex<Report> = Mutex::new(Report {
    file: None,
    saved_at: None,
    engines: Vec::new(),
    earlier: None,
    refusal: None,
    has_served: false,
});

impl Report {
    fn totals(&self) -> Stats {
        self.earlier.into_iter().chain(self.engines.iter().map(|engine| engine.stats())).sum()
    }

    fn to_json(&self) -> String {
        json!({ "stats": self.totals(), "refusal": self.refusal, "has_served": self.has_served }).to_string()
    }

    fn save(&mut self) {
        self.saved_at = Some(Instant::now());
        if let Some((file, _)) = self.file.as_ref().filter(|(_, writer)| *writer == process::id()) {
            // If this fails, the launcher says that the plug-in did not report.
            let _ = file.write_line(&self.to_json());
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
                messages::say(report.totals());
            }
        }
    }
    static START: Once = Once::new();
    START.call_once(|| {
        let mut report = lock(&REPORT);
        let file = env::var_os("UNDERSTAGE_REPORT").and_then(|path| ReportFile::open(path.as_ref()));
        report.file = file.map(|file| (file, process::id()));
        report.save();
        at_exit(finish);
    });
}

pub fn to_json() -> String {
    lock(&REPORT).to_json()
}

pub fn summarise() {
    messages::say(lock(&REPORT).totals());
}

pub fn add_engine(engine: Arc<Engine>) {
    let mut report = lock(&REPORT);
    report.engines.push(engine);
    report.refusal = None;
    report.has_served = true;
    report.save();
}

/// Keeps the engines' statistics, and lets go of them.
pub fn forget_engines() {
    let mut report = lock(&REPORT);
    if !report.engines.is_empty() {
        report.earlier = Some(report.totals());
        report.engines.clear();
        report.save();
    }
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
    if report.file.is_some() && report.saved_at.is_none_or(|at| at.elapsed() >= SAVE_INTERVAL) {
        report.save();
    }
}
