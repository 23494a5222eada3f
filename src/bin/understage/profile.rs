//! `--profile`: a trace for Perfetto, and a table of the stages' times.

use anyhow::Result;
use serde_json::{Value, json};
use understage::unstable::timeline::{MAX_SLICES, Recorder, micros};
use understage::{Histogram, StageProfile};

use crate::output::Output;
use crate::terminal;

pub fn write_trace(recorder: &Recorder, mut output: Output) -> Result<()> {
    if recorder.write(|text| output.write(text.as_bytes()))? == MAX_SLICES {
        terminal::complain("warning", format_args!("the trace holds only the first {MAX_SLICES} spans"));
    }
    output.commit()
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
