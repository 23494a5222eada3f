//! Opening an engine: a configuration from a file or a mapping, with keywords on top.

use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyMapping};
use toml::{Table, Value};
use understage::{CancelToken, Config, ExpertConfig, OpenOptions, Pipeline};

use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::error::{ConfigError, OrRaise};
use crate::{Object, records};

const KEYWORDS: [&str; 7] = ["config", "device", "backend", "pipeline", "slots", "cache_mib", "policy"];
/// The largest `experts.cache_mib`. The plan must still fit the machine.
const MAX_CACHE_MIB: u64 = 1 << 40;

/// Opens an engine on a checkpoint or its path. The settings are `config` (a TOML file, or a mapping
/// with its keys) and, overriding that, `device`, `backend`, `pipeline`, `slots`, `cache_mib` and `policy`.
#[pyfunction]
#[pyo3(signature = (checkpoint, *, progress=None, **settings))]
pub fn open(
    checkpoint: &Object<'_>,
    progress: Option<Py<PyAny>>,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<Engine> {
    let py = checkpoint.py();
    let config = config(settings)?;
    let checkpoint = Checkpoint::of(checkpoint)?;
    let cancel = CancelToken::new();
    let mut interruption = None;
    let mut report = |done: u64, total: u64| {
        let outcome = Python::attach(|py| {
            py.check_signals()?;
            progress.as_ref().map_or(Ok(()), |progress| progress.call1(py, (done, total)).map(drop))
        });
        if let Err(cause) = outcome {
            interruption.get_or_insert(cause);
            cancel.cancel();
        }
    };
    let opened = py.detach(|| {
        let options = OpenOptions::new().cancel_on(&cancel).progress(&mut report);
        understage::Engine::open_with(&checkpoint, &config, options)
    });
    match interruption {
        Some(cause) => Err(cause),
        None => opened.or_raise().map(Engine::new),
    }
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
        &py.detach(|| understage::Engine::plan(&checkpoint, &config)).or_raise()?,
        config.device,
    )
}

fn config(settings: Option<&Bound<'_, PyDict>>) -> PyResult<Config> {
    let Some(settings) = settings else { return Ok(Config::default()) };
    for key in settings.keys() {
        if !KEYWORDS.contains(&key.extract::<String>()?.as_str()) {
            return Err(PyTypeError::new_err(format!(
                "unknown setting {key:?}, expected one of {KEYWORDS:?}"
            )));
        }
    }
    let given = |key| PyResult::Ok(settings.get_item(key)?.filter(|value| !value.is_none()));
    // As text, so that a torch.device or a Path will do.
    let text = |key| PyResult::Ok(given(key)?.map(|value| value.to_string()));
    let count = |key| {
        let wrong = |value| ConfigError::new_err(format!("{key} is {value:?}, expected a positive integer"));
        given(key)?.map(|value| value.extract::<u64>().map_err(|_| wrong(value))).transpose()
    };
    let slots = count("slots")?;
    let cache_mib = count("cache_mib")?;
    let policy = text("policy")?;

    let mut config = match given("config")? {
        None => Config::default(),
        Some(source) => match source.cast::<PyMapping>() {
            Ok(mapping) => from_mapping(mapping, slots)?,
            Err(_) => Config::load(source.extract::<PathBuf>()?).or_raise()?,
        },
    };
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
    if let Some(slots) = slots {
        config.experts.get_or_insert(ExpertConfig::new(0, MAX_CACHE_MIB)).slots = slots as usize;
    }
    match &mut config.experts {
        Some(experts) => {
            experts.cache_mib = cache_mib.unwrap_or(experts.cache_mib);
            experts.policy = policy.map_or(Ok(experts.policy), |name| name.parse()).or_raise()?;
        }
        None if cache_mib.is_some() || policy.is_some() => {
            return Err(ConfigError::new_err("cache_mib and policy concern experts, so give slots too"));
        }
        None => {}
    }
    Ok(config)
}

fn from_mapping(mapping: &Bound<'_, PyMapping>, slots: Option<u64>) -> PyResult<Config> {
    let mut table = table(mapping, 0)?;
    if let Some(Value::Table(experts)) = table.get_mut("experts") {
        experts.entry("cache_mib").or_insert((MAX_CACHE_MIB as i64).into());
        if let Some(slots) = slots {
            experts.insert("slots".to_owned(), (slots as i64).into());
        }
    }
    Config::from_toml(&table.to_string()).or_raise()
}

fn table(mapping: &Bound<'_, PyMapping>, depth: usize) -> PyResult<Table> {
    const MAX_DEPTH: usize = 4;
    let mut table = Table::new();
    for item in mapping.items()? {
        let (key, value): (String, Object<'_>) = item.extract()?;
        let value = match value.cast::<PyMapping>() {
            Ok(inner) if depth < MAX_DEPTH => self::table(inner, depth + 1)?.into(),
            _ if value.is_none() => continue,
            _ if value.is_instance_of::<PyBool>() => value.is_truthy()?.into(),
            _ if value.is_instance_of::<PyFloat>() => value.extract::<f64>()?.into(),
            _ => value.extract::<i64>().map_or_else(|_| value.to_string().into(), Value::from),
        };
        table.insert(key, value);
    }
    Ok(table)
}
