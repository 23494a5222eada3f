//! The user's terminal: messages, progress and Ctrl-C.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use understage::unstable::sys::command::interrupts;
pub use understage::unstable::sys::command::interrupts::defer as defer_interrupts;

/// A message may quote a name of any length.
const MAX_MESSAGE_BYTES: usize = 4000;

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

pub fn check_interrupt() -> Result<()> {
    ensure!(!interrupts::has_come(), "interrupted");
    Ok(())
}
