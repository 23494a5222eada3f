//! The extension behind the `understage` Python package. It only translates: the types that Python
//! sees are described in `understage/_native.pyi`.

// Python's keyword arguments are parameters here.
#![allow(clippy::too_many_arguments)]

mod adapters;
mod array;
mod batch;
mod checkpoint;
mod destination;
mod download;
mod engine;
mod error;
mod experts;
mod foreign;
mod gate;
mod gil;
mod history;
mod input;
mod integers;
mod kind;
mod lease;
mod log;
mod matrix;
mod opening;
mod openmp;
mod process;
mod progress;
mod raw;
mod records;
mod rows;
mod settings;
mod shared;
mod stream;
mod text;
mod ticket;
mod torch;
mod wakers;
mod waves;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

/// Any Python object.
type Object<'py> = Bound<'py, PyAny>;

/// A panic becomes an exception, after which the object must still be usable.
///
/// Python forks with the GIL held. So a child never inherits a lock that is only held with the GIL, and around no
/// Python code. Every other lock is in a [`process::ProcessOwned`].
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    error::import_classes(module.py());
    log::start(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::Array>()?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<gate::Gate>()?;
    module.add_class::<lease::Lease>()?;
    module.add_class::<waves::Waves>()?;
    module.add_class::<ticket::Ticket>()?;
    module.add_function(wrap_pyfunction!(download::verify_download, module)?)?;
    module.add_function(wrap_pyfunction!(matrix::decode_matrix, module)?)?;
    module.add_function(wrap_pyfunction!(matrix::decode_stacked, module)?)?;
    adapters::add_to(module)?;
    module.add_function(wrap_pyfunction!(opening::open, module)?)?;
    module.add_function(wrap_pyfunction!(opening::usable_host_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(opening::plan, module)?)
}
