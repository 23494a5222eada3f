//! The engine and the baselines on the same requests, in short turns, because a drive's speed drifts.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use understage::unstable::lab::{Baseline, Method};
use understage::{DirectIo, Dtype, Engine};

use super::figures::{Latencies, checksum, number};
use super::subject::{Caller, Subject, touched};
use super::texts::{PREFILL_TOKENS, Requests};
use super::{Arguments, Rival, Text, Workload, name};
use crate::profile::stages_table;
use crate::terminal;

pub const OURS: &str = "understage";
const TURN_TOKENS: usize = 512;
/// Without repeats, a longer text shows nothing new.
const MOST_UNIQUE_TOKENS: usize = 16_384;
/// Serial reads remember nothing, so their pace on a prefix is their pace.
const MOST_SERIAL_TOKENS: usize = 4096;

enum Reader<'a> {
    Engine(Box<Engine>, Caller),
    Baseline(Box<Baseline<'a>>, Vec<u8>),
}

/// What one side has done so far.
struct Side {
    name: String,
    /// `None` is the engine.
    method: Option<Method>,
    requests: usize,
    latencies: Latencies,
    checksums: Vec<u64>,
    reads: u64,
}

impl Side {
    fn open<'a>(&self, subject: &'a Subject, tokens: usize) -> Result<Reader<'a>> {
        let Some(method) = self.method else {
            let engine = subject.cold_engine(&subject.config)?;
            let caller = Caller::new(&engine, subject, tokens)?;
            return Ok(Reader::Engine(engine.into(), caller));
        };
        subject.drive.drop_cache();
        let baseline = Baseline::open(&subject.checkpoint, &subject.drive, method)?;
        Ok(Reader::Baseline(baseline.into(), touched(tokens * subject.token_bytes(Dtype::Bf16))))
    }

    fn take_turn(&mut self, reader: &mut Reader<'_>, requests: Requests<'_>, count: usize) -> Result<()> {
        for index in (self.checksums.len()..self.requests).take(count) {
            let sequences = requests.get(index);
            let (took, sum, reads) = match reader {
                Reader::Engine(engine, caller) => {
                    (caller.gather(engine, &sequences)?, caller.checksum()?, engine.stats().reads)
                }
                Reader::Baseline(baseline, out) => {
                    terminal::check_interrupt()?;
                    let started = Instant::now();
                    baseline.gather(&sequences, out)?;
                    let took = started.elapsed();
                    baseline.settle();
                    (took, checksum(out), baseline.reads())
                }
            };
            self.latencies.0.push(took);
            self.checksums.push(sum);
            self.reads = reads;
        }
        Ok(())
    }
}

fn length(subject: &Subject, workload: Workload, text: Text, asked: Option<usize>) -> usize {
    let is_unique = text == Text::Unique;
    match asked {
        Some(tokens) if is_unique => tokens.min(MOST_UNIQUE_TOKENS),
        Some(tokens) => tokens,
        None if workload == Workload::Prefill && is_unique => PREFILL_TOKENS,
        None if is_unique => subject.tokens_for(1 << 14),
        None if workload == Workload::Batch => subject.tokens_for(1 << 15),
        None => subject.tokens_for(1 << 17),
    }
}

pub fn run(
    arguments: &Arguments,
    subject: &Subject,
    workload: Workload,
    text: Text,
    rivals: &[Rival],
) -> Result<Value> {
    let asked = arguments.tokens();
    let tokens = subject.tokens(text, length(subject, workload, text, asked))?;
    let requests = Requests::of(workload, &tokens);
    let (count, tokens_each) = (requests.count(), requests.tokens_each());
    let is_buffered = subject.config.io.direct == DirectIo::Off;
    let side = |name, method, requests| Side {
        name,
        method,
        requests,
        latencies: Latencies::default(),
        checksums: Vec::new(),
        reads: 0,
    };
    let mut sides = vec![side(OURS.to_owned(), None, count)];
    for &rival in rivals {
        let serial_tokens = if asked.is_some() { MOST_SERIAL_TOKENS } else { 256 };
        let (method, count) = match rival {
            Rival::Freetoken => (Method::FreeToken, count),
            Rival::Mmap => (Method::Mmap(if is_buffered { u64::MAX } else { subject.budget }), count),
            Rival::Pread => (Method::Pread, count.min(serial_tokens.div_ceil(tokens_each))),
            Rival::None => continue,
        };
        sides.push(side(name(rival), Some(method), count));
    }

    // Two sides that both use the page cache would warm it for each other, so then each runs alone.
    let (together, turn) = (if is_buffered { 1 } else { sides.len() }, TURN_TOKENS.div_ceil(tokens_each));
    for group in sides.chunks_mut(together) {
        let mut readers =
            group.iter().map(|side| side.open(subject, tokens_each)).collect::<Result<Vec<_>>>()?;
        for number in 0..count.div_ceil(turn) {
            // The engine goes first and last by turns, in case the drive remembers what was just read.
            for place in 0..together {
                let index = if number % 2 == 0 { place } else { together - 1 - place };
                group[index].take_turn(&mut readers[index], requests, turn)?;
            }
        }
        if let (Some(_), Reader::Engine(engine, _)) = (&arguments.serving.profile, &readers[0]) {
            terminal::note(stages_table(&engine.profile()));
        }
    }
    subject.drive.drop_cache();

    let mut result = json!({ "workload": workload, "text": text, "request_tokens": tokens_each });
    for side in &sides {
        let differs =
            side.checksums.iter().zip(&sides[0].checksums).position(|(theirs, ours)| theirs != ours);
        ensure!(
            differs.is_none(),
            "the rows of request {} differ between {OURS} and {}",
            differs.unwrap_or(0),
            side.name
        );
        let mut summary = side.latencies.summary(tokens_each);
        summary["reads"] = side.reads.into();
        result["sides"][&side.name] = summary;
    }
    for (key, figure, power) in
        [("speedup", "tokens_per_second", 1), ("p50_speedup", "p50_us", -1), ("p99_speedup", "p99_us", -1)]
    {
        let of = |side: &str| number(&result["sides"][side][figure]);
        let mut ratios: Vec<_> =
            sides[1..].iter().map(|side| (&*side.name, (of(OURS) / of(&side.name)).powi(power))).collect();
        ratios.extend(ratios.iter().map(|ratio| ratio.1).reduce(f64::min).map(|least| ("best", least)));
        result[key] = ratios.into_iter().collect();
    }
    Ok(result)
}

/// Each workload's speedups, over prose and code, if both were run.
pub fn geometric_means(runs: &[Value]) -> Value {
    let mut means = Map::new();
    for prose in runs.iter().filter(|run| run["text"] == "prose") {
        let code = runs.iter().find(|run| run["text"] == "code" && run["workload"] == prose["workload"]);
        let (Some(code), Some(workload)) = (code, prose["workload"].as_str()) else { continue };
        let mean = |(rival, ratio): (&String, &Value)| {
            (rival.clone(), (number(ratio) * number(&code["speedup"][rival])).sqrt())
        };
        means.insert(
            workload.to_owned(),
            prose["speedup"].as_object().into_iter().flatten().map(mean).collect(),
        );
    }
    means.into()
}
