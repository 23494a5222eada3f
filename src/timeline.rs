//! A trace of the library's spans for Perfetto, with a track for each actor.
//!
//! `tracing-chrome` cannot write this trace. It writes a bare array, records every field as a string, and
//! gives all the spans of a request one id. It also queues events without a bound, and panics if a write
//! fails.

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber, span};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry};

use crate::lock::lock;
use crate::log::message_of;

/// Later spans are dropped. This bounds the memory, and is about as many as Perfetto's page can open.
pub const MAX_SLICES: usize = 1 << 20;

/// Each span's name, and the track that it goes on.
const TRACKS: [(&str, &str); 10] = [
    ("batch", "batches"),
    ("hash", "hasher"),
    ("dedupe", "deduper"),
    ("acquire", "lease-keeper"),
    ("load", "expert loads"),
    ("read", "reader"),
    ("decode", "decoder"),
    ("upload", "uploader"),
    ("compute", "GPU"),
    ("wait", "waiting for the GPU"),
];

struct Slice {
    track: &'static str,
    start: Duration,
    end: Duration,
    /// The fields of its span and of that span's parents, as the members of a JSON object.
    fields: Arc<str>,
}

/// Keeps the library's spans in memory, so that the run does not pay for writing them.
#[derive(Clone)]
pub struct Recorder {
    began: Instant,
    slices: Arc<Mutex<Vec<Slice>>>,
}

impl Recorder {
    /// Times are counted from now.
    pub fn start() -> Self {
        Self { began: Instant::now(), slices: Arc::default() }
    }

    /// Writes the trace in Chrome's format. An actor works on several things at once, so the slices are
    /// asynchronous ones, which Perfetto puts on one track for each name.
    /// It gives `output` the text in pieces, and returns the number of spans.
    pub fn write<E>(&self, mut output: impl FnMut(&str) -> Result<(), E>) -> Result<usize, E> {
        let slices = lock(&self.slices);
        output(r#"{"traceEvents":[{"ph":"M","pid":1,"name":"process_name","args":{"name":"understage"}}"#)?;
        let mut text = String::new();
        for (id, Slice { track, start, end, fields }) in slices.iter().enumerate() {
            let common = format!(r#""cat":"understage","name":"{track}","pid":1,"tid":1,"id":{id}"#);
            text +=
                &format!(",\n{{\"ph\":\"b\",{common},\"ts\":{:.3},\"args\":{{{fields}}}}}", micros(*start));
            text += &format!(",\n{{\"ph\":\"e\",{common},\"ts\":{:.3}}}", micros(*end));
            if text.len() > 1 << 20 {
                output(&text)?;
                text.clear();
            }
        }
        output(&(text + "]}\n"))?;
        Ok(slices.len())
    }
}

/// A subscriber that gives spans to `recorder`, which are turned off without one, and each warning to a function.
pub fn subscriber(recorder: Option<Recorder>, warn: fn(&str)) -> impl Subscriber + Send + Sync {
    let level = if recorder.is_some() { LevelFilter::DEBUG } else { LevelFilter::WARN };
    Registry::default().with(Warnings(warn)).with(recorder).with(level)
}

struct Warnings(fn(&str));

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN {
            self.0(&message_of(event));
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let track = TRACKS.iter().find(|(name, _)| *name == attributes.metadata().name());
        let Some((span, &(_, track))) = context.span(id).zip(track) else { return };
        let inherited =
            span.parent().and_then(|parent| Some(parent.extensions().get::<Slice>()?.fields.clone()));
        let mut fields = inherited.unwrap_or_default();
        if !attributes.is_empty() {
            let mut all = fields.to_string();
            // The library's fields are all numbers.
            attributes.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                let _ = write!(all, "{}\"{field}\":{value:?}", if all.is_empty() { "" } else { "," });
            });
            fields = all.into();
        }
        let start = self.began.elapsed();
        span.extensions_mut().insert(Slice { track, start, end: start, fields });
    }

    fn on_close(&self, id: span::Id, context: Context<'_, S>) {
        let Some(slice) = context.span(&id).and_then(|span| span.extensions_mut().remove::<Slice>()) else {
            return;
        };
        let mut slices = lock(&self.slices);
        if slices.len() < MAX_SLICES {
            slices.push(Slice { end: self.began.elapsed(), ..slice });
        }
    }
}

/// The unit of a trace's times.
pub fn micros(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e3
}
