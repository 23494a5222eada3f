//! What the plug-in tells the user. It goes to standard error, like llama.cpp's own log.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::Registry;

pub fn say(text: impl Display) {
    // One write, so that it is not mixed with another thread's.
    let _ = io::stderr().write_all(format!("understage: {text}\n").as_bytes());
}

pub fn error(error: &anyhow::Error) {
    say(format_args!("error: {error:#}"));
}

/// Prints the engines' warnings from now on. This library has its own copy of `tracing`, so nothing else is affected.
pub fn subscribe() {
    let _ =
        tracing::subscriber::set_global_default(Registry::default().with(Printer).with(LevelFilter::WARN));
}

struct Printer;

impl<S: Subscriber> Layer<S> for Printer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::from("warning:");
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            let _ = write!(text, " {value:?}");
        });
        say(text);
    }
}
