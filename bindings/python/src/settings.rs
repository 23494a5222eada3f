//! Python's settings as the core's: a file or a mapping, with keywords on top.

use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyList, PyMapping, PyString, PyTuple};
use toml::Table;
use understage::unstable::{Overrides, Source};

use crate::Object;
use crate::error::{ConfigError, OrRaise};
use crate::text::{self, Name, quoted};

const KEYWORDS: [&str; 12] = [
    "config",
    "memory",
    "mirror",
    "prefer_resident",
    "device",
    "backend",
    "pipeline",
    "slots",
    "cache_mib",
    "policy",
    "disk_cache",
    "disk_cache_size",
];
/// The most text that settings may have: as much as a configuration file.
const MAX_CHARACTERS: usize = 1 << 20;

/// Settings that have been loaded, for the adapters. It can be given as `config` in turn.
#[pyclass(frozen, name = "_Config", module = "understage._native")]
pub struct Config(pub understage::Config);

/// A mapping of settings as TOML, for the llama.cpp plug-in.
#[pyfunction(name = "_config_to_toml")]
pub fn config_to_toml(mapping: &Bound<'_, PyMapping>) -> PyResult<String> {
    Ok(table(mapping, 0, &mut Allowance::new("config"))?.to_string())
}

pub fn config(settings: Option<&Bound<'_, PyDict>>) -> PyResult<understage::Config> {
    let mut given = None;
    let mut overrides = Overrides::default();
    for (key, value) in settings.into_iter().flatten() {
        let name = key.extract::<Name>()?;
        let Some(&name) = KEYWORDS.iter().find(|&&known| known == &*name) else {
            let key = quoted(&key);
            return Err(PyTypeError::new_err(format!("unknown setting {key}, expected one of {KEYWORDS:?}")));
        };
        match name {
            _ if value.is_none() => {}
            "config" => given = Some(value),
            "mirror" if is_list(&value) => overrides.mirror = Allowance::new(name).paths(&value)?,
            "mirror" => overrides.mirror = vec![text::path(&value)?],
            "disk_cache" => overrides.disk_cache = Some(text::path(&value)?),
            // As text, so that a torch.device or a Path will do.
            _ => overrides.set(name, Allowance::new(name).text(&value)?.as_ref()).or_raise()?,
        }
    }
    let source = match given {
        None => Source::default(),
        Some(given) => match (given.cast::<Config>(), given.cast::<PyMapping>()) {
            (Ok(loaded), _) => return overrides.apply_to(loaded.get().0.clone()).or_raise(),
            (_, Ok(mapping)) => Source { path: None, text: config_to_toml(mapping)? },
            _ => Source::read(Some(&text::path(&given)?)).or_raise()?,
        },
    };
    source.load(&overrides).or_raise()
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
            _ if is_list(&value) && key == "mirror" => {
                value.try_iter()?.map(|path| allowance.text(&path?)).collect::<PyResult<Vec<_>>>()?.into()
            }
            _ if is_list(&value) => allowance.integers(&value)?.into(),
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

fn is_list(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>()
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

    /// The same for paths.
    fn paths(&mut self, list: &Object<'_>) -> PyResult<Vec<PathBuf>> {
        let path = |item: PyResult<Object<'_>>| {
            let path = text::path(&item?)?;
            self.text(&PyString::new(list.py(), &path.to_string_lossy()))?;
            Ok(path)
        };
        list.try_iter()?.map(path).collect()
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
