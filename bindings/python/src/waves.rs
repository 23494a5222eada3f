//! An acquire of any size, as a series of leases.

use std::sync::Mutex;
use std::task::Poll;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use understage::CancelToken;

use crate::error::{CancelledError, OrRaise};
use crate::lease::{Lease, LeaseContext};
use crate::process::ProcessOwned;
use crate::ticket::SIGNAL_POLL;
use crate::wakers::{CompletionFd, Wakers, coroutine};
use crate::{Object, gil, input, lock};

/// Leases that together hold each expert once. Asking for the next releases the one before.
#[pyclass(frozen, module = "understage")]
pub struct Waves {
    resident: Vec<u32>,
    /// Cancelled when the series is closed.
    cancel: CancelToken,
    waits_for_slots: bool,
    wakers: Wakers,
    /// `None` when it is over. Whoever waits for a wave holds this lock, so it is taken only without the GIL.
    series: ProcessOwned<Mutex<Option<Series>>>,
}

struct Series {
    waves: understage::Waves<'static>,
    context: LeaseContext,
    current: Option<Lease>,
}

impl Series {
    fn release_current(&mut self) -> PyResult<()> {
        self.current.take().map_or(Ok(()), |lease| lease.give_back())
    }
}

impl Waves {
    pub fn new(
        waves: understage::Waves<'static>,
        context: LeaseContext,
        cancel: CancelToken,
        waits_for_slots: bool,
    ) -> Self {
        let engine = context.engine.clone();
        let resident = waves.resident().to_vec();
        Self {
            resident,
            cancel,
            waits_for_slots,
            wakers: Wakers::default(),
            series: engine.sibling(Some(Series { waves, context, current: None }).into()),
        }
    }

    /// Waits for a piece of `timeout`. It is called without the GIL, so the core's error is left for the caller
    /// to raise.
    fn advance(&self, timeout: Option<Duration>) -> PyResult<Poll<Option<understage::Result<Lease>>>> {
        let mut series = lock(&self.series);
        let Some(series) = &mut *series else { return Ok(Poll::Ready(None)) };
        series.release_current()?;
        // Only a wait for slots can be long. The core's blocking call refuses one that could deadlock.
        let is_brief = !self.waits_for_slots || understage::Lease::is_any_held_by_this_thread();
        let polled = match timeout {
            None if is_brief => Poll::Ready(series.waves.next()),
            _ => series.waves.try_next(timeout.unwrap_or(Duration::MAX).min(SIGNAL_POLL)),
        };
        let Poll::Ready(next) = polled else { return Ok(Poll::Pending) };
        // A loop on this thread must not take another thread's `close` for the end of the experts.
        if self.cancel.is_cancelled() && next.is_some() {
            return Err(closed());
        }
        let lease = match next {
            Some(Ok(lease)) => series.context.clone().wrap(lease)?,
            Some(Err(error)) => return Ok(Poll::Ready(Some(Err(error)))),
            None => return Ok(Poll::Ready(None)),
        };
        series.current = Some(lease.clone());
        Ok(Poll::Ready(Some(Ok(lease))))
    }

    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<Option<Lease>> {
        self.series.check_process()?;
        let start = Instant::now();
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            let polled = gil::released(py, || self.advance(left))?;
            if let Err(interruption) = py.check_signals() {
                self.close(py)?;
                return Err(interruption);
            }
            match polled {
                Poll::Ready(Some(lease)) => return lease.map(Some).or_raise(),
                Poll::Ready(None) => return self.close(py).map(|()| None),
                Poll::Pending if self.cancel.is_cancelled() => return Err(closed()),
                Poll::Pending if left.is_some_and(|left| left <= SIGNAL_POLL) => {
                    return Err(PyTimeoutError::new_err("no wave has landed yet"));
                }
                Poll::Pending => {}
            }
        }
    }
}

fn closed() -> PyErr {
    CancelledError::new_err("the waves were closed")
}

#[pymethods]
impl Waves {
    #[getter]
    fn resident<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.resident)
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Lease>> {
        self.wait(py, None)
    }

    /// The next lease, or None after the last. After a TimeoutError the waves go on loading.
    fn try_next(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<Lease>> {
        self.wait(py, Some(input::timeout(timeout)?))
    }

    /// Releases the current lease, and cancels the waves to come, also one that another thread is waiting for.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.series.is_inherited() {
            return Ok(());
        }
        self.cancel.cancel();
        let Some(mut series) = gil::released(py, || lock(&self.series).take()) else { return Ok(()) };
        let released = series.release_current();
        gil::released(py, || drop(series.waves));
        self.wakers.wake(py)?;
        released
    }

    fn __aiter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __anext__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        coroutine("next_wave", this)
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        coroutine("enter", this)
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(this: &Bound<'py, Self>, _exception: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
        coroutine("close_waves", this)
    }

    #[getter(_wakers)]
    fn wakers(&self, py: Python<'_>) -> Py<PyList> {
        self.wakers.list(py)
    }

    /// `None` once the series is over.
    #[pyo3(name = "_completion_fd")]
    fn completion_fd(&self, py: Python<'_>) -> PyResult<Option<CompletionFd>> {
        self.series.check_process()?;
        let engine = || lock(&self.series).as_ref().map(|series| series.context.engine.clone());
        Ok(gil::released(py, engine).map(CompletionFd))
    }

    /// Gives up the waves to come, without waiting. Returns whether `close` would now return at once.
    #[pyo3(name = "_give_up")]
    fn give_up(&self, py: Python<'_>) -> bool {
        let give_up = |series: &mut Series| {
            series.waves.cancel();
            series.waves.try_next(Duration::ZERO).is_ready()
        };
        if self.series.is_inherited() {
            return true;
        }
        self.cancel.cancel();
        gil::released(py, || lock(&self.series).as_mut().is_none_or(give_up))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}

impl Drop for Waves {
    fn drop(&mut self) {
        if self.series.is_inherited() {
            return;
        }
        self.cancel.cancel();
        // The current lease lasts for as long as Python has it.
        if let Some(Series { waves, .. }) = lock(&self.series).take() {
            let mut waves = Some(waves);
            gil::released_in_drop(|| drop(waves.take()));
        }
    }
}
