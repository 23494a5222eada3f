//! The engine's methods, with Python's signatures.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyRange, PyString, PyTuple};
use understage::unstable::Overrides;
use understage::unstable::monitor::{Label, Monitor, Phase};
use understage::{ExpertBank, Table};

use crate::checkpoint::Checkpoint;
use crate::error::{OrRaise, StoppedError};
use crate::experts::{ExpertRequest, Switches};
use crate::gate::Gate;
use crate::lease::LeaseContext;
use crate::process::ProcessOwned;
use crate::rows::{RowRequest, SourceArguments};
use crate::shared::{Core, SharedEngine};
use crate::text::Name;
use crate::ticket::Ticket;
use crate::waves::Waves;
use crate::{Object, gil, input, lock, log, records};

type Optional<'a, 'py> = Option<&'a Object<'py>>;

/// Serves one checkpoint's rows and experts to any thread. It is a context manager.
#[pyclass(frozen, module = "understage")]
pub struct Engine {
    /// For the engine of a whole model, until it is closed.
    monitor: Mutex<Option<Arc<Monitor>>>,
    /// `None` once it is closed.
    core: Mutex<Option<Core>>,
}

impl Engine {
    pub fn new(engine: SharedEngine) -> Self {
        Self { monitor: Mutex::default(), core: Some(ProcessOwned::new(engine)).into() }
    }

    fn monitor(&self) -> Option<Arc<Monitor>> {
        lock(&self.monitor).clone()
    }

    /// For what a forked child may still ask: the description and the totals.
    pub fn core_to_describe(&self, py: Python<'_>) -> PyResult<Core> {
        log::deliver(py);
        self.open_core()
    }

    fn core(&self) -> PyResult<Core> {
        let core = self.open_core()?;
        core.check_process()?;
        Ok(core)
    }

    fn open_core(&self) -> PyResult<Core> {
        lock(&self.core).clone().ok_or_else(|| StoppedError::new_err("the engine was closed"))
    }

    fn context(&self, layer: u32, chunk_experts: bool) -> PyResult<LeaseContext> {
        Ok(LeaseContext::new(self.core()?, layer, chunk_experts))
    }
}

#[pymethods]
impl Engine {
    #[getter]
    fn checkpoint(&self, py: Python<'_>) -> PyResult<Checkpoint> {
        Ok(Checkpoint(self.core_to_describe(py)?.checkpoint().clone()))
    }

    #[getter]
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        records::info(py, &self.core_to_describe(py)?.info())
    }

    /// Totals since it opened.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        records::stats(py, &self.core_to_describe(py)?.stats())
    }

    /// The experts asked for and missed in each layer, since it opened.
    fn layer_stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, &self.core_to_describe(py)?.layer_stats(), records::layer_stats)
    }

    /// How long work has waited for each actor, and taken in it, since it opened.
    fn profile<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, &self.core_to_describe(py)?.profile(), records::stage)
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
        dtype: Option<Name>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<Name>,
    ) -> PyResult<Py<PyAny>> {
        let py = tokens.py();
        let core = self.core()?;
        let source = SourceArguments::tokens(&core, tokens, history, mask, tables, heads)?;
        RowRequest::new(py, core, source, dtype.as_deref(), out, stream, priority.as_deref())?.run(py)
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
        dtype: Option<Name>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<Name>,
    ) -> PyResult<Ticket> {
        let py = tokens.py();
        let core = self.core()?;
        let source = SourceArguments::tokens(&core, tokens, history, mask, tables, heads)?;
        RowRequest::new(py, core, source, dtype.as_deref(), out, stream, priority.as_deref())?.submit(py)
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
        let core = self.core()?;
        SourceArguments::tokens(&core, tokens, history, mask, tables, heads)?.hint(tokens.py(), &core)
    }

    /// Rows by id, with the shape of `ids` and then the row's width.
    #[pyo3(signature = (ids, *, table=0, dtype=None, out=None, stream=None, priority=None))]
    fn rows<'py>(
        &self,
        ids: &Object<'py>,
        table: usize,
        dtype: Option<Name>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<Name>,
    ) -> PyResult<Py<PyAny>> {
        let py = ids.py();
        let (core, source) = (self.core()?, SourceArguments::ids(ids, table)?);
        RowRequest::new(py, core, source, dtype.as_deref(), out, stream, priority.as_deref())?.run(py)
    }

    /// Starts a `rows`.
    #[pyo3(signature = (ids, *, table=0, dtype=None, out=None, stream=None, priority=None))]
    fn submit_rows<'py>(
        &self,
        ids: &Object<'py>,
        table: usize,
        dtype: Option<Name>,
        out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<Name>,
    ) -> PyResult<Ticket> {
        let py = ids.py();
        let (core, source) = (self.core()?, SourceArguments::ids(ids, table)?);
        RowRequest::new(py, core, source, dtype.as_deref(), out, stream, priority.as_deref())?.submit(py)
    }

    /// Reads these rows into the cache while the disk is idle.
    #[pyo3(signature = (ids, *, table=0))]
    fn hint_rows(&self, ids: &Object<'_>, table: usize) -> PyResult<()> {
        let core = self.core()?;
        SourceArguments::ids(ids, table)?.hint(ids.py(), &core)
    }

    /// A lease on all of these experts of a layer. Give the ids token after token. An id of -1 names no expert.
    #[pyo3(signature = (
        layer, ids, *, slots_out=None, stream=None, priority=None, chunk_experts=false, wait_for_slots=false
    ))]
    fn acquire<'py>(
        &self,
        layer: u32,
        ids: &Object<'py>,
        slots_out: Optional<'_, 'py>,
        stream: Optional<'_, 'py>,
        priority: Option<Name>,
        chunk_experts: bool,
        wait_for_slots: bool,
    ) -> PyResult<Py<PyAny>> {
        let context = self.context(layer, chunk_experts)?;
        let switches = Switches { wait_for_slots, ..Switches::default() };
        match slots_out {
            Some(out) => ExpertRequest::run_into(context, ids, out, stream, priority.as_deref(), switches),
            None => ExpertRequest::new(context, ids, stream, priority.as_deref())?
                .with_switches(switches)
                .run(ids.py()),
        }
    }

    /// Starts an `acquire`.
    #[pyo3(signature = (layer, ids, *, stream=None, priority=None, chunk_experts=false, wait_for_slots=false))]
    fn submit_acquire<'py>(
        &self,
        layer: u32,
        ids: &Object<'py>,
        stream: Optional<'_, 'py>,
        priority: Option<Name>,
        chunk_experts: bool,
        wait_for_slots: bool,
    ) -> PyResult<Ticket> {
        ExpertRequest::new(self.context(layer, chunk_experts)?, ids, stream, priority.as_deref())?
            .with_switches(Switches { wait_for_slots, ..Switches::default() })
            .submit(ids.py())
    }

    /// Serves any number of experts as a series of leases, the resident ones first.
    #[pyo3(signature = (
        layer, ids, *, stream=None, priority=None, chunk_experts=false, wait_for_slots=false, in_landing_order=false,
        borrow_pool=false
    ))]
    fn waves<'py>(
        &self,
        layer: u32,
        ids: &Object<'py>,
        stream: Optional<'_, 'py>,
        priority: Option<Name>,
        chunk_experts: bool,
        wait_for_slots: bool,
        in_landing_order: bool,
        borrow_pool: bool,
    ) -> PyResult<Waves> {
        ExpertRequest::new(self.context(layer, chunk_experts)?, ids, stream, priority.as_deref())?
            .with_switches(Switches { wait_for_slots, in_landing_order, borrow_pool })
            .waves(ids.py())
    }

    /// Reads these experts, the likeliest first, while the disk is idle.
    #[pyo3(signature = (layer, ids, *, chunk_experts=false))]
    fn hint_experts(&self, layer: u32, ids: &Object<'_>, chunk_experts: bool) -> PyResult<()> {
        ExpertRequest::new(self.context(layer, chunk_experts)?, ids, None, None)?.hint(ids.py())
    }

    /// Gives guesses for a layer's next acquire, the likeliest first. Only those that pay are read.
    #[pyo3(signature = (layer, ids, *, chunk_experts=false))]
    fn look_ahead(&self, layer: u32, ids: &Object<'_>, chunk_experts: bool) -> PyResult<()> {
        ExpertRequest::new(self.context(layer, chunk_experts)?, ids, None, None)?.look_ahead(ids.py())
    }

    /// Those of a layer's experts, or of `ids`, that are in a slot or on their way to one. This holds none of them.
    #[pyo3(signature = (layer, ids=None, *, chunk_experts=false))]
    fn resident<'py>(
        &self,
        py: Python<'py>,
        layer: u32,
        ids: Optional<'_, 'py>,
        chunk_experts: bool,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let context = self.context(layer, chunk_experts)?;
        let all = PyRange::new(py, 0, context.bank().map_or(0, ExpertBank::experts) as isize)?;
        PyTuple::new(py, ExpertRequest::new(context, ids.unwrap_or(&all), None, None)?.resident()?)
    }

    /// Each plane of a layer's packed slots by name, as [slot, ...]. Read only the slots that are leased.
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
    #[pyo3(
        signature = (max_tokens, *, table=0, dtype=Name("f32".into()), heads=None, timeout=None, fill_before_launch=false),
        text_signature = "($self, max_tokens, *, table=0, dtype='f32', heads=None, timeout=None, fill_before_launch=False)"
    )]
    fn gate<'py>(
        &self,
        py: Python<'py>,
        max_tokens: usize,
        table: usize,
        dtype: Name,
        heads: Optional<'_, 'py>,
        timeout: Option<f64>,
        fill_before_launch: bool,
    ) -> PyResult<Gate> {
        let core = self.core()?;
        let row_type = input::row_type(&dtype)?;
        let head_count = core.checkpoint().tables().get(table).map_or(0, Table::heads);
        let heads = input::indices(heads, "heads", head_count)?;
        Gate::new(py, core, max_tokens, table, row_type, heads, timeout, fill_before_launch)
    }

    /// Lets the expert slots take up to so many bytes, or a size such as "2GiB", and returns the bytes that they will
    /// take. It does not wait: a slot goes once it is neither leased nor being read into.
    fn resize_slots(&self, py: Python<'_>, memory: &Bound<'_, PyAny>) -> PyResult<u64> {
        let mut given = Overrides::default();
        given.set("memory", memory.str()?.to_cow()?.as_ref().as_ref()).or_raise()?;
        let core = self.core()?;
        gil::released(py, || core.resize_slots(given.memory.unwrap_or_default().0)).or_raise()
    }

    /// The memory of the expert slots that are in use now.
    #[getter]
    fn slot_bytes(&self) -> PyResult<u64> {
        Ok(self.core()?.slot_bytes())
    }

    /// Raises if the process could not take so many more bytes, even with the fewest slots.
    fn _check_room(&self, py: Python<'_>, bytes: u64) -> PyResult<()> {
        let core = self.core()?;
        gil::released(py, || core.check_room(bytes)).or_raise()
    }

    /// In words, the share of the experts that it opened with room for.
    fn _describe_share(&self) -> PyResult<String> {
        Ok(self.core()?.starting_share().or_raise()?.to_string())
    }

    /// Has `understage top` show it under this name, and follows the passes from now on.
    fn _monitor(&self, model: &Bound<'_, PyString>, host: String) -> PyResult<()> {
        let label = Label { model: model.to_string_lossy().into(), host, warnings: Vec::new() };
        *lock(&self.monitor) = Some(Arc::new(Monitor::new(Arc::clone(&**self.core()?), Some(label))));
        Ok(())
    }

    /// This thread begins a pass through the model.
    fn _begin_pass(&self, tokens: usize, is_prompt: bool) {
        let phase = if is_prompt { Phase::Prompts } else { Phase::Generation };
        self.monitor().inspect(|monitor| monitor.begin_pass(Some(phase), tokens));
    }

    fn _end_pass(&self) {
        self.monitor().inspect(|monitor| monitor.end_pass());
    }

    /// What limits the model's speed, once it has done some work.
    fn _verdict(&self) -> Option<String> {
        self.monitor()?.verdict()
    }

    /// Raises if a file that it reads has changed since the checkpoint was opened.
    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core()?;
        gil::released(py, || core.verify()).or_raise()
    }

    /// Raises if a file's contents have changed, as a request would after its reads.
    fn _check_files(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core()?;
        gil::released(py, || core.check_files()).or_raise()
    }

    /// Refuses all later requests and ends the open ones with StoppedError, without waiting. Statistics can still
    /// be read, and finished tickets keep their results.
    fn shutdown(&self) {
        let core = lock(&self.core).clone();
        core.iter().filter(|core| !core.is_inherited()).for_each(|core| core.shutdown());
    }

    /// Stops the engine, and waits for the work that has started. Unfinished requests raise StoppedError.
    /// Leases and slot views stay valid. It raises if memory had to be leaked.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        lock(&self.monitor).take();
        let core = lock(&self.core).take().and_then(ProcessOwned::into_inner);
        let Some(core) = core else { return Ok(()) };
        gil::released(py, || core.close()).or_raise()
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}
