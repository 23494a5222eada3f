//! An engine for each model that is in use.
//!
//! They open at the first computation, when llama.cpp has allocated all that it needs. They close when it is about
//! to allocate more, for another model or context, and open again with what is left.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use understage::{Checkpoint, Config, Engine};

use crate::budget::Budget;
use crate::look_ahead::Router;
use crate::models::{Model, ModelId, models};
use crate::process::{self, Resident};
use crate::settings::Settings;
use crate::{messages, report};

/// A table's rows are so small that a cache of this size serves it about as well as a larger one.
const MAX_TABLE_WEIGHT: u64 = 256 << 20;

pub struct OpenModel {
    pub engine: Arc<Engine>,
    /// By layer.
    pub routers: BTreeMap<u32, Router>,
}

struct Open {
    models: BTreeMap<ModelId, OpenModel>,
    _dense_weights: Resident,
}

static OPEN: RwLock<Option<Open>> = RwLock::new(None);

/// The engines stay open while this exists.
pub struct Engines(RwLockReadGuard<'static, Option<Open>>);

impl Engines {
    pub fn of(&self, model: ModelId) -> Result<&OpenModel> {
        self.0.as_ref().and_then(|open| open.models.get(&model)).context("the model has no engine")
    }
}

/// `working_bytes` gives what llama.cpp has allocated and not touched yet.
pub fn open(working_bytes: impl FnOnce() -> u64) -> Result<Engines> {
    let covers_all =
        |open: &Open| models().all.iter().all(|(id, model)| !model.is_used || open.models.contains_key(id));
    let reading = OPEN.read().unwrap_or_else(PoisonError::into_inner);
    if reading.as_ref().is_some_and(covers_all) {
        return Ok(Engines(reading));
    }
    drop(reading);
    let mut writing = OPEN.write().unwrap_or_else(PoisonError::into_inner);
    if !writing.as_ref().is_some_and(covers_all) {
        retire(&mut writing);
        *writing = Some(open_all(working_bytes()).inspect_err(report::note_refusal)?);
    }
    Ok(Engines(RwLockWriteGuard::downgrade(writing)))
}

/// Waits for the computations that are running. It says whether any engine was open.
pub fn close() -> bool {
    retire(&mut OPEN.write().unwrap_or_else(PoisonError::into_inner))
}

fn retire(open: &mut Option<Open>) -> bool {
    report::forget_engines();
    open.take().is_some()
}

fn open_all(working_bytes: u64) -> Result<Open> {
    let settings = Settings::current();
    let models = models();
    let used: Vec<(&ModelId, &Model)> = models.all.iter().filter(|(_, model)| model.is_used).collect();
    let mut mappings = process::file_mappings()?;
    mappings.retain(|mapping| used.iter().any(|(_, model)| model.owns(mapping)));
    mappings.iter().for_each(process::Mapping::release);
    let mut dense = Vec::new();
    for (_, model) in &used {
        for range in model.served_ranges() {
            process::mapping_of(&mappings, range.start)?.uncache(&range);
        }
        dense
            .extend(model.dense_ranges().filter(|range| process::mapping_of(&mappings, range.start).is_ok()));
    }

    let budget = Budget::new(&settings, dense.iter().map(|range| range.len() as u64).sum(), working_bytes)?;
    let checkpoints: Vec<Checkpoint> =
        used.iter().map(|(_, model)| model.checkpoint(&mappings)).collect::<Result<_>>()?;
    let weights: Vec<u64> = used
        .iter()
        .map(|(_, model)| model.expert_bytes() + model.table_bytes().min(MAX_TABLE_WEIGHT))
        .collect();
    let mut configs: Vec<Config> =
        checkpoints.iter().map(|checkpoint| settings.config_for(checkpoint)).collect();
    give_disk_cache_to_one(&mut configs, used.iter().map(|(_, model)| model.ngram_rows(&mappings)));
    let configs = share_out(&settings, &budget, &checkpoints, configs, &weights)?;

    let mut opened = BTreeMap::new();
    for ((&(&id, model), checkpoint), config) in used.iter().zip(&checkpoints).zip(&configs) {
        let engine = Arc::new(Engine::open(checkpoint, config)?);
        messages::say(describe(model, &engine, config.memory.total.map(|_| &budget)));
        report::add_engine(engine.clone());
        opened.insert(id, OpenModel { engine, routers: model.routers() });
    }
    Ok(Open { models: opened, _dense_weights: Resident::new(dense) })
}

/// A disk cache holds one model's rows. It goes to the first that has an n-gram table or, if none has, to the very
/// first, whose engine then says that it is not used.
fn give_disk_cache_to_one(configs: &mut [Config], ngram_rows: impl Iterator<Item = Option<usize>>) {
    if configs.iter().all(|config| config.rows.disk_cache.is_none()) {
        return;
    }
    let found = ngram_rows.enumerate().find_map(|(index, rows)| Some((index, Some(rows?))));
    let (owner, group) = found.unwrap_or((0, None));
    for (index, Config { rows, .. }) in configs.iter_mut().enumerate() {
        if index == owner {
            rows.disk_cache_group = rows.disk_cache_group.or(group);
        } else {
            rows.disk_cache = None;
            rows.disk_cache_size = None;
            rows.disk_cache_group = None;
        }
    }
}

/// Gives each model the least that it needs, and divides the rest by `weights`.
fn share_out(
    settings: &Settings,
    budget: &Budget,
    checkpoints: &[Checkpoint],
    mut configs: Vec<Config>,
    weights: &[u64],
) -> Result<Vec<Config>> {
    // A trace holds one model's routing.
    configs
        .iter_mut()
        .filter_map(|config| config.experts.as_mut())
        .skip(1)
        .for_each(|experts| experts.record = None);
    if settings.has_explicit_slots() {
        return Ok(configs);
    }
    let minimums: Vec<u64> = checkpoints
        .iter()
        .zip(&configs)
        .map(|(checkpoint, config)| min_bytes(checkpoint, config))
        .collect::<Result<_>>()?;
    let needed = minimums.iter().sum();
    ensure!(
        needed <= budget.for_engines(),
        "there is too little memory: {budget}; give at least {} MiB, or a smaller context",
        budget.min_mib(needed)
    );
    let rest = (budget.for_engines() - needed) as f64;
    let all_weights = weights.iter().sum::<u64>() as f64;
    for ((config, minimum), &weight) in configs.iter_mut().zip(minimums).zip(weights) {
        config.memory.total = Some(minimum + (rest * weight as f64 / all_weights) as u64);
    }
    Ok(configs)
}

/// The least `memory` that the engine takes, to the next MiB.
fn min_bytes(checkpoint: &Checkpoint, config: &Config) -> Result<u64> {
    let mut config = config.clone();
    let mut plan = |mib: u64| {
        config.memory.total = Some(mib << 20);
        Engine::plan(checkpoint, &config)
    };
    let mut too_little = 0;
    let mut enough = 1 << 30;
    plan(enough)?;
    while enough - too_little > 1 {
        let middle = too_little.midpoint(enough);
        if plan(middle).is_ok() { enough = middle } else { too_little = middle }
    }
    Ok(enough << 20)
}

fn describe(model: &Model, engine: &Engine, budget: Option<&Budget>) -> String {
    let mut served = Vec::new();
    let pools = &engine.info().slot_pools;
    if !pools.is_empty() {
        let slots: usize = pools.iter().map(|pool| pool.slots).sum();
        let bytes: usize = pools.iter().map(|pool| pool.slots * pool.slot_bytes).sum();
        let [all, held] = [model.expert_bytes(), bytes as u64].map(ByteSize);
        served.push(format!("{all} of experts through {slots} slots ({held})"));
    }
    if model.table_bytes() > 0 {
        let [all, held] = [model.table_bytes(), engine.info().cache_bytes].map(ByteSize);
        served.push(format!("a table of {all} through a cache of {held}"));
    }
    let sizing = budget.map_or("the sizes are as configured".into(), Budget::to_string);
    format!("serving {}; {sizing}", served.join(", and "))
}
