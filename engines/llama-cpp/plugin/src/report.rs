//! The statistics of all the engines so far, and why the plug-in last refused to serve.
//!
//! `understage llama` reads them from the file that `UNDERSTAGE_REPORT` names. Python asks for them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};
use std::{env, fs, process};

use bytesize::ByteSize;
use serde_json::{Value, json};
use understage::{Engine, Stats};

use crate::{lock, messages};

/// A program that is killed leaves a report that is about this old.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

type Totals = BTreeMap<String, u64>;

struct Report {
    /// The file, and the process that writes it. A forked child does not.
    file: Option<(PathBuf, u32)>,
    saved_at: Option<Instant>,
    engines: Vec<Arc<Engine>>,
    /// Of the engines that have closed.
    earlier: Totals,
    refusal: Option<String>,
    has_served: bool,
}

static REPORT: Mutex<Report> = Mutex::new(Report {
    file: None,
    saved_at: None,
    engines: Vec::new(),
    earlier: Totals::new(),
    refusal: None,
    has_served: false,
});

impl Report {
    fn totals(&self) -> Totals {
        let mut totals = self.earlier.clone();
        for stats in self.engines.iter().map(|engine| engine.stats()).chain([Stats::default()]) {
            let Value::Object(counts) = json!(stats) else { continue };
            for (name, count) in counts {
                *totals.entry(name).or_default() += count.as_u64().unwrap_or(0);
            }
        }
        totals
    }

    fn to_json(&self) -> String {
        json!({ "stats": self.totals(), "refusal": self.refusal, "has_served": self.has_served }).to_string()
    }

    fn save(&mut self) {
        self.saved_at = Some(Instant::now());
        if let Some((path, _)) = self.file.as_ref().filter(|(_, writer)| *writer == process::id()) {
            let draft = path.with_extension(process::id().to_string());
            // If this fails, the launcher says that the plug-in did not report.
            let _ = fs::write(&draft, self.to_json()).and_then(|()| fs::rename(&draft, path));
        }
    }

    fn summarise(&self) {
        let totals = self.totals();
        let mut parts = Vec::new();
        if totals["expert_requests"] > 0 {
            let missed = totals["expert_misses"] as f64 / totals["expert_requests"] as f64;
            parts.push(format!(
                "{:.1}% of {} experts were hits",
                100.0 * (1.0 - missed),
                totals["expert_requests"]
            ));
        }
        parts.push(format!("read {}", ByteSize(totals["bytes_read"])));
        let stalled = Duration::from_nanos(totals["expert_stall_ns"] + totals["row_stall_ns"]);
        parts.push(format!("waited {:.1} s for the disk", stalled.as_secs_f64()));
        messages::say(parts.join("; "));
    }
}

/// Writes the first report, which tells the launcher that the plug-in has been loaded.
pub fn start() {
    extern "C" fn at_exit() {
        // Another thread may be stopped for good with the lock held.
        if let Ok(mut report) = REPORT.try_lock() {
            report.save();
            if !report.engines.is_empty() {
                report.summarise();
            }
        }
    }
    static START: Once = Once::new();
    START.call_once(|| {
        let mut report = lock(&REPORT);
        report.file = env::var_os("UNDERSTAGE_REPORT").map(|path| (path.into(), process::id()));
        report.save();
        // SAFETY: the C library runs this before it unloads the plug-in.
        unsafe { libc::atexit(at_exit) };
    });
}

pub fn to_json() -> String {
    lock(&REPORT).to_json()
}

pub fn summarise() {
    lock(&REPORT).summarise();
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
        report.earlier = report.totals();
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
