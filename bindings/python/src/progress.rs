//! Runs a long call of the core, which Ctrl-C or a `progress` function that raises can cancel.

use pyo3::prelude::*;
use understage::CancelToken;

use crate::gil;

/// `work` runs without the GIL. It is given the token to obey, and the function to call with what is done and the total.
pub fn with_progress<T: Send>(
    py: Python<'_>,
    progress: Option<Py<PyAny>>,
    work: impl FnOnce(&CancelToken, &mut (dyn FnMut(u64, u64) + Send)) -> T + Send,
) -> PyResult<T> {
    let cancel = CancelToken::new();
    let mut interruption = None;
    let mut report = |done: u64, total: u64| {
        let outcome = Python::attach(|py| {
            py.check_signals()?;
            progress.as_ref().map_or(Ok(()), |progress| progress.call1(py, (done, total)).map(drop))
        });
        if let Err(cause) = outcome {
            interruption.get_or_insert(cause);
            cancel.cancel();
        }
    };
    let result = gil::released(py, || work(&cancel, &mut report));
    interruption.map_or(Ok(result), Err)
}
