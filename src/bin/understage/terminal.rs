//! The user's terminal: messages, progress and Ctrl-C.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::low_level;

/// A message may quote a name of any length.
const MAX_MESSAGE_BYTES: usize = 4000;
/// A second signal ends the process if it comes this long after the first. One that comes sooner is taken
/// for a key pressed twice.
const FORCE_EXIT_AFTER_MS: u64 = 3000;

/// 0 until a signal comes. Then 1 plus the milliseconds from installing the handlers to the first signal.
static INTERRUPTED_AT: AtomicU64 = AtomicU64::new(0);

/// Writes lines to standard output. Unlike `println!`, a closed pipe is an error and not a panic.
pub fn print(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{}", printable(text)).context("cannot write to standard output")
}

/// Writes lines to standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

pub fn complain(level: &str, text: impl Display) {
    let mut text = text.to_string();
    if text.len() > MAX_MESSAGE_BYTES {
        let head = MAX_MESSAGE_BYTES / 2;
        let tail = text.len() - MAX_MESSAGE_BYTES / 2;
        text.replace_range(text.floor_char_boundary(head)..text.ceil_char_boundary(tail), " ... ");
    }
    note(format_args!("{level}: {text}"));
}

/// Escapes control characters and those that change the direction of text, so that a name from a file cannot
/// send commands to the terminal or reverse a line. The escapes are JSON's, so JSON output keeps its meaning.
fn printable(text: impl Display) -> String {
    let needs_escape = |c: char| {
        (c.is_control() && c != '\n') || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let text = text.to_string();
    let mut plain = String::with_capacity(text.len());
    let mut copied = 0;
    for (at, found) in text.char_indices().filter(|&(_, c)| needs_escape(c)) {
        plain.extend([&text[copied..at], &format!("\\u{:04x}", u32::from(found))]);
        copied = at + found.len_utf8();
    }
    plain + &text[copied..]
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

/// Makes Ctrl-C, a hang-up or `kill` an error from [`check_interrupt`], and a limit on file size an
/// error from the write, so that partial files are removed.
pub fn defer_interrupts() -> Result<()> {
    static START: OnceLock<Instant> = OnceLock::new();
    let start = Instant::now();
    if START.set(start).is_err() {
        return Ok(());
    }
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // Under nohup, a hang-up must stay ignored.
        if signal == SIGHUP && is_ignored(signal) {
            continue;
        }
        let handle = move || {
            let now = 1 + start.elapsed().as_millis() as u64;
            let first = INTERRUPTED_AT.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed);
            if first.is_err_and(|first| now > first + FORCE_EXIT_AFTER_MS) {
                let _ = low_level::emulate_default_handler(signal);
            }
        };
        // SAFETY: reading the clock, an atomic and the default action are all allowed in a handler.
        unsafe { low_level::register(signal, handle) }?;
    }
    // SAFETY: the handler does nothing.
    unsafe { low_level::register(SIGXFSZ, || {}) }?;
    Ok(())
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new one the call changes nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn check_interrupt() -> Result<()> {
    ensure!(INTERRUPTED_AT.load(Ordering::Relaxed) == 0, "interrupted");
    Ok(())
}
