//! Opening an engine: a configuration from a file or a mapping, with keywords on top.

use bytesize::ByteSize;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyList, PyMapping, PyString, PyTuple};
use toml::{Table, Value};
use understage::{Config, ExpertConfig, OpenOptions, Pipeline, SlotLayout};

use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::error::{ConfigError, OrRaise};
use crate::foreign::Foreign;
use crate::input::with;
use crate::progress::with_progress;
use crate::shared::{SharedEngine, borrow_slot_memory};
use crate::text::{self, Name, quoted};
use crate::{Object, gil, records};

const KEYWORDS: [&str; 10] = [
    "config",
    "memory",
    "device",
    "backend",
    "pipeline",
    "slots",
    "cache_mib",
    "policy",
    "disk_cache",
    "disk_cache_size",
];
/// For the transformers adapter: packed slots with gate and up joined, unless the configuration says padded.
const PACKED: &str = "_packed";
/// For it and the vLLM plug-in: the default pipeline does not spin, because torch's threads want every core.
const SHARES_CORES: &str = "_shares_cores";
/// The largest `experts.cache_mib`. The plan must still fit the machine.
const MAX_CACHE_MIB: u64 = 1 << 40;
/// The most text that settings may have: as much as a configuration file.
const MAX_CHARACTERS: usize = 1 << 20;

/// Opens an engine on a checkpoint or its path. The settings are `config` (a TOML file, or a mapping
/// with its keys) and, overriding that, `memory`, `device`, `backend`, `pipeline`, `slots`, `cache_mib`, `policy`,
/// `disk_cache` and `disk_cache_size`.
#[pyfunction]
#[pyo3(signature = (checkpoint, *, progress=None, slot_memory=None, **settings))]
pub fn open(
    checkpoint: &Object<'_>,
    progress: Option<Py<PyAny>>,
    slot_memory: Option<Vec<Object<'_>>>,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<Engine> {
    let py = checkpoint.py();
    let config = config(settings)?;
    let checkpoint = Checkpoint::of(checkpoint)?;
    let slot_memory = slot_memory.as_deref().map(borrow_slot_memory).transpose()?;
    // SAFETY: the arrays are packed and apart. `SharedEngine` keeps them until the engine has stopped.
    let buffers = |arrays: &Vec<Foreign>| arrays.iter().map(|array| unsafe { array.buffer() }).collect();
    let slot_buffers = slot_memory.as_ref().map(buffers);
    let opened = with_progress(py, progress, |cancel, report| {
        let options = OpenOptions::new().cancel_on(cancel).progress(report);
        let options = with(options, slot_buffers, OpenOptions::slot_memory);
        understage::Engine::open_with(&checkpoint, &config, options)
    })?;
    opened.or_raise().map(|engine| Engine::new(SharedEngine::new(engine, slot_memory)))
}

/// What `open` would allocate with these settings. This opens no device.
#[pyfunction]
#[pyo3(signature = (checkpoint, **settings))]
pub fn plan<'py>(checkpoint: &Object<'py>, settings: Option<&Bound<'py, PyDict>>) -> PyResult<Object<'py>> {
    let py = checkpoint.py();
    let config = config(settings)?;
    let checkpoint = Checkpoint::of(checkpoint)?;
    records::plan(
        py,
        &checkpoint,
        &gil::released(py, || understage::Engine::plan(&checkpoint, &config)).or_raise()?,
        config.device,
    )
}

/// The most host bytes that an engine may take on this machine now, or `None` if that is not known.
#[pyfunction]
pub fn usable_host_bytes() -> Option<u64> {
    understage::usable_host_bytes()
}

/// A mapping of settings as TOML, for the llama.cpp plug-in.
#[pyfunction(name = "_config_to_toml")]
pub fn config_to_toml(mapping: &Bound<'_, PyMapping>) -> PyResult<String> {
    Ok(table(mapping, 0, &mut Allowance::new("config"))?.to_string())
}

/// A memory figure in bytes, for the adapters.
#[pyfunction(name = "_parse_size")]
pub fn parse_size(memory: &Object<'_>) -> PyResult<u64> {
    size("memory", &Allowance::new("memory").text(memory)?)
}

fn size(name: &str, size: &str) -> PyResult<u64> {
    let wrong = |_| {
        ConfigError::new_err(format!("{name} is `{size:.80}`, expected bytes or a size such as \"8GiB\""))
    };
    Ok(size.parse::<ByteSize>().map_err(wrong)?.0)
}

fn config(settings: Option<&Bound<'_, PyDict>>) -> PyResult<Config> {
    let Some(settings) = settings else { return Ok(Config::default()) };
    for key in settings.keys() {
        let name = key.extract::<Name>()?;
        if !KEYWORDS.contains(&&*name) && ![PACKED, SHARES_CORES].contains(&&*name) {
            return Err(PyTypeError::new_err(format!(
                "unknown setting {}, expected one of {KEYWORDS:?}",
                quoted(&key)
            )));
        }
    }
    let given = |key| PyResult::Ok(settings.get_item(key)?.filter(|value| !value.is_none()));
    // As text, so that a torch.device or a Path will do.
    let text = |key| given(key)?.map(|value| Allowance::new(key).text(&value)).transpose();
    let count = |key| {
        let wrong =
            |value| ConfigError::new_err(format!("{key} is {}, expected a positive integer", quoted(&value)));
        given(key)?.map(|value| value.extract::<u64>().map_err(|_| wrong(value))).transpose()
    };
    let is_set = |key| given(key)?.map_or(Ok(false), |flag| flag.is_truthy());
    let slots = count("slots")?;
    let cache_mib = count("cache_mib")?;
    let policy = text("policy")?;

    let mut config = match given("config")? {
        None => Config::default(),
        Some(source) => match source.cast::<PyMapping>() {
            Ok(mapping) => from_mapping(mapping, slots)?,
            Err(_) => Config::load(text::path(&source)?).or_raise()?,
        },
    };
    if let Some(total) = text("memory")? {
        config.memory.total = Some(size("memory", &total)?);
    }
    if let Some(path) = given("disk_cache")? {
        config.rows.disk_cache = Some(text::path(&path)?);
    }
    if let Some(bytes) = text("disk_cache_size")? {
        config.rows.disk_cache_size = Some(size("disk_cache_size", &bytes)?);
    }
    if let Some(device) = text("device")? {
        let name = if device == "cpu" { "host" } else { &device };
        config.device = name.parse().or_raise()?;
    }
    if let Some(backend) = text("backend")? {
        config.backend = backend.parse().or_raise()?;
    }
    if let Some(pipeline) = text("pipeline")? {
        config.pipeline = Pipeline::load(pipeline).or_raise()?;
    }
    if is_set(SHARES_CORES)? && config.pipeline == Pipeline::default() {
        config.pipeline = config.pipeline.without_spinning();
    }
    if let Some(slots) = slots {
        config.experts.get_or_insert(ExpertConfig::new(0, MAX_CACHE_MIB)).slots = slots as usize;
    }
    if config.memory.total.is_some() {
        config.experts.get_or_insert_default();
    }
    match &mut config.experts {
        Some(experts) => {
            experts.cache_mib = cache_mib.unwrap_or(experts.cache_mib);
            experts.policy = policy.map_or(Ok(experts.policy), |name| name.parse()).or_raise()?;
            if experts.layout != SlotLayout::Padded && is_set(PACKED)? {
                experts.layout = SlotLayout::Packed;
                experts.join_gate_up = true;
            }
        }
        None if cache_mib.is_some() || policy.is_some() => {
            return Err(ConfigError::new_err(
                "cache_mib and policy concern experts, so give memory or slots too",
            ));
        }
        None => {}
    }
    Ok(config)
}

fn from_mapping(mapping: &Bound<'_, PyMapping>, slots: Option<u64>) -> PyResult<Config> {
    let mut table = table(mapping, 0, &mut Allowance::new("config"))?;
    if let Some(Value::Table(experts)) = table.get_mut("experts") {
        experts.entry("cache_mib").or_insert((MAX_CACHE_MIB as i64).into());
        if let Some(slots) = slots {
            experts.insert("slots".to_owned(), (slots as i64).into());
        }
    }
    Config::from_toml(&table.to_string()).or_raise()
}

fn table(mapping: &Bound<'_, PyMapping>, depth: usize, allowance: &mut Allowance) -> PyResult<Table> {
    const MAX_DEPTH: usize = 4;
    let mut table = Table::new();
    for key in mapping.try_iter()? {
        let key = key?;
        let value = mapping.get_item(&key)?;
        let key = allowance.text(key.cast::<PyString>()?)?;
        let value = match value.cast::<PyMapping>() {
            Ok(inner) if depth < MAX_DEPTH => self::table(inner, depth + 1, allowance)?.into(),
            _ if value.is_none() => continue,
            _ if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() => {
                allowance.integers(&value)?.into()
            }
            _ if value.is_instance_of::<PyBool>() => value.is_truthy()?.into(),
            _ if value.is_instance_of::<PyFloat>() => value.extract::<f64>()?.into(),
            _ => match value.extract::<i64>() {
                Ok(integer) => integer.into(),
                Err(_) => allowance.text(&value)?.into(),
            },
        };
        table.insert(key, value);
    }
    Ok(table)
}

/// How much more text one setting may have.
struct Allowance {
    setting: &'static str,
    characters: usize,
}

impl Allowance {
    fn new(setting: &'static str) -> Self {
        Self { setting, characters: MAX_CHARACTERS }
    }

    /// Copies a list of integers, if that fits.
    fn integers(&mut self, list: &Object<'_>) -> PyResult<Vec<i64>> {
        let integer = |item: PyResult<Object<'_>>| {
            let item = item?;
            self.text(&item)?;
            item.extract::<i64>()
        };
        list.try_iter()?.map(integer).collect()
    }

    /// Copies an object's `str`, if that fits.
    fn text(&mut self, object: &Object<'_>) -> PyResult<String> {
        let text = object.str()?;
        // An empty text counts too, so that the number of keys is bounded.
        self.characters = self.characters.checked_sub(text.len()?.max(1)).ok_or_else(|| {
            ConfigError::new_err(format!(
                "{} is too long, expected at most {MAX_CHARACTERS} characters",
                self.setting
            ))
        })?;
        Ok(text.to_string())
    }
}
