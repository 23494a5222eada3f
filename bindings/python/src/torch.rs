//! What torch needs from its callers. Nothing here imports torch, or starts its CUDA.

use pyo3::prelude::*;

use crate::Object;

/// The module `torch.cuda`.
pub struct TorchCuda<'py>(Object<'py>);

impl<'py> TorchCuda<'py> {
    /// `None` unless torch is using CUDA.
    pub fn in_use(py: Python<'py>) -> PyResult<Option<Self>> {
        let Some(cuda) = imported(py, "torch.cuda")? else { return Ok(None) };
        Ok(cuda.call_method0("is_initialized")?.is_truthy()?.then_some(Self(cuda)))
    }

    /// `None` unless torch is using CUDA and `object` is one of its tensors.
    pub fn of_tensor(object: &Object<'py>) -> PyResult<Option<Self>> {
        let py = object.py();
        match imported(py, "torch")? {
            Some(torch) if object.is_instance(&torch.getattr("Tensor")?)? => Self::in_use(py),
            _ => Ok(None),
        }
    }

    pub fn current_stream(&self, ordinal: usize) -> PyResult<Object<'py>> {
        self.0.call_method1("current_stream", (ordinal,))
    }

    /// Runs `work` while GPU `ordinal` is this thread's current one.
    pub fn on_device<T>(&self, ordinal: usize, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let none = self.0.py().None();
        let guard = self.0.call_method1("device", (ordinal,))?;
        guard.call_method0("__enter__")?;
        let outcome = work();
        guard.call_method1("__exit__", (&none, &none, &none))?;
        outcome
    }
}

pub fn imported<'py>(py: Python<'py>, name: &str) -> PyResult<Option<Object<'py>>> {
    let module = py.import("sys")?.getattr("modules")?.call_method1("get", (name,))?;
    Ok(if module.is_none() { None } else { Some(module) })
}
