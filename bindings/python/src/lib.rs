//! The extension behind the `understage` Python package. It only translates: the types that Python
//! sees are described in `understage/_native.pyi`.

// Python's keyword arguments are parameters here.
#![allow(clippy::too_many_arguments)]

mod array;
mod checkpoint;
mod engine;
mod error;
mod foreign;
mod gate;
mod input;
mod lease;
mod records;
mod rows;
mod settings;
mod stream;
mod ticket;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

/// Any Python object.
type Object<'py> = Bound<'py, PyAny>;

/// A panic becomes an exception, after which the object must still be usable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::Array>()?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<gate::Gate>()?;
    module.add_class::<lease::Lease>()?;
    module.add_class::<lease::Waves>()?;
    module.add_class::<ticket::Ticket>()?;
    module.add_function(wrap_pyfunction!(settings::open, module)?)?;
    module.add_function(wrap_pyfunction!(settings::plan, module)?)
}
