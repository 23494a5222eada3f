//! The library's warnings, on standard error.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context as _, Result};
use tracing::subscriber::set_global_default;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::Registry;
use understage::unstable::log::message_of;

use crate::profile::Recorder;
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
    let printing = Registry::default().with(Printer);
    let outcome = match recorder {
        Some(recorder) => set_global_default(printing.with(recorder)),
        None => set_global_default(printing.with(LevelFilter::WARN)),
    };
    outcome.context("cannot trace")
}

struct Printer;

impl<S: Subscriber> Layer<S> for Printer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN {
            print(&message_of(event));
        }
    }
}
