//! An engine for each model that is in use.
//!
//! They open at the first computation, when llama.cpp has allocated all that it needs. They close when it is about
//! to allocate more, for another model or context, and open again with what is left.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use understage::unstable::sys::mapped_files::{FileMapping, Resident};
use understage::unstable::sys::process::{free_bytes, resident_bytes};
use understage::unstable::{Application, Budget, Footprint};
use understage::{Config, Engine, ErrorKind};

use crate::look_ahead::Router;
use crate::models::{Model, ModelId, check_files, mapping_of, models};
use crate::settings::Settings;
use crate::{messages, report};

pub struct OpenModel {
    pub engine: Arc<Engine>,
    /// By layer.
    pub routers: BTreeMap<u32, Router>,
}

struct Open {
    /// A model whose files cannot be served has the reason, and holds up no other.
    models: BTreeMap<ModelId, understage::Result<OpenModel>>,
    _dense_weights: Resident,
}

static OPEN: RwLock<Option<Open>> = RwLock::new(None);

/// The engines stay open while this exists.
pub struct Engines(RwLockReadGuard<'static, Option<Open>>);

impl Engines {
    pub fn of(&self, model: ModelId) -> Result<&OpenModel> {
        check_files(model)?;
        let opened =
            self.0.as_ref().and_then(|open| open.models.get(&model)).context("the model has no engine")?;
        Ok(opened.as_ref().map_err(Clone::clone)?)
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
    let mut models = models();
    let mut opened = BTreeMap::new();
    let (mut used, mut checkpoints) = (Vec::new(), Vec::new());
    for (&id, model) in models.all.iter_mut().filter(|(_, model)| model.is_used) {
        if let Err(change) = model.files.check() {
            opened.insert(id, Err(change));
            continue;
        }
        checkpoints.push(model.checkpoint()?);
        used.push((id, model));
    }
    let mut mappings = FileMapping::all();
    mappings.retain(|mapping| used.iter().any(|(_, model)| model.owns(mapping)));
    // SAFETY: these have just been listed, and a model's buffers are freed, under our lock, before its mappings.
    mappings.iter().for_each(|mapping| unsafe { mapping.release() });
    let mut dense = Vec::new();
    for (_, model) in &used {
        for range in model.served_ranges() {
            mapping_of(&mappings, range.start)?.uncache(&range);
        }
        dense.extend(model.dense_ranges().filter(|range| mapping_of(&mappings, range.start).is_ok()));
    }

    let dense_bytes = dense.iter().map(|range| range.len() as u64).sum();
    let footprint = footprint(&settings, dense_bytes, working_bytes)?;
    let mut configs: Vec<Config> = used
        .iter()
        .zip(&checkpoints)
        .map(|((_, model), checkpoint)| settings.config_for(model, checkpoint))
        .collect();
    give_disk_cache_to_one(&mut configs, used.iter().map(|(_, model)| model.ngram_rows()));
    let engines: Vec<_> = checkpoints.iter().zip(configs).collect();
    let budget = Budget::divide(Application::Process(footprint), &engines)?;

    for (((id, model), checkpoint), config) in used.into_iter().zip(&checkpoints).zip(&budget.configs) {
        let engine = match Engine::open(checkpoint, config) {
            Err(fault) if fault.kind() == ErrorKind::Checkpoint => {
                report::note_refusal(&fault.clone().into());
                opened.insert(id, Err(fault));
                continue;
            }
            engine => Arc::new(engine?),
        };
        model.has_been_served = true;
        let is_recording = config.experts.as_ref().is_some_and(|experts| experts.record.is_some());
        settings.has_begun_record.fetch_or(is_recording, Relaxed);
        messages::say(describe(model, &engine, &budget));
        report::add_engine(engine.clone());
        opened.insert(id, Ok(OpenModel { engine, routers: model.routers() }));
    }
    Ok(Open { models: opened, _dense_weights: Resident::new(dense) })
}

/// The dense weights must not be resident yet. `working_bytes` have been allocated but are not resident.
pub fn footprint(settings: &Settings, dense_bytes: u64, working_bytes: u64) -> Result<Footprint> {
    Ok(Footprint {
        held_bytes: resident_bytes().context("the process's memory cannot be found")?,
        dense_bytes,
        working_bytes: working_bytes + settings.reserved_bytes,
        has_growing_context: false,
        free_bytes: free_bytes(),
    })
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

fn describe(model: &Model, engine: &Engine, budget: &Budget) -> String {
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
    format!("serving {}; {budget}", served.join(", and "))
}
