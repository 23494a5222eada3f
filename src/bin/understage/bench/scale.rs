//! Whether the time for a read, or the memory, grows with the tokens or with the table.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use understage::Dtype;
use understage::unstable::sys::process::release_free_heap;
use understage::unstable::sys::process::resident_bytes;

use super::Text;
use super::figures::{medians, number};
use super::subject::{Caller, Subject};
use super::texts::{PREFILL_TOKENS, Requests};

const MAX_TOKENS: usize = 4096;

pub fn run(subject: &Subject, tenth: Option<&Subject>, asked: Option<usize>) -> Result<Value> {
    let tokens =
        asked.map_or(subject.tokens_for(1 << 14), |asked| (asked / 10).next_power_of_two().min(MAX_TOKENS));
    // Even the shortest run fills a cache this small, so that its filling cannot look like growth.
    let cache_mib = (tokens * subject.token_bytes(Dtype::Raw)) as u64 >> 20;
    let cache_mib = cache_mib.min(subject.config.rows.cache_mib.unwrap_or(u64::MAX));
    let prefill = |subject, times| prefill(subject, tokens * times, tokens.min(PREFILL_TOKENS), cache_mib);

    // The short runs come both before and after the long one, so that drift in the drive's speed cancels out.
    let mut base = Vec::new();
    let mut small = Vec::new();
    let mut long = Value::Null;
    for turn in 0..4 {
        if turn == 2 {
            long = prefill(subject, 10)?;
        }
        base.push(prefill(subject, 1)?);
        if let Some(tenth) = tenth {
            small.push(prefill(tenth, 1)?);
        }
    }
    let median = |runs: &[Value]| medians(&runs.iter().collect::<Vec<_>>());
    let growth = |from: Value, to: Value| {
        let ratio = |key: &str| number(&to[key]) / number(&from[key]);
        json!({ "time_ratio": ratio("us_per_read"), "rss_ratio": ratio("rss_bytes"), "from": from, "to": to })
    };
    let mut result = json!({ "cache_bytes": cache_mib << 20, "tokens": growth(median(&base), long) });
    if tenth.is_some() {
        result["table"] = growth(median(&small), median(&base));
    }
    Ok(result)
}

fn prefill(subject: &Subject, count: usize, chunk: usize, cache_mib: u64) -> Result<Value> {
    let tokens = subject.tokens(Text::Unique, count)?;
    let mut config = subject.config.clone();
    config.rows.cache_mib = Some(cache_mib);
    // What earlier runs have freed must not count as this one's.
    release_free_heap();
    let engine = subject.cold_engine(&config)?;
    let requests = Requests::chunks(&tokens, chunk);
    let mut caller = Caller::new(&engine, subject, chunk)?;
    let mut seconds = 0.0;
    let mut rss_bytes = 0;
    for index in 0..requests.count() {
        seconds += caller.gather(&engine, &requests.get(index))?.as_secs_f64();
        rss_bytes = rss_bytes.max(resident_bytes().context("the resident memory cannot be found")?);
    }
    Ok(json!({
        "tokens": count,
        "table_bytes": subject.drive.bytes(),
        "us_per_read": seconds * 1e6 / engine.stats().reads as f64,
        "rss_bytes": rss_bytes,
    }))
}
