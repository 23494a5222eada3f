//! An engine for each served model. It opens with the model's first context, and closes when the model is freed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use bytesize::ByteSize;
use understage::unstable::monitor::{Label, Monitor, Phase};
use understage::unstable::{Adapter, Budget};
use understage::{Checkpoint, Config, Engine, OpenOptions};

use crate::gpu::{self, Demand, Gpus};
use crate::host::Cpu;
use crate::look_ahead::Router;
use crate::models::{self, Model, ModelId};
use crate::{lock, messages, progress, report};

/// The limit of `rows.disk_cache_group`.
const MAX_DISK_CACHE_GROUP: usize = 64;

pub struct OpenModel {
    pub engine: Arc<Engine>,
    pub monitor: Arc<Monitor>,
    /// By layer.
    pub routers: BTreeMap<u32, Router>,
    pub gpus: Gpus,
    /// A trace and a disk cache each take one engine at a time.
    is_recording: bool,
    has_disk_cache: bool,
}

static OPEN: Mutex<BTreeMap<ModelId, Arc<OpenModel>>> = Mutex::new(BTreeMap::new());

pub fn is_open(id: ModelId) -> bool {
    lock(&OPEN).contains_key(&id)
}

/// The engine for a computation. It fails once the model's files have changed, or while the figure cannot be held.
pub fn of(id: ModelId) -> Result<Arc<OpenModel>> {
    // llama.cpp reads its dense weights from the same files, so this holds even if we have nothing to read.
    models::with(id, |model| model.files.check())??;
    loop {
        let found = lock(&OPEN).get(&id).cloned();
        match found {
            Some(model) => {
                model.engine.check_room(0)?;
                // With no layer to follow, a pass lasts from one look-up in the table to the next.
                if model.engine.checkpoint().expert_banks().is_empty() {
                    model.monitor.begin_pass(Some(Phase::Mixed), 0);
                }
                return Ok(model);
            }
            None => open(id, 0)?,
        }
    }
}

/// Opens the model's engine unless it is open, and checks that the process has room for `working_bytes` more.
pub fn open(id: ModelId, working_bytes: u64) -> Result<()> {
    let mut all = lock(&OPEN);
    if let Some(open) = all.get(&id) {
        return Ok(open.engine.check_room(working_bytes)?);
    }
    let open = models::with(id, |model| -> Result<_> {
        let checkpoint = model.checkpoint()?;
        let config = config_for(model, &checkpoint, &all);
        // Before the process is measured, because they may be copies.
        let routers = model.routers();
        let budget =
            Budget::in_this_process(&checkpoint, &config, model.unread_dense_bytes(), working_bytes)?;
        model.read_dense_weights()?;
        let mut show = progress::of_comparison();
        let options = OpenOptions::new().comparison_progress(&mut show);
        let engine = Arc::new(Engine::open_with(&checkpoint, &budget.configs[0], options)?);
        model.has_been_served = true;
        let experts = config.experts.unwrap_or_default();
        let is_recording = experts.record.is_some();
        if is_recording {
            model.settings.recorded.get_or_init(|| model.outline.name().into());
        }
        let name = model.outline.name();
        let name = name.file_name().unwrap_or(name.as_os_str()).to_string_lossy().into_owned();
        messages::say(format_args!(
            "serving {}: {}; {budget}",
            name.escape_debug(),
            describe(model, &engine)?
        ));
        let label = Label { model: name, host: "llama.cpp".into(), warnings: warn_of_slow_build() };
        let monitor = Arc::new(Monitor::new(engine.clone(), Some(label)));
        Ok(OpenModel {
            gpus: Gpus::new(engine.clone(), monitor.clone(), model.homes(), experts),
            monitor,
            engine,
            routers,
            is_recording,
            has_disk_cache: config.rows.disk_cache.is_some(),
        })
    })??;
    report::add_engine(open.monitor.clone());
    all.insert(id, Arc::new(open));
    Ok(())
}

pub fn add_context(id: ModelId, demand: Demand) {
    lock(&OPEN).get(&id).inspect(|open| open.gpus.add_context(demand));
}

/// Leaves the GPUs' memory to llama.cpp while `work` makes a model or a context.
pub fn with_gpus_given_up<T>(work: impl FnOnce() -> T) -> T {
    gpu::while_llama_allocates(|| {
        let all: Vec<_> = lock(&OPEN).values().cloned().collect();
        all.into_iter().for_each(|open| open.gpus.give_up());
        work()
    })
}

/// For the self-test, which has no figure.
pub fn open_with(id: ModelId, config: &Config) -> Result<Arc<Engine>> {
    let engine = Arc::new(Engine::open(&models::with(id, |model| model.checkpoint())??, config)?);
    let monitor = Arc::new(Monitor::new(engine.clone(), None));
    let open = OpenModel {
        engine: engine.clone(),
        monitor: monitor.clone(),
        routers: BTreeMap::new(),
        gpus: Gpus::new(engine.clone(), monitor, BTreeMap::new(), Default::default()),
        is_recording: false,
        has_disk_cache: false,
    };
    lock(&OPEN).insert(id, Arc::new(open));
    Ok(engine)
}

/// The engine closes when its last computation has ended. It says whether it was open.
pub fn close(id: ModelId) -> bool {
    let open = lock(&OPEN).remove(&id);
    open.inspect(|open| report::forget_engine(&open.monitor)).is_some()
}

fn config_for(model: &Model, checkpoint: &Checkpoint, others: &BTreeMap<ModelId, Arc<OpenModel>>) -> Config {
    let recorded = model.settings.recorded.get();
    let adapter =
        Adapter { wants_all_cores: true, appends_to_record: recorded.is_some(), ..Adapter::default() };
    let mut config = adapter.apply_to(&model.settings.config);
    let experts = config.experts.get_or_insert_default();
    // The checkpoint has only the layers that are served.
    experts.layers = None;
    let may_record = model.expert_bytes() > 0
        && recorded.is_none_or(|name| name == model.outline.name())
        && !others.values().any(|other| other.is_recording);
    experts.record.take_if(|_| !may_record);
    // The check may have to read the whole file, and its contents are watched since.
    config.io.check_download &= !model.has_been_served;

    let rows = &mut config.rows;
    rows.enabled = !checkpoint.tables().is_empty();
    let ngram_rows = model.outline.ngram_rows.filter(|_| rows.enabled).map(|rows| rows as usize);
    let group = ngram_rows.filter(|rows| (2..=MAX_DISK_CACHE_GROUP).contains(rows));
    // The engine of a first model that has no such table says that the cache is not used.
    let is_taken =
        others.values().any(|other| other.has_disk_cache && !other.engine.checkpoint().tables().is_empty());
    if is_taken || group.is_none() && !others.is_empty() {
        (rows.disk_cache, rows.disk_cache_size, rows.disk_cache_group) = (None, None, None);
    } else if rows.disk_cache.is_some() {
        rows.disk_cache_group = rows.disk_cache_group.or(group);
    }
    config
}

fn describe(model: &Model, engine: &Engine) -> Result<String> {
    let mut served = Vec::new();
    if model.expert_bytes() > 0 {
        served.push(engine.starting_share()?.to_string());
    }
    if model.table_bytes() > 0 {
        let [all, held] = [model.table_bytes(), engine.info().cache_bytes].map(ByteSize);
        served.push(format!("a table of {all} has a cache of {held}"));
    }
    let mirrors = match engine.info().mirrors.len() {
        0 => String::new(),
        count => format!("; reading from {count} mirror file(s) too"),
    };
    Ok(served.join(", and ") + &mirrors)
}

/// It prints the warning once in a process, and returns it each time.
fn warn_of_slow_build() -> Vec<String> {
    static WARNING: OnceLock<Option<String>> = OnceLock::new();
    let warning = WARNING.get_or_init(|| {
        let warning = format!(
            "this llama.cpp was built without {}, which this processor has, so it computes slowly; use an official \
             release, or build it on this machine",
            Cpu::unused_instructions()?
        );
        messages::say(format_args!("warning: {warning}"));
        Some(warning)
    });
    warning.iter().cloned().collect()
}
