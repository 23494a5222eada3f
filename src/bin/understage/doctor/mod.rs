//! `understage doctor`: what this machine gives, how to fix what is slow, and a configuration to fit.

mod model;
mod storage;
mod system;

use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::{Value, json};
use understage::Config;

use crate::output::Output;
use crate::{hub, terminal};
use storage::Storage;

const DETAILS: &str = "\
In a folder it writes 128 MiB and removes them again; a file of several gigabytes gives truer
figures. It exits with status 0 even if it warns.

--json prints config, the configuration's text, and checks. Each has name, status (ok, note or
warning), summary, fix and facts. A fact that could not be found out is absent or null. These are
the checks and their facts:

- io_uring: available.
- direct_io: available, alignment.
- download, for a checkpoint: warnings.
- file_system: type.
- drive: read_p50_us, reads_per_second, depth, bytes_per_second, file_bytes, scheduler.
- wake_up: idle_read_p50_us, busy_read_p50_us.
- locked_memory: limit_bytes.
- huge_pages: mode.
- cgroup: available_bytes, limited_by, cores, permitted_cores.
- memory, with --memory: memory_bytes, dense_bytes, room_bytes, planned_bytes, slots.
- numa: online, engine_node, drive_node, gpu_node.
- cuda: available, pci_address, free_bytes, integrated.";

#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Arguments {
    /// A checkpoint or its id in the Hugging Face cache, a large file, or a folder in which to write one for a few seconds
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Advise on this memory figure, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Write the configuration here, instead of printing it
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// It matters to some uses only, or could not be found out.
    Note,
    Warning,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    summary: String,
    fix: Option<String>,
    facts: Value,
    /// A line of the configuration, and the reason for it. Only `io` keys suit every engine and every model.
    #[serde(skip)]
    setting: Option<(String, &'static str)>,
}

impl Check {
    fn new(name: &'static str, summary: impl Into<String>, facts: Value) -> Self {
        Self { name, status: Status::Ok, summary: summary.into(), fix: None, facts, setting: None }
    }

    fn unknown(name: &'static str, why: impl std::fmt::Display) -> Self {
        Self { status: Status::Note, ..Self::new(name, format!("not known: {why}"), json!({})) }
    }

    fn note(self, fix: impl Into<String>) -> Self {
        Self { status: Status::Note, fix: Some(fix.into()), ..self }
    }

    fn warn(self, fix: impl Into<String>) -> Self {
        Self { status: Status::Warning, fix: Some(fix.into()), ..self }
    }

    fn set(self, line: impl Into<String>, reason: &'static str) -> Self {
        Self { setting: Some((line.into(), reason)), ..self }
    }

    fn render(&self) -> String {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Note => "note",
            Status::Warning => "WARNING",
        };
        let fix = self.fix.as_ref().map_or(String::new(), |fix| format!("\n{:24}{fix}", ""));
        format!("{status:9}{:15}{}{fix}", self.name, self.summary)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    terminal::defer_interrupts()?;
    let path = hub::resolve(&arguments.path)?;
    let output = arguments.out.as_deref().map(|out| Output::create(out, &[&path])).transpose()?;
    let storage = Storage::open(&path)?;
    let gpu = understage::unstable::lab::first_gpu();
    let mut checks = vec![system::io_uring()];
    checks.extend(storage.checks()?);
    checks.extend([
        system::locked_memory(),
        system::huge_pages(),
        system::cgroup(),
        system::numa(&storage.place, gpu.as_ref().ok())?,
        system::cuda(&gpu),
    ]);
    checks.extend(storage.download());
    checks.extend(model::memory(storage.checkpoint.as_ref(), arguments.memory));

    let config = configuration(&checks);
    Config::from_toml(&config).context("the fitted configuration does not load")?;
    terminal::check_interrupt()?;
    if let Some(mut output) = output {
        output.write(config.as_bytes())?;
        output.commit()?;
    }
    if arguments.json {
        return terminal::print(json!({ "checks": checks, "config": config }));
    }
    let ending = arguments.out.as_ref().map_or(config, |out| format!("wrote {}", out.display()));
    let lines: Vec<_> = checks.iter().map(Check::render).collect();
    terminal::print(format_args!("{}\n\n{}", lines.join("\n"), ending.trim_end()))
}

fn configuration(checks: &[Check]) -> String {
    let settings = checks.iter().filter_map(|check| check.setting.as_ref());
    let lines: String = settings.map(|(line, reason)| format!("{line:28}# {reason}\n")).collect();
    format!("# Fitted by `understage doctor`. Every other setting keeps its default.\n{lines}")
}
