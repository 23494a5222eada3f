//! The user's terminal: messages, progress and Ctrl-C.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static INTERRUPTED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// Writes lines to standard output. Unlike `println!`, a closed pipe is an error and not a panic.
pub fn print(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{}", printable(text)).context("cannot write to standard output")
}

/// Writes lines to standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

pub fn complain(level: &str, text: impl Display) {
    note(format_args!("{level}: {text}"));
}

/// Names from files must not steer the terminal.
fn printable(text: impl Display) -> String {
    text.to_string().replace(|c: char| c.is_control() && c != '\n', " ")
}

/// A bar on standard error, drawn only if that is a terminal. `unit` is a word, or `bytes`.
pub fn progress(total: u64, unit: &str) -> ProgressBar {
    let counts = match unit {
        "bytes" => "{bytes}/{total_bytes}".to_owned(),
        _ => format!("{{human_pos}}/{{human_len}} {unit}"),
    };
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counts}, {{eta}} left"));
    ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Makes the first Ctrl-C an error from [`check_interrupt`], so that partial files are removed.
/// The second ends the process.
pub fn defer_interrupts() -> Result<()> {
    let interrupted = Arc::new(AtomicBool::new(false));
    if INTERRUPTED.set(interrupted.clone()).is_ok() {
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, interrupted.clone())?;
            flag::register(signal, interrupted.clone())?;
        }
    }
    Ok(())
}

pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPTED.get().is_some_and(|flag| flag.load(Ordering::Relaxed)), "interrupted");
    Ok(())
}
