//! Turns a memory figure into each engine's part of it, or into the least figure that would do.

use std::fmt;

use bytesize::{ByteSize, GIB, MIB};

use super::shares::{self, *};
use super::{Plan, Served};
use crate::checkpoint::{Checkpoint, WholeModel};
use crate::config::Config;
use crate::engine::Platform;
use crate::error::{Error, Result, ensure, error};

/// What the memory figure is for.
#[derive(Debug, Clone, Copy)]
pub enum Application {
    /// Understage alone, as a library in someone else's program. With no figure, each engine has its defaults.
    Library,
    /// The same, in a server whose own cache takes what is left. With no figure, the experts get a share of
    /// these spare bytes.
    Server(u64),
    /// The whole process that runs a model. With no figure, it may have what is free.
    Process(Footprint),
}

/// What a process has beside its engines, as its adapter measures it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Footprint {
    /// What is resident now.
    pub held_bytes: u64,
    /// The dense weights that are not among those yet.
    pub dense_bytes: u64,
    /// What else it has allocated, or is known to allocate later, and has not written to yet.
    pub working_bytes: u64,
    /// Whether its context is allocated as it grows, and so is in none of these.
    pub has_growing_context: bool,
    /// How much more it could take now, if that is known.
    pub free_bytes: Option<u64>,
}

impl Application {
    /// What would run this checkpoint, for a plan that is made beforehand: llama.cpp with a context of 4,096
    /// tokens, or transformers. A checkpoint that lacks the dense weights is only for the library.
    pub fn typical(checkpoint: &Checkpoint) -> Self {
        const LLAMA_CPP_BYTES: u64 = 80 * MIB;
        const TORCH_BYTES: u64 = 768 * MIB;
        const CONTEXT_TOKENS: u64 = 4096;
        const BATCH_TOKENS: u64 = 512;
        let dense = Footprint { dense_bytes: checkpoint.dense_bytes(), ..Footprint::default() };
        match checkpoint.whole_model() {
            None => Self::Library,
            Some(WholeModel::Gguf { cache_bytes_per_token, logit_bytes_per_token }) => {
                let context = cache_bytes_per_token.saturating_mul(CONTEXT_TOKENS);
                let batch = logit_bytes_per_token.saturating_mul(BATCH_TOKENS);
                let working_bytes = context.saturating_add(batch);
                Self::Process(Footprint { held_bytes: LLAMA_CPP_BYTES, working_bytes, ..dense })
            }
            Some(WholeModel::Folder) => {
                Self::Process(Footprint { held_bytes: TORCH_BYTES, has_growing_context: true, ..dense })
            }
        }
    }
}

impl Footprint {
    /// Whether the dense weights and a context fit, with nothing served. Give a whole model as `dense_bytes`.
    pub fn fits(&self, memory: Option<u64>) -> bool {
        let spare = FITTING_SPARE_BYTES + self.dense_bytes / FITTING_SPARE_SHARE;
        let limits = memory.into_iter().chain(self.usable_total());
        limits.min().is_some_and(|limit| self.taken() + spare <= limit)
    }

    fn taken(&self) -> u64 {
        self.held_bytes.saturating_add(self.dense_bytes).saturating_add(self.working_bytes)
    }

    /// The figure that stands for "what is free".
    fn usable_total(&self) -> Option<u64> {
        self.free_bytes.map(|free| self.held_bytes + shares::usable(free))
    }

    /// Whether the machine has the memory that a figure plans with.
    fn has_room_for(&self, total: u64) -> bool {
        self.free_bytes.is_none_or(|free| total.saturating_sub(margin(total)) <= self.held_bytes + free)
    }

    /// All of `total` that is not for the engines.
    fn kept(&self, total: u64) -> u64 {
        let left = total.saturating_sub(self.taken());
        let context = if self.has_growing_context { left / GROWING_CONTEXT_SHARE } else { 0 };
        self.taken().saturating_add(context + margin(total))
    }

    /// The least figure that leaves the engines so much.
    fn total_for(&self, engine_bytes: u64) -> u64 {
        let needed = engine_bytes.saturating_add(self.held_bytes / VARIATION_SHARE);
        let mut total = 0;
        // What is kept grows with the figure, but far more slowly, so this ends after a few rounds.
        while total < needed.saturating_add(self.kept(total)) {
            total = needed.saturating_add(self.kept(total));
        }
        total
    }
}

fn margin(total: u64) -> u64 {
    MARGIN_BYTES + total / MARGIN_SHARE
}

/// A memory figure, divided. It is displayed as what the application keeps of it.
#[derive(Debug, Clone)]
pub struct Budget {
    /// What to open each engine with.
    pub configs: Vec<Config>,
    /// For a whole process, the figure that was used, and its footprint.
    process: Option<(u64, Footprint)>,
    /// The figure that was given, if the machine has no room for it.
    unmet: Option<u64>,
}

impl Budget {
    /// Divides the `memory` that the engines' configurations have in common. The application's own needs come off
    /// it first. Then each engine gets the least that works, and its part of the rest.
    ///
    /// Too small a figure is an [`ErrorKind::Capacity`](crate::ErrorKind::Capacity), which names the least.
    pub fn divide(application: Application, engines: &[(&Checkpoint, Config)]) -> Result<Self> {
        let given = engines.iter().filter_map(|(_, config)| config.memory.total).min();
        let needs = engines.iter().map(|(checkpoint, config)| Need::of(checkpoint, config));
        let needs: Vec<Need> = needs.collect::<Result<_>>()?;
        let mut configs: Vec<Config> = engines.iter().map(|(_, config)| config.clone()).collect();

        let (total, footprint) = match application {
            Application::Library => (given, None),
            Application::Server(spare_bytes) => {
                let is_open = needs.iter().any(|need| need.open_expert_bytes > 0);
                (given.or(is_open.then_some(spare_bytes / SERVER_SHARE)), None)
            }
            Application::Process(footprint) => {
                let total = given.filter(|&given| footprint.has_room_for(given)).or(footprint.usable_total());
                (total, Some(footprint))
            }
        };
        let Some(total) = total else {
            let is_sized = footprint.is_none() || needs.iter().all(|need| need.open_expert_bytes == 0);
            ensure!(is_sized, Config, "the free memory cannot be found; give a memory figure");
            return Ok(Self { configs, process: None, unmet: None });
        };

        let least = needs.iter().map(|need| need.least_bytes).fold(0, u64::saturating_add);
        let for_engines = total.saturating_sub(footprint.map_or(0, |footprint| footprint.kept(total)));
        if for_engines < least {
            return Err(too_little(total, given == Some(total), footprint, &needs));
        }
        // An engine refuses to take more than this of what is free.
        let usable = footprint.and_then(|footprint| footprint.free_bytes).map_or(u64::MAX, shares::usable);
        let parts = share_out(for_engines.min(usable).saturating_sub(least), &needs);
        for ((config, need), part) in configs.iter_mut().zip(&needs).zip(parts) {
            // Only experts gain from taking all that is free.
            if given.is_some() || need.open_expert_bytes > 0 {
                config.memory.total = Some(need.least_bytes + part);
            }
        }
        let unmet = given.filter(|&given| given > total);
        Ok(Self { configs, process: footprint.map(|footprint| (total, footprint)), unmet })
    }

    /// The part of the figure that the application keeps: its program, dense weights, context and margin.
    pub fn application_bytes(&self) -> u64 {
        self.process.map_or(0, |(total, footprint)| footprint.kept(total))
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(unmet) = self.unmet {
            write!(f, "{} is more than there is room for; ", ByteSize(unmet))?;
        }
        match self.process {
            Some((total, footprint)) => {
                write!(f, "of {}, {}", ByteSize(total), describe_kept(total, footprint))
            }
            None => f.write_str("the memory is Understage's alone"),
        }
    }
}

fn describe_kept(total: u64, footprint: Footprint) -> String {
    let [dense, other] = [footprint.dense_bytes, footprint.kept(total) - footprint.dense_bytes].map(ByteSize);
    if dense.0 == 0 {
        return format!("the program with its dense weights and context takes {other}");
    }
    format!("the dense weights take {dense} and the program with its context {other}")
}

/// What one engine must have, and could use.
pub(super) struct Need {
    least_bytes: u64,
    /// What those are for.
    parts: Vec<String>,
    /// The setting that has fixed the number of slots, if one has.
    sized_by: Option<String>,
    /// The size of all its experts, if the figure is to decide how many are in memory.
    open_expert_bytes: u64,
    has_tables: bool,
}

impl Need {
    fn of(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        let mut config = config.clone();
        config.memory.total = Some(u64::MAX);
        Ok(Plan::without_opening(checkpoint, &config, &Platform::system())?.1.need)
    }

    pub fn new(served: &Served<'_>, least_bytes: u64, parts: Vec<String>) -> Self {
        let sized_by = served.experts.as_ref().and_then(|experts| experts.sized_by());
        let open_expert_bytes = if sized_by.is_none() { served.expert_bytes() } else { 0 };
        Self { least_bytes, parts, sized_by, open_expert_bytes, has_tables: !served.tables.is_empty() }
    }

    /// What is left of an engine's own figure once it has the least.
    pub fn left_of(&self, total: u64) -> Result<u64> {
        total
            .checked_sub(self.least_bytes)
            .ok_or_else(|| too_little(total, true, None, std::slice::from_ref(self)))
    }
}

/// Each engine's part of `rest`. Those with experts share by their size, after the others' row caches.
fn share_out(rest: u64, needs: &[Need]) -> Vec<u64> {
    let all_expert_bytes: u128 = needs.iter().map(|need| u128::from(need.open_expert_bytes)).sum();
    if all_expert_bytes == 0 {
        let takers = needs.iter().filter(|need| need.has_tables).count();
        let is_taker = |need: &Need| need.has_tables || takers == 0;
        let each = rest / needs.iter().filter(|need| is_taker(need)).count().max(1) as u64;
        return needs.iter().map(|need| if is_taker(need) { each } else { 0 }).collect();
    }
    let is_for_rows = |need: &Need| need.has_tables && need.open_expert_bytes == 0;
    let row_caches = needs.iter().filter(|need| is_for_rows(need)).count() as u64;
    let for_rows = shares::for_rows(rest / row_caches.max(1));
    let for_experts = u128::from(rest - for_rows * row_caches);
    let part = |need: &Need| match need.open_expert_bytes {
        _ if is_for_rows(need) => for_rows,
        bytes => (for_experts * u128::from(bytes) / all_expert_bytes) as u64,
    };
    needs.iter().map(part).collect()
}

fn too_little(total: u64, is_given: bool, footprint: Option<Footprint>, needs: &[Need]) -> Error {
    let engine_bytes = needs.iter().map(|need| need.least_bytes).fold(0, u64::saturating_add);
    let least = footprint.map_or(engine_bytes, |footprint| footprint.total_for(engine_bytes));
    let settings = needs.iter().find_map(|need| need.sized_by.as_deref()).unwrap_or("these settings");
    let parts = needs.iter().flat_map(|need| &need.parts).map(String::as_str).collect::<Vec<_>>().join(", ");
    let detail = match footprint {
        Some(footprint) => format!(": {}", describe_kept(least, footprint)),
        None => format!(" ({parts})"),
    };
    error!(
        Capacity,
        "too little memory: {} is {}, expected at least {} for this model with {settings}{detail}",
        ByteSize(total),
        if is_given { "given" } else { "free" },
        rounded_up(least)
    )
}

/// A size that is enough for `bytes`, as a person would type it.
fn rounded_up(bytes: u64) -> String {
    if bytes <= 10 * GIB {
        format!("{} MiB", bytes.div_ceil(MIB))
    } else {
        format!("{:.1} GiB", (bytes as f64 / GIB as f64 * 10.0).ceil() / 10.0)
    }
}
