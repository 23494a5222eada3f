//! A request under way. Its destination is kept until the engine has finished with it, whatever
//! Python forgets or interrupts.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use understage::{CancelToken, Completion, Engine};

use crate::error::{OrRaise, StoppedError};
use crate::lease::LeaseContext;
use crate::rows::Destination;
use crate::{input, lock};

/// How long Ctrl-C may go unnoticed.
const SIGNAL_POLL: Duration = Duration::from_millis(20);

/// What the request's result is made from.
pub enum Promise {
    Rows(Destination),
    Lease(LeaseContext),
    /// The result has been made, and every later call returns the same object.
    Ready(Py<PyAny>),
}

enum Progress {
    Running(Arc<Engine>, understage::Ticket),
    Complete(Completion),
    /// The engine has no completion to give, as in a forked child.
    Lost,
}

/// A submitted request. Dropping it cancels the request, and waits for what has started.
#[pyclass(frozen, generic, module = "understage")]
pub struct Ticket {
    cancel: CancelToken,
    progress: Mutex<Progress>,
    promise: Mutex<Option<Promise>>,
}

impl Ticket {
    pub fn new(
        engine: Arc<Engine>,
        ticket: understage::Ticket,
        cancel: CancelToken,
        promise: Promise,
    ) -> Self {
        Self { cancel, progress: Progress::Running(engine, ticket).into(), promise: Some(promise).into() }
    }

    /// Waits for up to `timeout`, and returns whether the request has ended. It is called without the GIL.
    fn advance(&self, timeout: Duration) -> bool {
        let progress = &mut *lock(&self.progress);
        if let Progress::Running(engine, ticket) = progress {
            let start = Instant::now();
            match engine.wait_for(*ticket, timeout) {
                Some(completion) => *progress = Progress::Complete(completion),
                // `wait_for` gives up early only if no completion will ever come.
                None if start.elapsed() < timeout => *progress = Progress::Lost,
                None => return false,
            }
        }
        true
    }

    fn abandon(&self) {
        self.cancel.cancel();
        self.advance(Duration::MAX);
    }

    fn wait(&self, py: Python<'_>, timeout: Duration) -> PyResult<bool> {
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            if py.detach(|| self.advance(left.min(SIGNAL_POLL))) {
                return Ok(true);
            }
            if let Err(interruption) = py.check_signals() {
                py.detach(|| self.abandon());
                return Err(interruption);
            }
            if left <= SIGNAL_POLL {
                return Ok(false);
            }
        }
    }
}

#[pymethods]
impl Ticket {
    /// Waits for the rows or the lease. After a TimeoutError the request goes on; Ctrl-C cancels it.
    #[pyo3(signature = (timeout=None))]
    pub fn result(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let timeout = timeout.map_or(Ok(Duration::MAX), input::timeout)?;
        if !self.wait(py, timeout)? {
            return Err(PyTimeoutError::new_err(format!("the request is not complete after {timeout:?}")));
        }
        let mut promise = self.promise.lock_py_attached(py).unwrap_or_else(|poisoned| poisoned.into_inner());
        let (outcome, lease) = match &mut *lock(&self.progress) {
            Progress::Complete(completion) => (completion.result.clone(), completion.lease.take()),
            _ => return Err(StoppedError::new_err("the engine has stopped, or belongs to another process")),
        };
        outcome.or_raise()?;
        let value = match (promise.take(), lease) {
            (Some(Promise::Ready(value)), _) => value,
            (Some(Promise::Rows(destination)), _) => destination.result,
            (Some(Promise::Lease(context)), Some(lease)) => Py::new(py, context.wrap(lease))?.into_any(),
            _ => return Err(StoppedError::new_err("the request's result was lost")),
        };
        *promise = Some(Promise::Ready(value.clone_ref(py)));
        Ok(value)
    }

    /// Whether `result` would return or raise at once.
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.advance(Duration::ZERO))
    }

    /// Drops the work that has not started. `result` still waits for the rest.
    fn cancel(&self) {
        self.cancel.cancel();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let is_running = matches!(*lock(&self.progress), Progress::Running(..));
        if is_running {
            // Wait without the GIL. If there is no interpreter to attach to, there is no GIL to release.
            let waited = Python::try_attach(|py| py.detach(|| self.abandon()));
            if waited.is_none() {
                self.abandon();
            }
        }
        if matches!(*lock(&self.progress), Progress::Lost) {
            // With no completion, the engine may still write to the destination, so leak it.
            std::mem::forget(lock(&self.promise).take());
        }
    }
}
