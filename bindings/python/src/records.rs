//! The core's plain values as the dataclasses of `understage._records`.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use understage::{
    Device, EngineInfo, ExpertBank, ExternalTensor, Histogram, MemoryPlan, Plane, StageProfile, Stats, Table,
};

use crate::Object;

macro_rules! record {
    ($py:ident, $class:ident { $($field:ident: $value:expr),+ $(,)? }) => {{
        let fields = PyDict::new($py);
        $(fields.set_item(stringify!($field), $value)?;)+
        $py.import("understage._records")?.getattr(stringify!($class))?.call((), Some(&fields))
    }};
}

pub fn tuple<'py, T>(
    py: Python<'py>,
    items: impl IntoIterator<Item = T>,
    convert: impl Fn(Python<'py>, T) -> PyResult<Object<'py>>,
) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, items.into_iter().map(|item| convert(py, item)).collect::<PyResult<Vec<_>>>()?)
}

pub fn table<'py>(py: Python<'py>, table: &Table) -> PyResult<Object<'py>> {
    record! { py, Table {
        layer: table.layer(),
        rows: table.rows(),
        heads: table.heads(),
        width: table.width(),
        encoding: table.encoding(),
        vocab_size: table.vocab_size(),
        history: table.history(),
    }}
}

pub fn bank<'py>(py: Python<'py>, bank: &ExpertBank) -> PyResult<Object<'py>> {
    record! { py, ExpertBank {
        layer: bank.layer(),
        experts: bank.experts(),
        top_k: bank.top_k(),
        expert_bytes: bank.expert_bytes(),
        planes: tuple(py, bank.planes(), plane)?,
    }}
}

fn plane<'py>(py: Python<'py>, plane: &Plane) -> PyResult<Object<'py>> {
    record! { py, Plane {
        name: plane.name(),
        tensor: plane.tensor(),
        encoding: plane.encoding(),
        shape: PyTuple::new(py, plane.shape())?,
        nbytes: plane.bytes(),
    }}
}

pub fn external_tensor<'py>(py: Python<'py>, tensor: ExternalTensor<'_>) -> PyResult<Object<'py>> {
    let range = tensor.range();
    record! { py, ExternalTensor {
        name: tensor.name(),
        path: tensor.path(),
        offset: range.start,
        nbytes: range.end - range.start,
    }}
}

pub fn plan<'py>(py: Python<'py>, plan: &MemoryPlan, device: Device) -> PyResult<Object<'py>> {
    record! { py, MemoryPlan {
        host: plan.host.iter().copied().into_py_dict(py)?,
        device: plan.device.iter().copied().into_py_dict(py)?,
        device_name: device.to_string(),
        slot_bytes: plan.slot_arrays.iter().map(|array| array.bytes).sum::<usize>(),
        usable_host_bytes: plan.usable_host_bytes,
        refusal: plan.refusal.as_ref().map(ToString::to_string),
    }}
}

pub fn info<'py>(py: Python<'py>, info: &EngineInfo) -> PyResult<Object<'py>> {
    record! { py, EngineInfo {
        pipeline: &info.pipeline,
        device: info.device.to_string(),
        backend: info.backend.to_string(),
        reader: info.reader.to_string(),
        direct_io: info.direct_io,
        decoder: info.decoder.to_string(),
        numa_node: info.numa_node,
        host_bytes: info.host_bytes,
        device_bytes: info.device_bytes,
        cache_bytes: info.cache_bytes,
        warnings: PyTuple::new(py, &info.warnings)?,
    }}
}

pub fn stats<'py>(py: Python<'py>, stats: &Stats) -> PyResult<Object<'py>> {
    record! { py, Stats {
        reads: stats.reads,
        bytes_read: stats.bytes_read,
        rows_from_cache: stats.rows_from_cache,
        expert_requests: stats.expert_requests,
        expert_misses: stats.expert_misses,
        expert_staging_hits: stats.expert_staging_hits,
        experts_read: stats.experts_read,
        keep_alive_reads: stats.keep_alive_reads,
    }}
}

pub fn stage<'py>(py: Python<'py>, stage: &StageProfile) -> PyResult<Object<'py>> {
    record! { py, StageProfile {
        actor: stage.actor,
        wait: durations(py, &stage.wait)?,
        service: durations(py, &stage.service)?,
    }}
}

fn durations<'py>(py: Python<'py>, histogram: &Histogram) -> PyResult<Object<'py>> {
    record! { py, Durations {
        count: histogram.count(),
        mean: histogram.mean().as_secs_f64(),
        p50: histogram.quantile(0.5).as_secs_f64(),
        p99: histogram.quantile(0.99).as_secs_f64(),
    }}
}
