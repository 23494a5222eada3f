//! What one model gives in one memory figure: its plan, and from that its speed.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use understage::unstable::lab::MissCounter;
use understage::unstable::monitor::reuse;
use understage::unstable::{Application, Footprint, Overrides, Source};
use understage::{Checkpoint, ExpertBank, usable_host_bytes};

use super::disk::Disk;
use super::processor::Processor;
use super::source::Contents;
use super::work::Work;
use crate::input::Trace;
use crate::planning::Planned;
use crate::slots::Slots;
use crate::terminal;

/// About the first request of a coding agent.
pub const PROMPT_TOKENS: u64 = 8000;
/// The range, as multiples of the likeliest speed. A short answer misses more than a long one, so it leans low.
const RANGE: [f64; 2] = [0.68, 1.35];
/// The share of the shorter of reading and computing that does not overlap the longer.
const UNHIDDEN_SHARE: f64 = 0.5;
/// A model fits in memory if it does with this context, unless another is given.
pub const USUAL_CONTEXT: u64 = 4096;
const USUAL_PASS: u64 = 512;

/// What the user has asked about.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub settings: &'a Source,
    /// `None` for what is free.
    pub memory: Option<ByteSize>,
    pub context: Option<u64>,
    /// This process, before it took any memory for itself.
    pub machine: Footprint,
}

pub struct Sizing {
    memory_bytes: u64,
    context: Option<u64>,
    pub planned: Planned,
    fits_memory: bool,
    /// The tokens of a long prompt in each pass, and the share of the experts that is in memory meanwhile. It is
    /// `None` if the memory or the model has no room for that prompt.
    prompt: Option<(u64, f64)>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    Disk,
    Processor,
}

#[derive(Serialize)]
pub struct Forecast {
    pub memory_bytes: u64,
    /// Whether all its weights do, with the context.
    pub fits_memory: bool,
    #[serde(flatten)]
    pub slots: Slots,
    /// The likeliest speed. Without a range, it is only the most that is possible.
    pub tokens_per_second: f64,
    pub tokens_per_second_range: Option<[f64; 2]>,
    pub limit: Limit,
    read_seconds_per_token: f64,
    compute_seconds_per_token: f64,
    bytes_per_token: f64,
    pub prompt_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    requests: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    misses: Option<usize>,
}

impl Sizing {
    pub fn new(contents: &Contents, question: Question<'_>) -> Result<Self> {
        let checkpoint = &contents.checkpoint;
        let folder_cache = question.context.unwrap_or(0).saturating_mul(contents.folder_cache_bytes);
        let Question { context, machine, .. } = question;
        let given = question.memory.map(|size| size.0).or(question
            .settings
            .load(&Overrides::default())?
            .memory
            .total);
        let plan = |context: Option<u64>| -> Result<(u64, Planned)> {
            let mut application = Application::with_context(checkpoint, context);
            if let Application::Process(footprint) = &mut application {
                footprint.held_bytes = footprint.held_bytes.saturating_add(folder_cache);
            }
            let free = match application {
                Application::Process(footprint) => machine
                    .free_bytes
                    .zip(machine.capacity_bytes)
                    .map(|(free, capacity)| footprint.figure_for_free(free, capacity)),
                _ => usable_host_bytes(),
            };
            let figure = given.or(free).context("the free memory cannot be found; give --memory")?;
            let mut config = question
                .settings
                .load(&Overrides { memory: Some(ByteSize(figure)), ..Overrides::default() })?;
            // Only under an engine do the tables take a part of the figure. Otherwise it is `replay`'s.
            config.rows.enabled &= matches!(application, Application::Process(_));
            let planned = Planned::under(application, checkpoint, &config).map_err(|error| match given {
                Some(_) => anyhow::Error::from(error),
                None => anyhow::anyhow!(error.to_string().replacen(" is given,", " is free,", 1)),
            });
            Ok((figure, planned?))
        };
        let (memory_bytes, planned) = plan(context)?;

        let shape = Application::context_of(checkpoint);
        let room_beside = |bytes: u64| match Application::typical(checkpoint) {
            Application::Process(footprint) => {
                let free_bytes = machine.free_bytes.filter(|_| given.is_none());
                let free_bytes = free_bytes.map(|free| free.saturating_sub(footprint.held_bytes));
                Footprint { working_bytes: bytes, free_bytes, ..footprint }.room(given)
            }
            _ => None,
        };
        let expert_bytes = expert_bytes(checkpoint);
        let served_bytes: u64 = checkpoint
            .external_tensors()
            .map(|tensor| tensor.range())
            .map(|range| range.end - range.start)
            .sum();
        let context_bytes = shape.map_or(folder_cache, |shape| {
            let longest = Some(shape.trained_tokens).filter(|&tokens| tokens > 0).unwrap_or(USUAL_CONTEXT);
            let tokens = context.unwrap_or(USUAL_CONTEXT.min(longest));
            shape.bytes_with_pass(tokens, USUAL_PASS)
        });
        let fits_memory = room_beside(served_bytes.saturating_add(context_bytes)).is_some();

        let prompt = || {
            let shape = shape.filter(|shape| !(1..PROMPT_TOKENS).contains(&shape.trained_tokens))?;
            let tokens = context.unwrap_or(0).max(PROMPT_TOKENS);
            plan(Some(tokens)).ok()?;
            let room = room_beside(0)?;
            let pass = room
                .beside_context(shape.cache_bytes(tokens))
                .for_pass(tokens.min(understage::unstable::speeds::LEAST_WANTED_PASS), |pass| {
                    shape.working_bytes(pass, tokens)
                });
            let taken =
                shape.cache_bytes(PROMPT_TOKENS / 2).saturating_add(shape.working_bytes(pass, PROMPT_TOKENS));
            Some((pass, (room.0.saturating_sub(taken) as f64 / expert_bytes.max(1.0)).min(1.0)))
        };
        Ok(Self { memory_bytes, context, prompt: prompt(), planned, fits_memory })
    }

    /// Whether the plan reads this bank from the disk.
    pub fn serves(&self, bank: &ExpertBank) -> bool {
        let pools = &self.planned.plan.slot_pools;
        pools.iter().any(|pool| !pool.chunk_experts && pool.layers.contains(&bank.layer()))
    }

    pub fn forecast(
        &self,
        checkpoint: &Checkpoint,
        work: &Work,
        trace: Option<&Trace>,
        (disk, processor): (&Disk, &Processor),
    ) -> Result<Forecast> {
        let banks = checkpoint.expert_banks();
        let mut slots = Slots::new(checkpoint, &self.planned.plan.slot_pools);
        // For each bank, or for each acquire of a trace: the experts that one token must read.
        let mut reads: Vec<(&ExpertBank, f64)> = Vec::new();
        let mut counts = None;
        if let Some(trace) = trace {
            let is_served: Vec<bool> = banks.iter().map(|bank| self.serves(bank)).collect();
            let mut counter = MissCounter::new(checkpoint, self.planned.config())?;
            let (requests, misses) = counts.insert((0, 0));
            for (index, ids) in trace.acquires().filter(|(index, ids)| is_served[*index] && !ids.is_empty()) {
                terminal::check_interrupt()?;
                let (requested, missed) = counter.acquire(index, ids)?;
                *requests += requested;
                *misses += missed;
                reads.push((&banks[index], missed as f64));
            }
        } else {
            for bank in banks.iter().filter(|bank| self.serves(bank)) {
                let top_k =
                    bank.top_k().context("it does not say how many experts a token takes; give a --trace")?;
                let routed = f64::from(top_k) / f64::from(bank.experts());
                reads.push((bank, f64::from(top_k) * reuse::missed_share(slots.resident_share, routed)));
            }
        }
        if self.fits_memory {
            reads.clear();
            slots.resident_share = 1.0;
        }
        let tokens = trace.map_or(1, Trace::steps);
        ensure!(tokens > 0, "the trace has no steps");
        let per_token = |of: &dyn Fn(&ExpertBank, f64) -> f64| {
            reads.iter().fold(0.0, |sum, &(bank, misses)| sum + of(bank, misses)) / tokens as f64
        };

        let reading = per_token(&|bank, misses| disk.seconds(bank, misses));
        let is_whole_model = matches!(Application::typical(checkpoint), Application::Process(_));
        let computing =
            if is_whole_model { work.token_seconds(processor, self.context.unwrap_or(0)) } else { 0.0 };
        let tokens_per_second = 1.0 / together(reading, computing);
        let prompt_seconds = self.prompt.map(|(pass, held)| {
            let passes = PROMPT_TOKENS.div_ceil(pass) as f64;
            // The first pass finds nothing in memory.
            let reading =
                expert_bytes(checkpoint) * (1.0 + (passes - 1.0) * (1.0 - held)) / disk.bytes_per_second;
            together(
                if self.fits_memory { 0.0 } else { reading },
                work.prompt_seconds(processor, PROMPT_TOKENS),
            )
        });
        Ok(Forecast {
            memory_bytes: self.memory_bytes,
            fits_memory: self.fits_memory,
            slots,
            tokens_per_second,
            tokens_per_second_range: Application::context_of(checkpoint)
                .map(|_| RANGE.map(|factor| factor * tokens_per_second)),
            limit: if reading > computing { Limit::Disk } else { Limit::Processor },
            read_seconds_per_token: reading,
            compute_seconds_per_token: computing,
            bytes_per_token: per_token(&|bank, misses| misses * bank.expert_bytes() as f64),
            prompt_seconds,
            requests: counts.map(|(requests, _)| requests),
            misses: counts.map(|(_, misses)| misses),
        })
    }
}

fn together(reading: f64, computing: f64) -> f64 {
    reading.max(computing) + UNHIDDEN_SHARE * reading.min(computing)
}

fn expert_bytes(checkpoint: &Checkpoint) -> f64 {
    checkpoint.expert_banks().iter().map(|bank| f64::from(bank.experts()) * bank.expert_bytes() as f64).sum()
}
