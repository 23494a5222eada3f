//! What the plug-in tells the user. It goes to standard error, like llama.cpp's own log.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;

use understage::unstable::timeline::{Recorder, subscriber};

use crate::lock;

pub fn say(text: impl Display) {
    // One write, so that it is not mixed with another thread's.
    let _ = io::stderr().write_all(format!("understage: {text}\n").as_bytes());
}

/// For what is said about a load, because llama.cpp rehearses one several times.
pub fn say_once(text: impl Display) {
    static LAST: Mutex<String> = Mutex::new(String::new());
    let text = text.to_string();
    if std::mem::replace(&mut *lock(&LAST), text.clone()) != text {
        say(text);
    }
}

pub fn error(error: &anyhow::Error) {
    say(format_args!("error: {error:#}"));
}

/// Prints the engines' warnings from now on. This library has its own copy of `tracing`, so nothing else is affected.
pub fn subscribe(recorder: Option<Recorder>) {
    let warn = |message: &str| say(format_args!("warning: {message}"));
    let _ = tracing::subscriber::set_global_default(subscriber(recorder, warn));
}
