//! What the adapters for engines ask of the core, beyond the package's public names.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use understage::Sharing;
use understage::unstable::sys::process;
use understage::unstable::{Adapter, Application, Budget, Footprint};

use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::error::OrRaise;
use crate::gil;
use crate::settings::{self, Config};

#[pymethods]
impl Config {
    /// It takes the settings of `open`.
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        settings::config(settings).map(Self)
    }

    #[getter]
    fn memory(&self) -> Option<u64> {
        self.0.memory.total
    }

    #[getter]
    fn device(&self) -> String {
        self.0.device.to_string()
    }

    #[getter]
    fn preference_notice(&self) -> Option<String> {
        self.0.preference_notice()
    }

    fn refuse(&self, keys: Vec<String>, reason: &str) -> PyResult<()> {
        Adapter::refuse(&self.0, &keys.iter().map(String::as_str).collect::<Vec<_>>(), reason).or_raise()
    }

    /// The same, with an adapter's choices.
    #[pyo3(signature = (
        *, device=None, serves_tables=true, serves_experts=true, takes_arrays=false, is_pooled=true,
        max_slots=None, wants_all_cores=false, rank=None
    ))]
    fn adapted(
        &self,
        device: Option<&str>,
        serves_tables: bool,
        serves_experts: bool,
        takes_arrays: bool,
        is_pooled: bool,
        max_slots: Option<usize>,
        wants_all_cores: bool,
        rank: Option<usize>,
    ) -> PyResult<Self> {
        let adapter = Adapter {
            device: device.map(str::parse).transpose().or_raise()?,
            serves_tables,
            serves_experts,
            takes_arrays,
            sharing: if is_pooled { Sharing::Pool } else { Sharing::Layer },
            max_slots,
            wants_all_cores,
            rank,
            ..Adapter::default()
        };
        Ok(Self(adapter.apply_to(&self.0)))
    }
}

/// Divides a server's figure among one checkpoint's engines.
#[pyfunction]
fn _divide_in_server(
    checkpoint: &Bound<'_, Checkpoint>,
    configs: Vec<PyRef<'_, Config>>,
    spare_bytes: u64,
) -> PyResult<Vec<Config>> {
    let engines: Vec<_> = configs.iter().map(|config| (&checkpoint.get().0, config.0.clone())).collect();
    let divide = || Budget::divide(Application::Server(spare_bytes), &engines);
    Ok(gil::released(checkpoint.py(), divide).or_raise()?.configs.into_iter().map(Config).collect())
}

/// The engine's part of a whole process's figure, and words for the rest. The context grows as it is used.
///
/// On the host, the process is measured here and while it runs. For a GPU, `on_gpu` has the bytes that the process
/// holds, and those that are free.
#[pyfunction]
#[pyo3(signature = (checkpoint, config, *, dense_bytes, working_bytes, on_gpu))]
fn _divide_in_process(
    checkpoint: &Bound<'_, Checkpoint>,
    config: &Config,
    dense_bytes: u64,
    working_bytes: u64,
    on_gpu: Option<(u64, Option<u64>)>,
) -> PyResult<(Config, String)> {
    let (core, config) = (&checkpoint.get().0, &config.0);
    let divide = || {
        let Some((held_bytes, free_bytes)) = on_gpu else {
            return Budget::in_this_process(core, config, dense_bytes, working_bytes);
        };
        let footprint = Footprint {
            held_bytes,
            dense_bytes,
            working_bytes,
            has_growing_context: true,
            free_bytes,
            capacity_bytes: None,
        };
        Budget::divide(Application::Process(footprint), &[(core, config.clone())])
    };
    let budget = gil::released(checkpoint.py(), divide).or_raise()?;
    Ok((Config(budget.configs[0].clone()), budget.to_string()))
}

/// The experts to use for one token that is being generated.
#[pyfunction]
fn _prefer_resident(
    engine: PyRef<'_, Engine>,
    layer: u32,
    scores: Vec<f32>,
    weights: Vec<f32>,
    mut choices: Vec<u32>,
) -> PyResult<Vec<u32>> {
    engine
        .core_to_describe(engine.py())?
        .prefer_resident(layer, &scores, &weights, &mut choices)
        .or_raise()?;
    Ok(choices)
}

#[pyfunction]
fn _release_free_heap(py: Python<'_>) {
    gil::released(py, process::release_free_heap);
}

#[pyfunction]
fn _free_host_bytes() -> Option<u64> {
    process::free_bytes()
}

#[pyfunction]
fn _resident_bytes() -> u64 {
    process::resident_bytes().unwrap_or(0)
}

/// The summary of these engines' statistics together.
#[pyfunction]
fn _describe_totals(py: Python<'_>, engines: Vec<PyRef<'_, Engine>>) -> PyResult<String> {
    let totals = engines.iter().map(|engine| Ok(engine.core_to_describe(py)?.stats()));
    Ok(totals.sum::<PyResult<understage::Stats>>()?.to_string())
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Config>()?;
    module.add_function(wrap_pyfunction!(settings::config_to_toml, module)?)?;
    module.add_function(wrap_pyfunction!(_divide_in_server, module)?)?;
    module.add_function(wrap_pyfunction!(_divide_in_process, module)?)?;
    module.add_function(wrap_pyfunction!(_prefer_resident, module)?)?;
    module.add_function(wrap_pyfunction!(_release_free_heap, module)?)?;
    module.add_function(wrap_pyfunction!(_free_host_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(_resident_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(_describe_totals, module)?)
}
