//! `understage estimate`: the slots that some memory gives, and the tokens a second that this disk then allows.

mod speed;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;
use speed::Speed;
use understage::unstable::lab::MissCounter;
use understage::unstable::{Application, Overrides, Source};
use understage::{Checkpoint, ExpertBank, SlotPool};

use crate::input::{self, Trace};
use crate::planning::Planned;
use crate::slots::Slots;
use crate::{hub, replay, serving, terminal, warnings};

const ASSUMPTION: &str = "every expert is equally likely for every token; real routing repeats itself and misses less, \
                          so give a --trace for a closer figure";

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face folder, a GGUF file, or the id of a model in the Hugging Face cache
    checkpoint: PathBuf,
    /// The memory figure, such as 8GiB; give several sizes to compare them
    #[arg(long, value_name = "SIZE[,SIZE...]", value_delimiter = ',', required = true)]
    memory: Vec<ByteSize>,
    /// Count the misses of this routing, as `experts.record` writes it
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// A deployment's TOML file, for its other settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Estimate {
    memory_bytes: u64,
    #[serde(flatten)]
    slots: Slots,
    tokens_per_second: f64,
    bytes_per_token: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    requests: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    misses: Option<usize>,
}

/// The sums over some acquires.
#[derive(Default)]
struct Cost {
    seconds: f64,
    bytes: f64,
}

impl Cost {
    fn add(&mut self, bank: &ExpertBank, misses: f64, speed: &Speed) {
        self.seconds += speed.seconds(bank, misses);
        self.bytes += misses * bank.expert_bytes() as f64;
    }
}

/// The plan for one size.
struct Sizing {
    memory_bytes: u64,
    planned: Planned,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let source = Source::read(arguments.config.as_deref())?;
    let config = source.load(&Overrides::default())?;
    let path = hub::resolve(&arguments.checkpoint)?;
    let checkpoint = Checkpoint::open(&path)?;
    checkpoint.warnings().iter().for_each(|warning| warnings::print(warning));
    let banks = checkpoint.expert_banks();
    ensure!(!banks.is_empty(), "{} has no routed experts{}", path.display(), serving::notes(&checkpoint));
    let read_trace = |path| input::read(path, |text| replay::trace_for(banks, text));
    let trace = arguments.trace.as_deref().map(read_trace).transpose()?;
    ensure!(trace.as_ref().is_none_or(|trace| trace.steps() > 0), "the trace has no steps");
    ensure!(
        trace.is_some() || banks.iter().all(|bank| bank.top_k().is_some()),
        "{} does not say how many experts a token takes; give a --trace",
        path.display()
    );

    let mut sizings = Vec::new();
    for &size in &arguments.memory {
        let mut config = source.load(&Overrides { memory: Some(size), ..Overrides::default() })?;
        // Only under an engine do the tables take a part of the figure. Otherwise it is `replay`'s.
        config.rows.enabled &= matches!(Application::typical(&checkpoint), Application::Process(_));
        sizings.push(Sizing { memory_bytes: size.0, planned: Planned::new(&checkpoint, &config)? });
    }
    let first_served = banks.iter().find(|bank| sizings[0].pool_of(bank).is_some());
    terminal::defer_interrupts()?;
    let speed =
        Speed::measure(&checkpoint, first_served.context("experts.layers serves no layer")?, &path, &config)?;
    let estimates = sizings.iter().map(|sizing| sizing.estimate(&checkpoint, trace.as_ref(), &speed));
    let estimates: Vec<Estimate> = estimates.collect::<Result<_>>()?;

    let assumption = trace.is_none().then_some(ASSUMPTION);
    if arguments.json {
        return terminal::print(json!({
            "sizes": estimates,
            "assumption": assumption,
            "bytes_per_second": speed.bytes_per_second(),
            "dense_bytes": checkpoint.dense_bytes(),
        }));
    }
    print_table(&estimates)?;
    terminal::print(format_args!(
        "\nThis disk reads experts at {}/s. Computing takes time on top.",
        ByteSize(speed.bytes_per_second() as u64)
    ))?;
    let budget = &sizings[0].planned.budget;
    if budget.application_bytes() > 0 {
        terminal::print(format_args!("The memory is for the whole process: {budget}."))?;
    }
    assumption.map_or(Ok(()), |assumption| terminal::print(format_args!("It assumes that {assumption}.")))
}

impl Sizing {
    fn pool_of(&self, bank: &ExpertBank) -> Option<&SlotPool> {
        self.planned
            .plan
            .slot_pools
            .iter()
            .find(|pool| !pool.chunk_experts && pool.layers.contains(&bank.layer()))
    }

    fn estimate(&self, checkpoint: &Checkpoint, trace: Option<&Trace>, speed: &Speed) -> Result<Estimate> {
        let banks = checkpoint.expert_banks();
        let is_served: Vec<bool> = banks.iter().map(|bank| self.pool_of(bank).is_some()).collect();
        let slots = Slots::new(checkpoint, &self.planned.plan.slot_pools);
        let mut cost = Cost::default();
        let mut requests = 0;
        let mut misses = 0;
        if let Some(trace) = trace {
            let mut counter = MissCounter::new(checkpoint, self.planned.config())?;
            for (index, ids) in trace.acquires().filter(|(index, ids)| is_served[*index] && !ids.is_empty()) {
                terminal::check_interrupt()?;
                let (requested, missed) = counter.acquire(index, ids)?;
                requests += requested;
                misses += missed;
                cost.add(&banks[index], missed as f64, speed);
            }
        } else {
            for bank in banks.iter().filter(|bank| self.pool_of(bank).is_some()) {
                cost.add(bank, f64::from(bank.top_k().unwrap_or(1)) * (1.0 - slots.resident_share), speed);
            }
        }
        let tokens = trace.map_or(1, Trace::steps) as f64;
        Ok(Estimate {
            memory_bytes: self.memory_bytes,
            slots,
            tokens_per_second: tokens / cost.seconds,
            bytes_per_token: cost.bytes / tokens,
            requests: trace.map(|_| requests),
            misses: trace.map(|_| misses),
        })
    }
}

fn print_table(estimates: &[Estimate]) -> Result<()> {
    let print = |[memory, slots, resident, missed, read, speed]: [&str; 6]| {
        terminal::print(format_args!("{memory:>10}{slots:>15}{resident:>10}{missed:>8}{read:>14}{speed:>10}"))
    };
    print(["memory", "slots a layer", "resident", "missed", "read a token", "tokens/s"])?;
    for estimate in estimates {
        let resident_share = estimate.slots.resident_share;
        let counted =
            estimate.misses.zip(estimate.requests).map(|(misses, all)| misses as f64 / all.max(1) as f64);
        let has_reads = estimate.bytes_per_token > 0.0;
        print([
            &ByteSize(estimate.memory_bytes).to_string(),
            &estimate.slots.slots.to_string(),
            &format!("{:.0}%", 100.0 * resident_share),
            &format!("{:.1}%", 100.0 * counted.unwrap_or(1.0 - resident_share)),
            &ByteSize(estimate.bytes_per_token as u64).to_string(),
            &if has_reads { format!("{:.2}", estimate.tokens_per_second) } else { "no limit".into() },
        ])?;
    }
    Ok(())
}
