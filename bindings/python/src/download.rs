//! Whether a download is whole.

use std::path::PathBuf;

use pyo3::prelude::*;
use understage::VerifyOptions;

use crate::error::OrRaise;
use crate::progress::with_progress;
use crate::{Object, records};

/// Hashes the files of a Hugging Face folder or a GGUF, compares them with their recorded SHA-256, and finds
/// holes and files that are missing or cut short. A bad file raises nothing: see the report's `is_whole`.
#[pyfunction]
#[pyo3(signature = (checkpoint, *, sha256sums=None, progress=None))]
pub fn verify_download(
    py: Python<'_>,
    checkpoint: PathBuf,
    sha256sums: Option<PathBuf>,
    progress: Option<Py<PyAny>>,
) -> PyResult<Object<'_>> {
    let report = with_progress(py, progress, |cancel, advance| {
        let mut options = VerifyOptions::new().cancel_on(cancel).progress(advance);
        if let Some(path) = sha256sums {
            options = options.sha256sums(path);
        }
        understage::verify_download(checkpoint, options)
    })?;
    records::download(py, &report.or_raise()?)
}
