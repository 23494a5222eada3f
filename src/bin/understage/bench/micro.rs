//! What needs no disk: a cached token, and decoding.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use understage::unstable::lab::Fp8Rows;
use understage::{DecoderKind, Pipeline};

use super::Text;
use super::subject::{Caller, Subject};
use super::texts::{PREFILL_TOKENS, Requests};
use crate::timing::Latencies;

/// The row counts of two Qwen requests: a batched decode step, whose rows stay in the processor's cache, and
/// a prefill.
pub const FP8_ROWS: [usize; 2] = [32 * 16, PREFILL_TOKENS * 16];

pub fn cached(subject: &Subject, asked: Option<usize>) -> Result<Value> {
    let mut config = subject.config.clone();
    config.pipeline = Pipeline::inline();
    config.io.keep_alive_ms = 0;
    let engine = subject.cold_engine(&config)?;
    let tokens = subject.tokens(Text::Prose, asked.unwrap_or(PREFILL_TOKENS).min(PREFILL_TOKENS))?;
    let whole = Requests::chunks(&tokens, tokens.len());
    let steps = Requests::chunks(&tokens, 1);
    Caller::new(&engine, subject, tokens.len())?.gather(&engine, &whole.get(0))?;

    let mut caller = Caller::new(&engine, subject, 1)?;
    let before = engine.stats().reads;
    let latencies = (0..steps.count()).map(|index| caller.gather(&engine, &steps.get(index)));
    let latencies = Latencies(latencies.collect::<Result<_>>()?);
    let read_us = Latencies(subject.drive.single_reads(tokens.len(), Duration::ZERO)?).percentile_us(50);
    let mut result = latencies.summary(1);
    result["reads"] = (engine.stats().reads - before).into();
    result["disk_read_p50_us"] = read_us.into();
    result["ratio"] = (latencies.percentile_us(50) / read_us).into();
    Ok(result)
}

pub fn fp8(decoder: DecoderKind) -> Result<Value> {
    let mut results = Vec::new();
    for count in FP8_ROWS {
        for mut rows in Fp8Rows::both(count, decoder)? {
            let mut sides = [Fp8Rows::decode, Fp8Rows::copy].map(|pass| (pass, Latencies::default()));
            for _ in 0..15 {
                for (pass, latencies) in &mut sides {
                    // An untimed pass first, to warm the processor's cache for this side.
                    pass(&mut rows);
                    let started = Instant::now();
                    pass(&mut rows);
                    latencies.0.push(started.elapsed());
                }
            }
            let [decode, copy] =
                sides.map(|(_, latencies)| rows.output_bytes() as f64 / latencies.percentile_us(50) * 1e6);
            results.push(json!({
                "codec": rows.codec(),
                "rows": count,
                "decode_bytes_per_second": decode,
                "memcpy_bytes_per_second": copy,
                "ratio": decode / copy,
            }));
        }
    }
    Ok(results.into())
}
