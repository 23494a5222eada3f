//! Turns a memory figure into each engine's part of it, or into the least figure that would do.

use std::fmt;

use bytesize::{ByteSize, GIB, MIB};

use super::shares::{self, *};
use super::{Application, Footprint, Plan, Served};
use crate::checkpoint::Checkpoint;
use crate::config::{Ceiling, Config};
use crate::engine::Platform;
use crate::error::{Error, Result, ensure, error};

/// A memory figure, divided. It is displayed as what the application keeps of it.
#[derive(Debug, Clone)]
pub struct Budget {
    /// What to open each engine with.
    pub configs: Vec<Config>,
    /// For a whole process, the figure that was used, and its footprint.
    process: Option<(u64, Footprint)>,
    /// The figure that was given, if the machine has no room for it.
    unmet: Option<u64>,
    /// What the application has yet to write to, and the least for the engines.
    needed: u64,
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
            Application::Process(footprint) => (footprint.total(given), Some(footprint)),
        };
        let Some(total) = total else {
            let is_sized = footprint.is_none() || needs.iter().all(|need| need.open_expert_bytes == 0);
            ensure!(is_sized, Config, "the free memory cannot be found; give a memory figure");
            return Ok(Self { configs, process: None, unmet: None, needed: 0 });
        };

        let least = needs.iter().map(|need| need.least_bytes).fold(0, u64::saturating_add);
        let left_by =
            |footprint: Option<Footprint>| total.saturating_sub(footprint.map_or(0, |own| own.kept(total)));
        if left_by(footprint) < least {
            return Err(too_little(total, given == Some(total), footprint, &needs));
        }
        let needed = footprint.map_or(0, |footprint| footprint.kept(total) - footprint.held_bytes) + least;
        let is_measured = configs.iter().all(|config| config.memory.elastic != Some(false));
        let capacity = footprint.and_then(|footprint| footprint.capacity_bytes).filter(|_| is_measured);
        let is_elastic = capacity.is_some() && needs.iter().any(|need| need.open_expert_bytes > 0);
        let footprint =
            footprint.map(|all| if is_elastic { Footprint { working_bytes: 0, ..all } } else { all });
        // An engine refuses to take more than this of what is free.
        let usable = footprint.and_then(|footprint| footprint.free_bytes).map_or(u64::MAX, shares::usable);
        let rest = left_by(footprint).min(usable).saturating_sub(least);
        let parts =
            share_out(if capacity.is_some() && !is_elastic { rest / FIXED_SHARE } else { rest }, &needs);
        for ((config, need), part) in configs.iter_mut().zip(&needs).zip(parts) {
            // Only experts gain from taking all that is free.
            if given.is_some() || need.open_expert_bytes > 0 {
                config.memory.total = Some(need.least_bytes + part);
            }
            if let Some(capacity) = capacity {
                let most_bytes = given.unwrap_or(capacity).min(capacity);
                config.memory.ceiling = Some(Ceiling { figure: given, most_bytes });
                config.memory.elastic = Some(need.open_expert_bytes > 0);
            }
        }
        let unmet = given.filter(|&given| given > total);
        Ok(Self { configs, process: footprint.map(|footprint| (total, footprint)), unmet, needed })
    }

    /// How much must be free for the application to have this budget's least.
    pub(in crate::engine) fn least_free_bytes(&self) -> u64 {
        self.needed.saturating_add(self.needed / 4)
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
pub(in crate::engine) fn rounded_up(bytes: u64) -> String {
    if bytes <= 10 * GIB {
        format!("{} MiB", bytes.div_ceil(MIB))
    } else {
        format!("{:.1} GiB", (bytes as f64 / GIB as f64 * 10.0).ceil() / 10.0)
    }
}
