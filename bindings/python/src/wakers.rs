//! The native side of `understage._awaiting`.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::Object;
use crate::error::OrRaise;
use crate::shared::Core;

/// A callable for each task that awaits one ticket or series of waves.
///
/// The completion fd wakes those tasks, unless another caller takes the completion first. That caller wakes them.
#[derive(Default)]
pub struct Wakers(OnceLock<Py<PyList>>);

impl Wakers {
    /// The list, which the tasks keep up themselves.
    pub fn list(&self, py: Python<'_>) -> Py<PyList> {
        let empty = PyList::empty(py).unbind();
        self.0.get_or_init(|| empty).clone_ref(py)
    }

    pub fn wake(&self, py: Python<'_>) -> PyResult<()> {
        let Some(list) = self.0.get() else { return Ok(()) };
        list.bind(py).to_tuple().iter().try_for_each(|waker| waker.call0().map(drop))
    }
}

/// The engine's completion fd. It stays open for as long as Python has this.
#[pyclass(frozen, module = "understage")]
pub struct CompletionFd(pub Core);

#[pymethods]
impl CompletionFd {
    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.completion_fd().or_raise()?.as_raw_fd())
    }
}

/// Calls a coroutine function of `understage._awaiting`.
pub fn coroutine<'py>(name: &str, argument: &Object<'py>) -> PyResult<Object<'py>> {
    argument.py().import("understage._awaiting")?.call_method1(name, (argument,))
}
