//! The engine and the baselines on the same requests, in short turns, because a drive's speed drifts.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use understage::unstable::lab::{Baseline, Method};
use understage::{DirectIo, Dtype, Engine};

use super::figures::{checksum, number};
use super::subject::{Caller, Subject, touched};
use super::texts::{PREFILL_TOKENS, Requests};
use super::{Arguments, BaselineKind, Text, Workload, name};
use crate::profile::stages_table;
use crate::terminal;
use crate::timing::Latencies;

pub const OURS: &str = "understage";
const TURN_TOKENS: usize = 512;
/// Without repeats, a longer text shows nothing new.
const MAX_UNIQUE_TOKENS: usize = 16_384;
/// The serial baseline is slow and has no cache, so a prefix of the text is enough to measure its rate.
const MAX_SERIAL_TOKENS: usize = 4096;

enum Reader<'a> {
    Engine(Box<Engine>, Caller),
    Baseline(Box<Baseline<'a>>, Vec<u8>),
}

/// The results so far of the engine, or of one baseline.
struct Side {
    name: String,
    /// `None` for the engine.
    method: Option<Method>,
    /// How many requests it makes in all.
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
            match reader {
                Reader::Engine(engine, caller) => {
                    self.latencies.0.push(caller.gather(engine, &sequences)?);
                    self.checksums.push(caller.checksum()?);
                    self.reads = engine.stats().reads;
                }
                Reader::Baseline(baseline, out) => {
                    terminal::check_interrupt()?;
                    let started = Instant::now();
                    baseline.gather(&sequences, out)?;
                    let took = started.elapsed();
                    baseline.settle();
                    self.latencies.0.push(took);
                    self.checksums.push(checksum(out));
                    self.reads = baseline.reads();
                }
            }
        }
        Ok(())
    }
}

/// How many tokens to measure. `asked` is the number from the command line, if any.
fn length(subject: &Subject, workload: Workload, text: Text, asked: Option<usize>) -> usize {
    let is_unique = text == Text::Unique;
    match asked {
        Some(tokens) if is_unique => tokens.min(MAX_UNIQUE_TOKENS),
        Some(tokens) => tokens,
        None if workload == Workload::Prefill && is_unique => PREFILL_TOKENS,
        None if is_unique || workload == Workload::Batch => subject.tokens_for(1 << 14),
        None => subject.tokens_for(1 << 16),
    }
}

pub fn run(
    arguments: &Arguments,
    subject: &Subject,
    workload: Workload,
    text: Text,
    baselines: &[BaselineKind],
) -> Result<Value> {
    let asked = arguments.tokens();
    let tokens = subject.tokens(text, length(subject, workload, text, asked))?;
    let requests = Requests::of(workload, &tokens);
    let count = requests.count();
    let tokens_each = requests.tokens_each();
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
    for &baseline in baselines {
        let serial_tokens = if asked.is_some() { MAX_SERIAL_TOKENS } else { 256 };
        let (method, count) = match baseline {
            BaselineKind::Freetoken => (Method::FreeToken, count),
            BaselineKind::Mmap => (Method::Mmap(if is_buffered { u64::MAX } else { subject.budget }), count),
            BaselineKind::Pread => (Method::Pread, count.min(serial_tokens.div_ceil(tokens_each))),
            BaselineKind::None => continue,
        };
        sides.push(side(name(baseline), Some(method), count));
    }

    // Two sides that both use the page cache would warm it for each other, so then each runs alone.
    let together = if is_buffered { 1 } else { sides.len() };
    let turn = TURN_TOKENS.div_ceil(tokens_each);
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
        if arguments.serving.profile.is_some()
            && let Reader::Engine(engine, _) = &readers[0]
        {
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
    // A latency's ratio is inverted, so that above 1 always means that the engine is faster.
    for (key, figure, power) in
        [("speedup", "tokens_per_second", 1), ("p50_speedup", "p50_us", -1), ("p99_speedup", "p99_us", -1)]
    {
        let of = |side: &str| number(&result["sides"][side][figure]);
        let mut ratios: Vec<_> =
            sides[1..].iter().map(|side| (&*side.name, (of(OURS) / of(&side.name)).powi(power))).collect();
        // The best baseline is the one over which the engine's speedup is smallest.
        if let Some(smallest) = ratios.iter().map(|&(_, ratio)| ratio).reduce(f64::min) {
            ratios.push(("best", smallest));
        }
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
        let mean = |(baseline, ratio): (&String, &Value)| {
            (baseline.clone(), (number(ratio) * number(&code["speedup"][baseline])).sqrt())
        };
        means.insert(
            workload.to_owned(),
            prose["speedup"].as_object().into_iter().flatten().map(mean).collect(),
        );
    }
    means.into()
}
