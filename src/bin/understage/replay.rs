//! `understage replay`: a routing trace through the expert slots.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use understage::{Acquire, Buffer, Checkpoint, Engine, ExpertBank, ExpertConfig, Policy};

use crate::input::{self, Trace, TraceHeader};
use crate::output::Output;
use crate::timing::{Stopwatch, Timing};
use crate::{serving, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face folder, a GGUF file, or the first file of a split GGUF
    checkpoint: PathBuf,
    /// JSON Lines, plain or gzipped: a header with layers, experts and top_k, then a line a step
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// Slots in each layer
    #[arg(long, value_name = "N", required_unless_present = "config")]
    slots: Option<usize>,
    /// A ceiling on slots and staging together
    #[arg(long, value_name = "M", required_unless_present = "config")]
    cache_mib: Option<u64>,
    /// Who is evicted: lru
    #[arg(long, value_name = "NAME")]
    policy: Option<Policy>,
    /// Write, for every id in the trace, that expert's planes as read back from its slot
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    serving: serving::Options,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut config = arguments.serving.config()?;
    config.rows.enabled = false;
    let from_flags =
        arguments.slots.zip(arguments.cache_mib).map(|(slots, mib)| ExpertConfig::new(slots, mib));
    let mut experts = config
        .experts
        .or(from_flags)
        .context("give --slots and --cache-mib, or an [experts] table in --config")?;
    experts.slots = arguments.slots.unwrap_or(experts.slots);
    experts.cache_mib = arguments.cache_mib.unwrap_or(experts.cache_mib);
    experts.policy = arguments.policy.unwrap_or(experts.policy);
    config.experts = Some(experts);

    let checkpoint = Checkpoint::open(&arguments.checkpoint)?;
    let banks = checkpoint.expert_banks();
    ensure!(
        !banks.is_empty(),
        "{} has no routed experts to replay{}",
        arguments.checkpoint.display(),
        serving::notes(&checkpoint)
    );
    let trace = input::read(&arguments.trace, |text| trace_for(banks, text))?;

    let engine = serving::open(&checkpoint, &config)?;
    let inputs = [arguments.checkpoint.as_path(), &arguments.trace];
    let mut output = arguments.out.as_deref().map(|path| Output::create(path, &inputs)).transpose()?;
    let timing = drive(&engine, trace.acquires(), |_, _, planes| match &mut output {
        Some(output) => planes.iter().try_for_each(|plane| output.write_buffer(plane, plane.len())),
        None => Ok(()),
    })?;
    output.map_or(Ok(()), Output::commit)?;

    let (requests, misses, seconds) =
        (engine.stats().expert_requests, engine.stats().expert_misses, timing.seconds);
    let figures = json!({ "requests": requests, "misses": misses, "seconds": seconds });
    arguments.serving.report(
        &engine,
        figures,
        &format!("{requests} experts in {seconds:.3} s; {misses} missed"),
    )
}

fn trace_for(banks: &[ExpertBank], text: &str) -> Result<Trace> {
    let trace = Trace::parse(text)?;
    let TraceHeader { layers, experts, .. } = trace.header;
    ensure!(
        layers <= banks.len(),
        "it has {layers} layers, but the checkpoint has {} routed layers",
        banks.len()
    );
    for bank in &banks[..layers] {
        let (layer, held) = (bank.layer(), bank.experts());
        ensure!(
            experts <= held,
            "it routes among {experts} experts, but layer {layer} of the checkpoint has {held}"
        );
    }
    Ok(trace)
}

/// Acquires and releases in order. `consume` gets each id's bank, the id, and its slot's planes.
pub fn drive<'a>(
    engine: &Engine,
    acquires: impl ExactSizeIterator<Item = (usize, &'a [u32])>,
    mut consume: impl FnMut(&ExpertBank, u32, &[Buffer]) -> Result<()>,
) -> Result<Timing> {
    let mut stopwatch = Stopwatch::start();
    for (index, ids) in terminal::progress(acquires.len() as u64, "layers").wrap_iter(acquires) {
        terminal::check_interrupt()?;
        let bank = &engine.checkpoint().expert_banks()[index];
        let lease = stopwatch.time(|| engine.acquire(&Acquire::new(bank.layer(), ids)))?;
        for (&id, &slot) in ids.iter().zip(lease.slots()) {
            consume(bank, id, lease.planes(slot).context("a lease lacks one of its own slots")?)?;
        }
    }
    Ok(stopwatch.stop())
}
