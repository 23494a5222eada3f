//! The core's plain values as the dataclasses of `understage._records`.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use understage::{
    Checkpoint, Device, DownloadReport, EngineInfo, ExpertBank, ExternalTensor, FileReport, Histogram,
    LayerStats, MemoryPlan, Plane, SlotArray, SlotPool, StageProfile, Stats, Table, TensorRole,
};

use crate::Object;
use crate::error::Error;
use crate::lease::array_name;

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

pub fn download<'py>(py: Python<'py>, report: &DownloadReport) -> PyResult<Object<'py>> {
    record! { py, DownloadReport {
        is_whole: report.is_whole(),
        files: tuple(py, &report.files, file)?,
    }}
}

fn file<'py>(py: Python<'py>, file: &FileReport) -> PyResult<Object<'py>> {
    record! { py, FileReport {
        path: &file.path,
        verdict: file.verdict.to_string(),
        problems: PyTuple::new(py, &file.problems)?,
        nbytes: file.bytes,
        hole_bytes: file.hole_bytes,
        sha256: &file.sha256,
        recorded_sha256: &file.recorded_sha256,
        recorded_in: &file.recorded_in,
    }}
}

pub fn plan<'py>(
    py: Python<'py>,
    checkpoint: &Checkpoint,
    plan: &MemoryPlan,
    device: Device,
) -> PyResult<Object<'py>> {
    record! { py, MemoryPlan {
        host: plan.host.iter().copied().into_py_dict(py)?,
        device: plan.device.iter().copied().into_py_dict(py)?,
        device_name: device.to_string(),
        slot_bytes: plan.slot_pools.iter().map(|pool| pool.slots * pool.slot_bytes).sum::<usize>(),
        slot_pools: tuple(py, &plan.slot_pools, slot_pool)?,
        slot_arrays: tuple(py, &plan.slot_arrays, |py, array| slot_array(py, checkpoint, array))?,
        usable_host_bytes: plan.usable_host_bytes,
        refusal: plan.refusal.as_ref().map(ToString::to_string),
    }}
}

fn slot_array<'py>(py: Python<'py>, checkpoint: &Checkpoint, array: &SlotArray) -> PyResult<Object<'py>> {
    let banks = if array.chunk_experts { checkpoint.chunk_banks() } else { checkpoint.expert_banks() };
    let bank = banks.iter().find(|bank| array.layers.contains(&bank.layer()));
    record! { py, SlotArray {
        layers: PyTuple::new(py, &array.layers)?,
        chunk_experts: array.chunk_experts,
        name: bank.map(|bank| array_name(array, bank.planes())),
        slots: array.slots,
        nbytes: array.bytes,
    }}
}

fn slot_pool<'py>(py: Python<'py>, pool: &SlotPool) -> PyResult<Object<'py>> {
    record! { py, SlotPool {
        layers: PyTuple::new(py, &pool.layers)?,
        chunk_experts: pool.chunk_experts,
        slots: pool.slots,
        spare_slots: pool.spare_slots,
        slot_bytes: pool.slot_bytes,
        layout: pool.layout.to_string(),
    }}
}

pub fn role<'py>(py: Python<'py>, role: TensorRole) -> PyResult<Object<'py>> {
    match role {
        TensorRole::Experts { layer, chunk_experts, plane, expert, .. } => {
            record! { py, ExpertsRole { layer: layer, chunk_experts: chunk_experts, plane: plane, expert: expert } }
        }
        TensorRole::Rows { table, table_row, tensor_row, rows, .. } => {
            record! { py, RowsRole { table: table, table_row: table_row, tensor_row: tensor_row, rows: rows } }
        }
        _ => Err(Error::new_err(format!("the Python package has no form for {role:?}"))),
    }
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
        mirrors: PyTuple::new(py, &info.mirrors)?,
        slot_pools: tuple(py, &info.slot_pools, slot_pool)?,
    }}
}

pub fn stats<'py>(py: Python<'py>, stats: &Stats) -> PyResult<Object<'py>> {
    let fields = PyDict::new(py);
    for (name, count) in serde_json::json!(stats).as_object().into_iter().flatten() {
        fields.set_item(name, count.as_u64())?;
    }
    py.import("understage._records")?.getattr("Stats")?.call((), Some(&fields))
}

pub fn layer_stats<'py>(py: Python<'py>, stats: &LayerStats) -> PyResult<Object<'py>> {
    record! { py, LayerStats {
        layer: stats.layer,
        chunk_experts: stats.chunk_experts,
        requests: stats.requests,
        misses: stats.misses,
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
