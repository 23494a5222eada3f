//! Tells the commonest types of argument apart at once. Asking an object for an attribute that it lacks costs more
//! than serving a cached token.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};

use crate::Object;
use crate::torch::imported;

/// A subclass may behave in any way, so it is `Other`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A list or a tuple.
    List,
    NumPy,
    Torch,
    Other,
}

impl Kind {
    pub fn of(object: &Object<'_>) -> PyResult<Self> {
        static ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        Ok(if object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PyTuple>() {
            Self::List
        } else if has_type(object, &ARRAY, "numpy", "ndarray")? {
            Self::NumPy
        } else if has_type(object, &TENSOR, "torch", "Tensor")? {
            Self::Torch
        } else {
            Self::Other
        })
    }

    pub fn is_array(self) -> bool {
        matches!(self, Self::NumPy | Self::Torch)
    }
}

/// `known` remembers the type once its module has been imported.
fn has_type(object: &Object<'_>, known: &PyOnceLock<Py<PyAny>>, module: &str, name: &str) -> PyResult<bool> {
    let py = object.py();
    if known.get(py).is_none()
        && let Some(module) = imported(py, module)?
        && let Some(found) = module.getattr_opt(name)?
    {
        let _ = known.set(py, found.unbind());
    }
    Ok(known.get(py).is_some_and(|known| object.get_type().is(known)))
}
