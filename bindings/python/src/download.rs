//! Whether a download is whole.

use std::path::PathBuf;

use pyo3::prelude::*;
use understage::{CancelToken, VerifyOptions};

use crate::error::OrRaise;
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
    let cancel = CancelToken::new();
    let mut interruption = None;
    let mut advance = |done: u64, total: u64| {
        let outcome = Python::attach(|py| {
            py.check_signals()?;
            progress.as_ref().map_or(Ok(()), |progress| progress.call1(py, (done, total)).map(drop))
        });
        if let Err(cause) = outcome {
            interruption = Some(cause);
            cancel.cancel();
        }
    };
    let report = py.detach(|| {
        let mut options = VerifyOptions::new().cancel_on(&cancel).progress(&mut advance);
        if let Some(path) = sha256sums {
            options = options.sha256sums(path);
        }
        understage::verify_download(checkpoint, options)
    });
    match interruption {
        Some(cause) => Err(cause),
        None => records::download(py, &report.or_raise()?),
    }
}
