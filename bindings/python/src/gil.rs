//! Letting go of the GIL while the core works or waits.

use pyo3::marker::Ungil;
use pyo3::prelude::*;

use crate::log;

/// Runs `work` without the GIL, then logs the events that have come in. That runs Python code, so the caller
/// must hold no lock.
pub fn released<T: Ungil>(py: Python<'_>, work: impl Ungil + FnOnce() -> T) -> T {
    let outcome = py.detach(work);
    log::deliver(py);
    outcome
}

/// The same for a destructor. It logs nothing, because an exception may be on its way up.
pub fn released_in_drop(mut work: impl Send + FnMut()) {
    // If there is no interpreter to attach to, there is no GIL to release.
    if Python::try_attach(|py| py.detach(&mut work)).is_none() {
        work();
    }
}
