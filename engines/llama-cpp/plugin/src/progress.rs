//! Shows how far the mirrors have been compared, because that can take minutes.

use std::io::{self, IsTerminal, Write};

use bytesize::ByteSize;

use crate::messages;

const BAR_CHARACTERS: u64 = 10;
/// A log gets a line for each part of this many percent.
const PERCENT_FOR_EACH_LINE: u64 = 10;

/// It takes the bytes done and their total. A terminal gets a bar that is drawn in place.
pub fn of_comparison() -> impl FnMut(u64, u64) {
    let is_terminal = io::stderr().is_terminal();
    let step = if is_terminal { 1 } else { PERCENT_FOR_EACH_LINE };
    let mut shown = None;
    move |done, total| {
        let percent = 100 * done / total.max(1) / step * step;
        if shown.replace(percent) == Some(percent) {
            return;
        }
        let text = format!("comparing {} of mirrors with the model, once", ByteSize(total));
        if !is_terminal {
            return messages::say(format_args!("{text}: {percent}%"));
        }
        let bar: String = (0..BAR_CHARACTERS)
            .map(|at| if at < percent * BAR_CHARACTERS / 100 { '#' } else { '-' })
            .collect();
        let end = if percent == 100 { "\n" } else { "" };
        let _ = io::stderr().write_all(format!("\runderstage: {text} [{bar}] {percent}%{end}").as_bytes());
    }
}
