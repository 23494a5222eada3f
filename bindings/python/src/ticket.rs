//! A request under way. Its destination is kept until the engine has finished with it, whatever
//! Python forgets or interrupts.

use std::mem::ManuallyDrop;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::sync::OnceLockExt;
use pyo3::types::PyList;
use understage::{CancelToken, Completion, WaitError};

use crate::destination::Destination;
use crate::error::{OrRaise, StoppedError};
use crate::lease::LeaseContext;
use crate::process::ProcessOwned;
use crate::shared::Core;
use crate::wakers::{CompletionFd, Wakers, coroutine};
use crate::{Object, gil, input, lock};

/// How long Ctrl-C may go unnoticed.
pub const SIGNAL_POLL: Duration = Duration::from_millis(20);

/// What the request's result is made from.
pub enum Promise {
    Rows(Destination),
    Lease(LeaseContext),
}

/// A submitted request. Dropping it cancels the request, and waits for what has started.
#[pyclass(frozen, generic, module = "understage")]
pub struct Ticket {
    cancel: CancelToken,
    wakers: Wakers,
    /// Whoever waits for the engine holds this lock, and not the GIL.
    progress: ProcessOwned<Mutex<Progress>>,
    /// Set when the request has ended. It can be read with no lock, and so in a forked child.
    end: OnceLock<End>,
    /// The lease of an acquire, so that every call of `result` returns the same object.
    lease: OnceLock<PyResult<Py<PyAny>>>,
    /// The destination of a request for rows. It is leaked unless the completion has returned it.
    destination: ManuallyDrop<Option<Destination>>,
}

struct Progress {
    /// `None` once the request has ended.
    running: Option<(Core, understage::Ticket)>,
    /// For an acquire, until its result is made.
    context: Option<LeaseContext>,
    lease: Option<understage::Lease>,
}

enum End {
    Completed {
        outcome: understage::Result<()>,
        /// If not, the engine has given up on something that may still write to the destination.
        has_buffer: bool,
    },
    /// The engine has no completion to give.
    Lost,
}

impl Ticket {
    pub fn new(engine: Core, ticket: understage::Ticket, cancel: CancelToken, promise: Promise) -> Self {
        let (destination, context) = match promise {
            Promise::Rows(destination) => (Some(destination), None),
            Promise::Lease(context) => (None, Some(context)),
        };
        let progress = Progress { running: Some((engine.clone(), ticket)), context, lease: None };
        Self {
            cancel,
            wakers: Wakers::default(),
            progress: engine.sibling(progress.into()),
            end: OnceLock::new(),
            lease: OnceLock::new(),
            destination: ManuallyDrop::new(destination),
        }
    }

    /// Waits for up to `timeout`, and returns whether there is nothing more to wait for. It is called without
    /// the GIL.
    fn advance(&self, timeout: Duration) -> bool {
        if self.end.get().is_some() || self.progress.is_inherited() {
            return true;
        }
        let mut progress = lock(&self.progress);
        let Some((engine, ticket)) = &progress.running else { return true };
        let end = match engine.try_wait_for(*ticket, timeout) {
            Ok(Completion { result, buffer, lease, .. }) => {
                progress.lease = lease;
                End::Completed { outcome: result, has_buffer: buffer.is_some() }
            }
            Err(WaitError::TimedOut) => return false,
            // Whatever else is wrong, waiting longer will not mend it.
            Err(_) => End::Lost,
        };
        self.end.get_or_init(|| end);
        progress.running = None;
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
            if gil::released(py, || self.advance(left.min(SIGNAL_POLL))) {
                return self.wakers.wake(py).map(|()| true);
            }
            if let Err(interruption) = py.check_signals() {
                gil::released(py, || self.abandon());
                self.wakers.wake(py)?;
                return Err(interruption);
            }
            if left <= SIGNAL_POLL {
                return Ok(false);
            }
        }
    }

    /// Moves the lease of an acquire that succeeded into its Python object.
    fn wrap_lease(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let parts = {
            let mut progress = lock(&self.progress);
            progress.context.take().zip(progress.lease.take())
        };
        let (context, lease) = parts.ok_or_else(lost)?;
        Ok(Py::new(py, context.wrap(lease)?)?.into_any())
    }
}

fn lost() -> PyErr {
    StoppedError::new_err("the engine has stopped, and has no result for this request")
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
        let Some(End::Completed { outcome, .. }) = self.end.get() else {
            self.progress.check_process()?;
            return Err(lost());
        };
        outcome.clone().or_raise()?;
        if let Some(destination) = &*self.destination {
            return Ok(destination.result.clone_ref(py));
        }
        if self.lease.get().is_none() {
            self.progress.check_process()?;
        }
        match self.lease.get_or_init_py_attached(py, || self.wrap_lease(py)) {
            Ok(lease) => Ok(lease.clone_ref(py)),
            Err(failure) => Err(failure.clone_ref(py)),
        }
    }

    /// Whether `result` would return or raise at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let is_done = gil::released(py, || self.advance(Duration::ZERO));
        if is_done {
            self.wakers.wake(py)?;
        }
        Ok(is_done)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        coroutine("result", this)?.call_method0("__await__")
    }

    #[getter(_wakers)]
    fn wakers(&self, py: Python<'_>) -> Py<PyList> {
        self.wakers.list(py)
    }

    /// `None` once the request has ended.
    #[pyo3(name = "_completion_fd")]
    fn completion_fd(&self, py: Python<'_>) -> PyResult<Option<CompletionFd>> {
        self.progress.check_process()?;
        let engine = || lock(&self.progress).running.as_ref().map(|(engine, _)| engine.clone());
        Ok(gil::released(py, engine).map(CompletionFd))
    }

    /// Drops the work that has not started. `result` still waits for the rest.
    fn cancel(&self) {
        self.cancel.cancel();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.end.get().is_none() {
            gil::released_in_drop(|| self.abandon());
        }
        // Otherwise the engine may still write to the destination.
        if let Some(End::Completed { has_buffer: true, .. }) = self.end.get() {
            *self.destination = None;
        }
    }
}
