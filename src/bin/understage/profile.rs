//! `--profile`: a trace for Perfetto with a track for each actor, and a table of the stages' times.
//!
//! `tracing-chrome` cannot write this trace. It writes a bare array, records every field as a string, and
//! gives all the spans of a request one id. It also queues events without a bound, and panics if a write
//! fails.

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use tracing::field::Field;
use tracing::{Subscriber, span};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;
use understage::{Histogram, StageProfile};

use crate::output::Output;
use crate::terminal;

/// Later spans are dropped. This bounds the memory, and is about as many as Perfetto's page can open.
const MAX_SLICES: usize = 1 << 20;

/// Each span's name, and the track that it goes on.
const TRACKS: [(&str, &str); 8] = [
    ("batch", "batches"),
    ("hash", "hasher"),
    ("dedupe", "deduper"),
    ("acquire", "lease-keeper"),
    ("load", "expert loads"),
    ("read", "reader"),
    ("decode", "decoder"),
    ("upload", "uploader"),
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
    pub fn start() -> Self {
        Self { began: Instant::now(), slices: Arc::default() }
    }

    /// Writes the trace in Chrome's format. An actor works on several things at once, so the slices are
    /// asynchronous ones, which Perfetto puts on one track for each name.
    pub fn write(&self, mut output: Output) -> Result<()> {
        let slices = std::mem::take(&mut *self.slices.lock().unwrap_or_else(PoisonError::into_inner));
        if slices.len() == MAX_SLICES {
            terminal::complain("warning", format_args!("the trace holds only the first {MAX_SLICES} spans"));
        }
        output.write(
            br#"{"traceEvents":[{"ph":"M","pid":1,"name":"process_name","args":{"name":"understage"}}"#,
        )?;
        let mut text = String::new();
        for (id, Slice { track, start, end, fields }) in slices.iter().enumerate() {
            let common = format!(r#""cat":"understage","name":"{track}","pid":1,"tid":1,"id":{id}"#);
            write!(text, ",\n{{\"ph\":\"b\",{common},\"ts\":{:.3},\"args\":{{{fields}}}}}", micros(*start))?;
            write!(text, ",\n{{\"ph\":\"e\",{common},\"ts\":{:.3}}}", micros(*end))?;
            if text.len() > 1 << 20 {
                output.write(text.as_bytes())?;
                text.clear();
            }
        }
        output.write((text + "]}\n").as_bytes())?;
        output.commit()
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
        let mut slices = self.slices.lock().unwrap_or_else(PoisonError::into_inner);
        if slices.len() < MAX_SLICES {
            slices.push(Slice { end: self.began.elapsed(), ..slice });
        }
    }
}

fn micros(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e3
}

/// The mean, the median and p99, in microseconds.
fn summary(histogram: &Histogram) -> [f64; 3] {
    [histogram.mean(), histogram.quantile(0.5), histogram.quantile(0.99)].map(micros)
}

fn used(stages: &[StageProfile]) -> impl Iterator<Item = &StageProfile> {
    stages.iter().filter(|stage| stage.service.count() > 0)
}

pub fn stages_json(stages: &[StageProfile]) -> Value {
    let times = |histogram: &Histogram| {
        let [mean, p50, p99] = summary(histogram);
        json!({ "mean_us": mean, "p50_us": p50, "p99_us": p99 })
    };
    let describe = |stage: &StageProfile| {
        json!({
            "actor": stage.actor,
            "count": stage.service.count(),
            "wait": times(&stage.wait),
            "service": times(&stage.service),
        })
    };
    used(stages).map(describe).collect()
}

pub fn stages_table(stages: &[StageProfile]) -> String {
    let mut table =
        format!("{:<21}{:>33}{:>33}\n{:<12}{:>9}", "", "queue wait, us", "service, us", "actor", "count");
    table += &format!("{:>11}{:>11}{:>11}", "mean", "p50", "p99").repeat(2);
    for StageProfile { actor, wait, service, .. } in used(stages) {
        table += &format!("\n{actor:<12}{:>9}", service.count());
        table.extend([wait, service].into_iter().flat_map(summary).map(|time| format!("{time:>11.1}")));
    }
    table
}
