//! `understage top`: how the user's running models are doing, and what limits them.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde::Serialize;
use understage::unstable::monitor::{Phase, Snapshot, State, Work};
use understage::unstable::sys::status_page::FoundPage;

use crate::terminal;

const INTERVAL: Duration = Duration::from_secs(1);
/// Looking for new models goes through every open file of the user's, so it is done for only one frame in this many.
const FRAMES_PER_SEARCH: usize = 5;
/// Moves to the top of the terminal, and clears it.
const CLEAR: &[u8] = b"\x1b[H\x1b[J";
const NONE_RUNNING: &str = "No model of yours is being served. One that fits in memory is left to llama.cpp, and is not \
                            shown.";

#[derive(clap::Args)]
pub struct Arguments {
    /// Print once, and end
    #[arg(long)]
    once: bool,
    /// Print JSON, one object a line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Frame {
    engines: Vec<Snapshot>,
}

pub fn run(&Arguments { once, json }: &Arguments) -> Result<()> {
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    let is_in_place = io::stdout().is_terminal() && !is_dumb && !once && !json;
    loop {
        let pages = FoundPage::all().context("cannot list the running processes")?;
        for _ in 0..FRAMES_PER_SEARCH {
            let frame = Frame { engines: pages.iter().filter_map(Snapshot::read).collect() };
            let text = if json { serde_json::to_string(&frame)? } else { describe_all(&frame.engines) };
            if is_in_place {
                io::stdout().write_all(CLEAR).context("cannot write to standard output")?;
            }
            terminal::print(text)?;
            if once {
                return Ok(());
            }
            if !json && !is_in_place {
                terminal::print("")?;
            }
            std::thread::sleep(INTERVAL);
        }
    }
}

fn describe_all(engines: &[Snapshot]) -> String {
    if engines.is_empty() {
        return NONE_RUNNING.into();
    }
    engines.iter().map(describe).collect::<Vec<_>>().join("\n\n")
}

fn describe(engine: &Snapshot) -> String {
    let state = match engine.state {
        State::Idle => "idle".into(),
        State::Working => "working".into(),
        State::Stalled => {
            format!("stalled: nothing has come from the disk for {:.0} s", engine.state_seconds)
        }
        State::Stopped => format!("stopped: the process has not run for {:.0} s", engine.state_seconds),
    };
    let mut lines = vec![format!("{} ({}, process {}): {state}", engine.model, engine.host, engine.pid)];
    if engine.share.expert_bytes > 0 {
        lines.push(engine.share.to_string());
    }
    if !engine.work.is_empty() {
        lines.push(row("", ["tokens/s", "hits", "disk", "stalled", "computing"].map(String::from)));
    }
    for (phase, account) in &engine.work {
        let name = match phase {
            Phase::Prompts => "prompts",
            Phase::Generation => "generation",
            Phase::Mixed => "all work",
        };
        lines.push(row(name, cells(&account.recent)));
    }
    lines.extend(engine.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.push(engine.verdict.clone().unwrap_or_else(|| "it has computed nothing yet".into()));
    // The terminal escapes all other control characters.
    lines.iter().map(|line| line.replace('\n', "\\n")).collect::<Vec<_>>().join("\n  ")
}

fn row(name: &str, [speed, hits, disk, stalled, computing]: [String; 5]) -> String {
    format!("{name:<10} {speed:>9} {hits:>5} {disk:>12} {stalled:>8} {computing:>10}")
}

fn cells(work: &Work) -> [String; 5] {
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let hits = work.expert_requests.saturating_sub(work.expert_misses);
    let has_time = work.seconds > 0.0;
    [
        (work.tokens > 0).then(|| format!("{:.1}", work.tokens as f64 / work.token_seconds)),
        (work.expert_requests > 0).then(|| percent(hits as f64 / work.expert_requests as f64)),
        has_time.then(|| format!("{}/s", ByteSize((work.bytes_read as f64 / work.seconds) as u64))),
        has_time.then(|| percent(work.stalled_share())),
        has_time.then(|| percent(1.0 - work.stalled_share())),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".into()))
}
