//! Turns the library's `tracing` events into lines of text, for the bindings and the plug-in.

use std::fmt::{self, Write};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// A subscriber that passes each error, warning and piece of information to a function. It turns every span
/// down, so that requests pay nothing for it.
pub struct Forwarder(pub fn(Level, String));

/// An event's message. That is the only field that the library's events have.
pub fn message_of(event: &Event<'_>) -> String {
    let mut message = String::new();
    event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
        // Writing to a string cannot fail.
        let _ = write!(message, "{value:?}");
    });
    message
}

impl Subscriber for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        self.0(*event.metadata().level(), message_of(event));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
