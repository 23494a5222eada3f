//! The engine's methods, with Python's signatures.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::checkpoint::Checkpoint;
use crate::error::{OrRaise, StoppedError};
use crate::gate::Gate;
use crate::lease::{ExpertRequest, LeaseContext, Waves};
use crate::rows::{RowRequest, Source};
use crate::ticket::Ticket;
use crate::{Object, input, lock, records};

type Optional<'a, 'py> = Option<&'a Object<'py>>;

/// Serves one checkpoint's rows and experts to any thread. It is a context manager.
#[pyclass(frozen, module = "understage")]
pub struct Engine {
    core: Mutex<Option<Arc<understage::Engine>>>,
    /// The id of the process that opened it.
    process: u32,
}

impl Engine {
    pub fn new(engine: understage::Engine) -> Self {
        Self { core: Some(Arc::new(engine)).into(), process: std::process::id() }
    }

    fn core(&self) -> PyResult<Arc<understage::Engine>> {
        lock(&self.core).clone().ok_or_else(|| StoppedError::new_err("the engine was closed"))
    }

    fn context(&self, layer: u32, chunk_experts: bool) -> PyResult<LeaseContext> {
        Ok(LeaseContext::new(self.core()?, self.process, layer, chunk_experts))
    }

    fn hint(&self, py: Python<'_>, source: &Source) -> PyResult<()> {
        let core = self.core()?;
        py.detach(|| source.hint(&core)).or_raise()
    }
}

#[pymethods]
impl Engine {
    #[getter]
    fn checkpoint(&self) -> PyResult<Checkpoint> {
        Ok(Checkpoint(self.core()?.checkpoint().clone()))
    }

    #[getter]
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        records::info(py, self.core()?.info())
    }

    /// Totals since it opened.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        records::stats(py, &self.core()?.stats())
    }

    /// How long work has waited for each actor, and taken in it, since it opened.
    fn profile<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, &self.core()?.profile(), records::stage)
    }

    /// The tokens' rows as [token, table, head, value]. The tokens of several sequences follow each other.
    #[pyo3(signature = (
        tokens, *, history=None, mask=None, tables=None, heads=None, dtype=None, out=None, stream=None, priority=None
    ))]
    fn gather<'py>(
        &self,
        tokens: &Object<'py>,
        history: Optional<'_, 'py>,
        mask: Optional<'_, 'py>,
        tables: Optional<'_, 'py>,
        heads: Optional<'_, 'py>,
        dtype: Option<&str>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        let py = tokens.py();
        let source = Source::tokens(tokens, history, mask, tables, heads)?;
        RowRequest::new(py, self.core()?, source, dtype, out, stream, priority)?.run(py)
    }

    /// Starts a `gather`.
    #[pyo3(signature = (
        tokens, *, history=None, mask=None, tables=None, heads=None, dtype=None, out=None, stream=None, priority=None
    ))]
    fn submit_gather<'py>(
        &self,
        tokens: &Object<'py>,
        history: Optional<'_, 'py>,
        mask: Optional<'_, 'py>,
        tables: Optional<'_, 'py>,
        heads: Optional<'_, 'py>,
        dtype: Option<&str>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<&str>,
    ) -> PyResult<Ticket> {
        let py = tokens.py();
        let source = Source::tokens(tokens, history, mask, tables, heads)?;
        RowRequest::new(py, self.core()?, source, dtype, out, stream, priority)?.submit(py)
    }

    /// Reads the tokens' rows into the cache while the disk is idle.
    #[pyo3(signature = (tokens, *, history=None, mask=None, tables=None, heads=None))]
    fn hint_gather<'py>(
        &self,
        tokens: &Object<'py>,
        history: Optional<'_, 'py>,
        mask: Optional<'_, 'py>,
        tables: Optional<'_, 'py>,
        heads: Optional<'_, 'py>,
    ) -> PyResult<()> {
        self.hint(tokens.py(), &Source::tokens(tokens, history, mask, tables, heads)?)
    }

    /// Rows by id, with the shape of `ids` and then the row's width.
    #[pyo3(signature = (ids, *, table=0, dtype=None, out=None, stream=None, priority=None))]
    fn rows<'py>(
        &self,
        ids: &Object<'py>,
        table: usize,
        dtype: Option<&str>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<&str>,
    ) -> PyResult<Py<PyAny>> {
        let py = ids.py();
        RowRequest::new(py, self.core()?, Source::ids(ids, table)?, dtype, out, stream, priority)?.run(py)
    }

    /// Starts a `rows`.
    #[pyo3(signature = (ids, *, table=0, dtype=None, out=None, stream=None, priority=None))]
    fn submit_rows<'py>(
        &self,
        ids: &Object<'py>,
        table: usize,
        dtype: Option<&str>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<&str>,
    ) -> PyResult<Ticket> {
        let py = ids.py();
        RowRequest::new(py, self.core()?, Source::ids(ids, table)?, dtype, out, stream, priority)?.submit(py)
    }

    /// Reads these rows into the cache while the disk is idle.
    #[pyo3(signature = (ids, *, table=0))]
    fn hint_rows(&self, ids: &Object<'_>, table: usize) -> PyResult<()> {
        self.hint(ids.py(), &Source::ids(ids, table)?)
    }

    /// A lease on all of these experts of a layer. Give the ids token after token.
    #[pyo3(signature = (layer, ids, *, slots_out=None, stream=None, priority=None, chunk_experts=false))]
    fn acquire<'py>(
        &self,
        layer: u32,
        ids: &Object<'py>,
        slots_out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<&str>,
        chunk_experts: bool,
    ) -> PyResult<Py<PyAny>> {
        let request = ExpertRequest::new(self.context(layer, chunk_experts)?, ids, stream, priority)?;
        match slots_out {
            Some(out) => request.run_into(out, stream),
            None => request.run(ids.py()),
        }
    }

    /// Starts an `acquire`.
    #[pyo3(signature = (layer, ids, *, stream=None, priority=None, chunk_experts=false))]
    fn submit_acquire<'py>(
        &self,
        layer: u32,
        ids: &Object<'py>,
        stream: Optional<'_, 'py>,
        priority: Option<&str>,
        chunk_experts: bool,
    ) -> PyResult<Ticket> {
        ExpertRequest::new(self.context(layer, chunk_experts)?, ids, stream, priority)?.submit(ids.py())
    }

    /// Serves any number of experts as a series of leases, the resident ones first.
    #[pyo3(signature = (layer, ids, *, stream=None, priority=None, chunk_experts=false))]
    fn waves<'py>(
        &self,
        layer: u32,
        ids: &Object<'py>,
        stream: Optional<'_, 'py>,
        priority: Option<&str>,
        chunk_experts: bool,
    ) -> PyResult<Waves> {
        ExpertRequest::new(self.context(layer, chunk_experts)?, ids, stream, priority)?.waves(ids.py())
    }

    /// Reads these experts, the likeliest first, into staging while the disk is idle.
    #[pyo3(signature = (layer, ids, *, chunk_experts=false))]
    fn hint_experts(&self, layer: u32, ids: &Object<'_>, chunk_experts: bool) -> PyResult<()> {
        ExpertRequest::new(self.context(layer, chunk_experts)?, ids, None, None)?.hint(ids.py())
    }

    /// Each plane of a layer's slots by name, as [slot, ...]. Read only the slots that are leased.
    #[pyo3(signature = (layer, *, chunk_experts=false))]
    fn slot_arrays<'py>(
        &self,
        py: Python<'py>,
        layer: u32,
        chunk_experts: bool,
    ) -> PyResult<Bound<'py, PyDict>> {
        self.context(layer, chunk_experts)?.slot_arrays(py)
    }

    /// A gate for CUDA graphs, for steps of up to `max_tokens` tokens.
    #[pyo3(signature = (max_tokens, *, table=0, dtype="f32", heads=None, timeout=None, fill_before_launch=false))]
    fn gate<'py>(
        &self,
        py: Python<'py>,
        max_tokens: usize,
        table: usize,
        dtype: &str,
        heads: Optional<'_, 'py>,
        timeout: Option<f64>,
        fill_before_launch: bool,
    ) -> PyResult<Gate> {
        let dtype = input::dtype(dtype)?;
        let heads = input::indices(heads, "heads")?;
        Gate::new(py, self.core()?, max_tokens, table, dtype, heads, timeout, fill_before_launch)
    }

    /// Raises if a file that it reads has changed since the checkpoint was opened.
    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core()?;
        py.detach(|| core.verify()).or_raise()
    }

    /// Refuses further calls. Its memory is freed once its tickets, leases, gates and slot views are gone.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let last = lock(&self.core).take().and_then(Arc::into_inner);
        py.detach(|| last.map_or(Ok(()), understage::Engine::close)).or_raise()
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}
