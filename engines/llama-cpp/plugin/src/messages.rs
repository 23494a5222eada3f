//! What the plug-in tells the user. It goes to standard error, like llama.cpp's own log.

use std::fmt::Display;
use std::io::{self, Write};

use tracing::Level;
use understage::unstable::log::Forwarder;

pub fn say(text: impl Display) {
    // One write, so that it is not mixed with another thread's.
    let _ = io::stderr().write_all(format!("understage: {text}\n").as_bytes());
}

pub fn error(error: &anyhow::Error) {
    say(format_args!("error: {error:#}"));
}

/// Prints the engines' warnings from now on. This library has its own copy of `tracing`, so nothing else is affected.
pub fn subscribe() {
    let _ = tracing::subscriber::set_global_default(Forwarder(|level, message| {
        if level <= Level::WARN {
            say(format_args!("warning: {message}"));
        }
    }));
}
