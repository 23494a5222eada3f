//! Planning and opening an engine.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use understage::OpenOptions;

use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::error::OrRaise;
use crate::foreign::Foreign;
use crate::input::with;
use crate::progress::with_progress;
use crate::settings::config;
use crate::shared::{SharedEngine, borrow_slot_memory};
use crate::{Object, gil, records};

/// Opens an engine on a checkpoint or its path. The settings are `config` (a TOML file, or a mapping
/// with its keys) and, overriding that, `memory`, `mirror`, `device`, `backend`, `pipeline`, `slots`, `cache_mib`,
/// `policy`, `disk_cache` and `disk_cache_size`.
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
