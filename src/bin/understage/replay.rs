//! `understage replay`: a routing trace through the expert slots.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use understage::unstable::Overrides;
use understage::{Acquire, Buffer, Checkpoint, Engine, ExpertBank, Lease, Policy, Priority, Sharing};

use crate::hub;
use crate::input::{self, Trace, TraceHeader};
use crate::output::Output;
use crate::slots::Slots;
use crate::timing::Timing;
use crate::{serving, terminal};

const DETAILS: &str = "\
It acquires and releases one layer after another, and needs --memory, --slots or --cache-mib, which
may come from --config. The trace's n-th layer is the n-th routed layer. To replay a batch, put
several sequences' ids one after the other, with top_k their total.

--json prints what `understage gather --help` lists for the statistics, seconds, peak_rss_bytes,
engine and stages, and these:

- requests, misses and experts_read.
- layer_stats, with layer, chunk_experts, requests and misses for each bank.
- engine.experts, with slots (the mean for a layer, without spare ones), total_slots,
  resident_share, slot_bytes, pools and layout.";

#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Arguments {
    /// A Hugging Face folder, a GGUF file, or the id of a model in the Hugging Face cache
    checkpoint: PathBuf,
    /// JSON Lines, plain or gzipped: a header with layers, experts and top_k, then a line a step
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// How many experts of each layer are kept in memory
    #[arg(long, value_name = "N", required_unless_present_any = ["config", "memory", "cache_mib"])]
    slots: Option<usize>,
    /// MiB for the experts in memory and their reads together; beside --slots, a ceiling
    #[arg(long, value_name = "M")]
    cache_mib: Option<u64>,
    /// The eviction policy: forecast or lru
    #[arg(long, value_name = "NAME")]
    policy: Option<Policy>,
    /// How the memory is shared: layer gives each layer its own, and pool shares it among the layers
    #[arg(long, value_name = "NAME")]
    sharing: Option<Sharing>,
    /// MiB of host memory that caches experts for a GPU
    #[arg(long, value_name = "M")]
    host_cache_mib: Option<u64>,
    /// Serve the first N steps as one prefill, in waves; --out gets each layer's experts once
    #[arg(long, value_name = "N", default_value = "0")]
    prefill: usize,
    /// Write, for every id in the trace, that expert's planes as they lie in memory
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    serving: serving::Options,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { slots, cache_mib, host_cache_mib, policy, sharing, .. } = *arguments;
    let flags = Overrides { slots, cache_mib, host_cache_mib, policy, sharing, ..Overrides::default() };
    let mut config = arguments.serving.config(flags)?;
    config.rows.enabled = false;
    config.experts.get_or_insert_default();

    let path = hub::resolve(&arguments.checkpoint)?;
    let checkpoint = Checkpoint::open(&path)?;
    let banks = checkpoint.expert_banks();
    ensure!(
        !banks.is_empty(),
        "{} has no routed experts to replay{}",
        arguments.checkpoint.display(),
        serving::notes(&checkpoint)
    );
    let trace = input::read(&arguments.trace, |text| trace_for(banks, text))?;

    let engine = serving::open(&checkpoint, &config)?;
    let inputs = arguments.serving.inputs([&path, &arguments.trace]);
    let mut output = arguments.out.as_deref().map(|path| Output::create(path, &inputs)).transpose()?;
    let mut write = |_: &ExpertBank, _, planes: &[Buffer]| match &mut output {
        Some(output) => planes.iter().try_for_each(|plane| output.write_buffer(plane, plane.len())),
        None => Ok(()),
    };
    let layers = trace.header.layers;
    let slots = Slots::new(&checkpoint, &engine.info().slot_pools);
    let mut acquires = trace.acquires();
    let mut prompt = vec![Vec::new(); layers];
    for (index, ids) in acquires.by_ref().take(arguments.prefill.saturating_mul(layers)) {
        prompt[index].extend(ids);
    }
    let seconds = arguments.serving.traced(&inputs, || {
        let prefill_timing = prefill(&engine, &prompt, &mut write)?;
        let decode_timing = drive(&engine, acquires, &mut write)?;
        Ok(prefill_timing.seconds + decode_timing.seconds)
    })?;
    if let Some(output) = output {
        output.commit()?;
    }

    let stats = engine.stats();
    let requests = stats.expert_requests;
    let misses = stats.expert_misses;
    let layer_stats = engine.layer_stats();
    let figures = json!({
        "requests": requests,
        "misses": misses,
        "seconds": seconds,
        "layer_stats": layer_stats,
    });
    let mut summary = format!(
        "{slots}\n{requests} experts in {seconds:.3} s; {misses} were not in memory; {} were dropped from it",
        stats.expert_evictions
    );
    if let Some(worst) = layer_stats.iter().max_by_key(|layer| layer.misses) {
        summary += &format!("; layer {} missed most, {} of {}", worst.layer, worst.misses, worst.requests);
    }
    arguments.serving.report(&engine, figures, &summary)
}

pub fn trace_for(banks: &[ExpertBank], text: &str) -> Result<Trace> {
    let trace = Trace::parse(text)?;
    check_trace(banks, &trace)?;
    Ok(trace)
}

/// Refuses a trace that asks for experts which these banks lack.
pub fn check_trace(banks: &[ExpertBank], trace: &Trace) -> Result<()> {
    let TraceHeader { layers, experts, .. } = trace.header;
    ensure!(
        layers <= banks.len(),
        "it has {layers} layers, but the checkpoint has {} routed layers",
        banks.len()
    );
    // A trace states the largest bank's experts, and the others may have fewer.
    let fits_largest = banks[..layers].iter().any(|bank| experts <= bank.experts());
    let mut routed_among = vec![if fits_largest || trace.header.is_recorded() { 0 } else { experts }; layers];
    for (index, ids) in trace.acquires() {
        routed_among[index] = ids.iter().fold(routed_among[index], |most, id| most.max(id + 1));
    }
    for (bank, experts) in banks.iter().zip(routed_among) {
        let layer = bank.layer();
        let held = bank.experts();
        ensure!(
            experts <= held,
            "it routes among {experts} experts, but layer {layer} of the checkpoint has {held}"
        );
    }
    Ok(())
}

/// Is called for each id that is served, with its bank and the planes of its slot.
pub trait Consumer: FnMut(&ExpertBank, u32, &[Buffer]) -> Result<()> {}

impl<T: FnMut(&ExpertBank, u32, &[Buffer]) -> Result<()>> Consumer for T {}

/// Acquires and releases the experts of one layer after another. Each item is a bank's index and its ids.
pub fn drive<'a>(
    engine: &Engine,
    acquires: impl ExactSizeIterator<Item = (usize, &'a [u32])>,
    mut consume: impl Consumer,
) -> Result<Timing> {
    let mut timing = Timing::default();
    for (index, ids) in terminal::progress(acquires.len() as u64, "layers").wrap_iter(acquires) {
        terminal::check_interrupt()?;
        if ids.is_empty() {
            continue;
        }
        let bank = &engine.checkpoint().expert_banks()[index];
        let lease = timing.time(|| engine.acquire(&Acquire::new(bank.layer(), ids)))?;
        read_back(bank, &lease, &mut consume)?;
    }
    Ok(timing)
}

/// `prompt` has each layer's ids for all its tokens.
fn prefill(engine: &Engine, prompt: &[Vec<u32>], mut consume: impl Consumer) -> Result<Timing> {
    let mut timing = Timing::default();
    let layers = engine.checkpoint().expert_banks().iter().zip(prompt).filter(|(_, ids)| !ids.is_empty());
    for (bank, ids) in terminal::progress(prompt.len() as u64, "layers").wrap_iter(layers) {
        let mut waves = engine.waves(&Acquire::new(bank.layer(), ids).priority(Priority::Prefill))?;
        while let Some(lease) = timing.time(|| waves.next()) {
            terminal::check_interrupt()?;
            read_back(bank, &lease?, &mut consume)?;
        }
    }
    Ok(timing)
}

fn read_back(bank: &ExpertBank, lease: &Lease, consume: &mut impl Consumer) -> Result<()> {
    for (&id, &slot) in lease.ids().iter().zip(lease.slots()) {
        consume(bank, id, lease.planes(slot).context("a lease lacks one of its own slots")?)?;
    }
    Ok(())
}
