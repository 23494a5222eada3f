//! A decode token every 5 ms during a continuous prefill, against each of the two alone.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use understage::Engine;

use super::Text;
use super::figures::number;
use super::subject::{Caller, Subject};
use super::texts::{PREFILL_TOKENS, Requests, TEXT_TOKENS};
use crate::timing::Latencies;

const INTERVAL: Duration = Duration::from_millis(5);
/// The end of the text is kept for decode.
const DECODE_TOKENS: usize = 8192;

pub fn run(subject: &Subject, text: Text, asked: Option<usize>) -> Result<Value> {
    let tokens = subject.tokens(text, TEXT_TOKENS)?;
    let (prompt, reply) = tokens.split_at(TEXT_TOKENS - DECODE_TOKENS);
    let prompt = Requests::chunks(prompt, asked.unwrap_or(PREFILL_TOKENS).min(PREFILL_TOKENS));
    let reply = Requests::chunks(reply, 1);
    let duration = INTERVAL * asked.map_or(160, |tokens| (tokens / 32).clamp(4, 1000)) as u32;

    // Decode lasts exactly as long as the prefill, so that neither has the disk to itself.
    let engine = subject.cold_engine(&subject.config)?;
    let mut bulk = Caller::new(&engine, subject, prompt.tokens_each())?;
    let (prefill_mixed, decode_mixed) = std::thread::scope(|scope| {
        let started = Instant::now();
        let engine = &engine;
        let bulk = &mut bulk;
        let running = scope.spawn(move || prefill(engine, bulk, prompt, |_| started.elapsed() < duration));
        let decoded = decode(engine, subject, reply, |_| !running.is_finished());
        (running.join().unwrap_or_else(|_| Err(anyhow!("the prefill's thread panicked"))), decoded)
    });
    let prefill_mixed = prefill_mixed?;
    let (decode_mixed, checksums) = decode_mixed?;
    let last_chunk = bulk.checksum()?;
    drop((bulk, engine));

    let engine = subject.cold_engine(&subject.config)?;
    let mut bulk = Caller::new(&engine, subject, prompt.tokens_each())?;
    let prefill_alone = prefill(&engine, &mut bulk, prompt, |index| index < prefill_mixed.0.len())?;
    ensure!(bulk.checksum()? == last_chunk, "a prefill's rows differ with and without decode beside it");
    drop((bulk, engine));

    let engine = subject.cold_engine(&subject.config)?;
    let (decode_alone, expected) = decode(&engine, subject, reply, |index| index < checksums.len())?;
    ensure!(checksums == expected, "decode's rows differ with and without a prefill beside it");

    let mut result = json!({
        "text": text,
        "decode": decode_mixed.summary(1),
        "decode_alone": decode_alone.summary(1),
        "prefill": prefill_mixed.summary(prompt.tokens_each()),
        "prefill_alone": prefill_alone.summary(prompt.tokens_each()),
        "prefill_ratio": prefill_alone.seconds() / prefill_mixed.seconds(),
    });
    result["p99_ratio"] =
        (number(&result["decode"]["p99_us"]) / number(&result["decode_alone"]["p99_us"])).into();
    Ok(result)
}

/// The index of the first request, and then those of the next ones for as long as `keep_going`.
fn indices(requests: Requests<'_>, keep_going: impl Fn(usize) -> bool) -> impl Iterator<Item = usize> {
    (0..requests.count()).take_while(move |&index| index == 0 || keep_going(index))
}

fn prefill(
    engine: &Engine,
    caller: &mut Caller,
    requests: Requests<'_>,
    keep_going: impl Fn(usize) -> bool,
) -> Result<Latencies> {
    let latencies = indices(requests, keep_going).map(|index| caller.gather(engine, &requests.get(index)));
    latencies.collect::<Result<_>>().map(Latencies)
}

/// Gathers one token in each `INTERVAL`. Returns the latencies, and each token's checksum.
fn decode(
    engine: &Engine,
    subject: &Subject,
    requests: Requests<'_>,
    keep_going: impl Fn(usize) -> bool,
) -> Result<(Latencies, Vec<u64>)> {
    let mut caller = Caller::new(engine, subject, 1)?;
    let mut latencies = Vec::new();
    let mut checksums = Vec::new();
    for index in indices(requests, keep_going) {
        let due = Instant::now() + INTERVAL;
        latencies.push(caller.gather(engine, &requests.get(index))?);
        checksums.push(caller.checksum()?);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
    }
    Ok((Latencies(latencies), checksums))
}
