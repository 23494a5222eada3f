//! The library's warnings, on standard error.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context as _, Result};
use tracing::subscriber::set_global_default;
use understage::unstable::timeline::{Recorder, subscriber};

use crate::terminal;

/// Prints a warning unless it has been printed. One may come both as an event and in an engine's info.
pub fn print(warning: &str) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = PRINTED.lock().unwrap_or_else(PoisonError::into_inner).insert(warning.to_owned());
    if is_new {
        terminal::complain("warning", warning);
    }
}

/// Prints the library's warnings from now on. Its spans go to `recorder`, and are turned off without one.
pub fn subscribe(recorder: Option<Recorder>) -> Result<()> {
    set_global_default(subscriber(recorder, print)).context("cannot trace")
}
