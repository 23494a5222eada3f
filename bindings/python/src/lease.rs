//! Leases on experts, one at a time or in waves.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use understage::{Acquire, CancelToken, Engine, ErrorKind, ExpertBank, Plane, Priority};

use crate::array::{Array, Element};
use crate::error::{OrRaise, StoppedError, refusal, require};
use crate::foreign::Foreign;
use crate::input::{self, Integers, with};
use crate::stream::Stream;
use crate::ticket::{Promise, Ticket};
use crate::{Object, lock};

/// What leases on one layer have in common.
#[derive(Clone)]
pub struct LeaseContext {
    engine: Arc<Engine>,
    /// The id of the process that opened the engine. A forked child has no slot memory.
    process: u32,
    layer: u32,
    chunk_experts: bool,
    /// On a GPU, the stream that reads the slots.
    stream: Option<Arc<Stream>>,
}

impl LeaseContext {
    pub fn new(engine: Arc<Engine>, process: u32, layer: u32, chunk_experts: bool) -> Self {
        Self { engine, process, layer, chunk_experts, stream: None }
    }

    pub fn wrap(self, lease: understage::Lease) -> Lease {
        Lease { ids: lease.ids().to_vec(), slots: lease.slots().to_vec(), held: Some((lease, self)).into() }
    }

    fn bank_to_view(&self) -> PyResult<&ExpertBank> {
        if self.process != std::process::id() {
            return Err(StoppedError::new_err("the engine was opened before this process forked"));
        }
        let checkpoint = self.engine.checkpoint();
        let layer = self.layer;
        let banks = if self.chunk_experts { checkpoint.chunk_banks() } else { checkpoint.expert_banks() };
        banks
            .iter()
            .find(|bank| bank.layer() == layer)
            .ok_or_else(|| refusal!("layer {layer} has no such experts"))
    }

    /// A view of slot memory, which the engine keeps allocated.
    fn view(&self, plane: &Plane, address: usize, slots: Option<usize>) -> Array {
        let (element, shape) = Element::with_shape_of(plane);
        Array {
            owner: self.engine.clone(),
            address,
            device: self.engine.info().device,
            element,
            shape: slots.into_iter().chain(shape).collect(),
            is_read_only: true,
        }
    }

    pub fn slot_arrays<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let planes = self.bank_to_view()?.planes();
        let arrays = PyDict::new(py);
        for array in &self.engine.info().slot_arrays {
            if array.chunk_experts == self.chunk_experts && array.layers.contains(&self.layer) {
                let plane = &planes[array.plane];
                arrays.set_item(plane.name(), self.view(plane, array.address, Some(array.slots)))?;
            }
        }
        require!(!arrays.is_empty(), "this engine serves no experts; open it with slots");
        Ok(arrays)
    }
}

pub struct ExpertRequest {
    context: LeaseContext,
    ids: Vec<u32>,
    priority: Option<Priority>,
    cancel: CancelToken,
}

impl ExpertRequest {
    pub fn new(
        mut context: LeaseContext,
        ids: &Object<'_>,
        stream: Option<&Object<'_>>,
        priority: Option<&str>,
    ) -> PyResult<Self> {
        context.stream =
            Stream::choose(ids.py(), stream, context.engine.info().device, "an engine")?.map(Arc::new);
        let ids = Integers::read(ids, "ids")?.values;
        let priority = input::priority(priority)?;
        Ok(Self { context, ids, priority, cancel: CancelToken::new() })
    }

    fn acquire(&self) -> Acquire<'_> {
        let acquire = Acquire::new(self.context.layer, &self.ids).cancel_on(&self.cancel);
        let acquire = with(acquire, self.priority, Acquire::priority);
        if self.context.chunk_experts { acquire.chunk_experts() } else { acquire }
    }

    fn ticket(self, ticket: understage::Ticket) -> Ticket {
        Ticket::new(self.context.engine.clone(), ticket, self.cancel, Promise::Lease(self.context))
    }

    pub fn hint(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.context.engine.hint_experts(&self.acquire())).or_raise()
    }

    pub fn submit(self, py: Python<'_>) -> PyResult<Ticket> {
        let ticket = py.detach(|| self.context.engine.submit_acquire(&self.acquire())).or_raise()?;
        Ok(self.ticket(ticket))
    }

    pub fn run(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match py.detach(|| self.context.engine.submit_acquire(&self.acquire())) {
            // Every ticket is taken. The core's blocking call still gets through, unlike a submit.
            Err(error) if error.kind() == ErrorKind::Busy => {
                let lease = py.detach(|| self.context.engine.acquire(&self.acquire())).or_raise()?;
                Ok(Py::new(py, self.context.wrap(lease))?.into_any())
            }
            submitted => self.ticket(submitted.or_raise()?).result(py, None),
        }
    }

    /// Also writes the slot ids to `out`, or zeros after an error.
    pub fn run_into(self, out: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Py<PyAny>> {
        let py = out.py();
        let count = self.ids.len();
        let is_on_host = crate::foreign::device_of(out).ok().flatten() == Some(understage::Device::Host);
        // The stream still orders the lease's release, but a write to host memory does not use it.
        let stream = if is_on_host { None } else { stream };
        let out = Foreign::destination(out, stream, "slots_out")?;
        require!(
            out.dtype.matches(Element::INT32.dlpack()) && out.address.is_multiple_of(align_of::<i32>()),
            "slots_out has another type than aligned int32"
        );
        out.line_stride(1, count, "slots_out")?;
        let lease = py.detach(|| match &out.stream {
            _ if count == 0 => self.context.engine.acquire(&self.acquire()),
            Some(stream) => {
                // SAFETY: `out` outlives the call, and the write is enqueued on the stream that uses it.
                let mut slots = unsafe { out.buffer() };
                self.context.engine.acquire_on(&self.acquire(), &mut slots, stream.raw())
            }
            None => {
                let first = std::ptr::with_exposed_provenance_mut(out.address);
                // SAFETY: `out` is this many packed, aligned and writable i32s on the host.
                let slots = unsafe { std::slice::from_raw_parts_mut(first, count) };
                self.context.engine.acquire_into(&self.acquire(), slots)
            }
        });
        Ok(Py::new(py, self.context.wrap(lease.or_raise()?))?.into_any())
    }

    pub fn waves(self, py: Python<'_>) -> PyResult<Waves> {
        // SAFETY: `Series` keeps the engine, and drops the borrow first.
        let engine: &'static Engine = unsafe { &*Arc::as_ptr(&self.context.engine) };
        let waves = py.detach(|| engine.waves(&self.acquire())).or_raise()?;
        let resident = waves.resident().to_vec();
        let series = Series { waves, context: self.context, cancel: self.cancel };
        Ok(Waves { resident, current: None, series: Some(series) })
    }
}

/// Experts of one layer that stay in their slots until this is released. It is a context manager.
#[pyclass(frozen, module = "understage")]
pub struct Lease {
    ids: Vec<u32>,
    slots: Vec<u32>,
    held: Mutex<Option<(understage::Lease, LeaseContext)>>,
}

#[pymethods]
impl Lease {
    #[getter]
    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.ids)
    }

    #[getter]
    fn slots<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.slots)
    }

    /// An expert's planes by name. After the release they may hold another expert.
    fn planes<'py>(&self, py: Python<'py>, expert: u32) -> PyResult<Bound<'py, PyDict>> {
        let (addresses, context): (Vec<usize>, LeaseContext) = {
            let held = lock(&self.held);
            let (lease, context) = held.as_ref().ok_or_else(|| refusal!("the lease has been released"))?;
            let buffers = lease.slot_of(expert).and_then(|slot| lease.planes(slot));
            let buffers = buffers.ok_or_else(|| refusal!("the lease does not hold expert {expert}"))?;
            (buffers.iter().map(|buffer| buffer.address()).collect(), context.clone())
        };
        let planes = PyDict::new(py);
        for (plane, address) in context.bank_to_view()?.planes().iter().zip(addresses) {
            planes.set_item(plane.name(), context.view(plane, address, None))?;
        }
        Ok(planes)
    }

    /// Lets the slots be reused: on a GPU, after the work that the lease's stream holds now.
    fn release(&self) -> PyResult<()> {
        let held = lock(&self.held).take();
        match held {
            Some((lease, LeaseContext { stream: Some(stream), .. })) => {
                lease.release_on(stream.raw()).or_raise()
            }
            _ => Ok(()),
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.release()
    }

    fn __repr__(&self) -> String {
        format!("<understage.Lease of experts {:?} in slots {:?}>", self.ids, self.slots)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The lease is released even if this fails, and a drop cannot raise the error.
        let _ = self.release();
    }
}

struct Series {
    /// Borrows the engine of `context`, so it is listed, and dropped, first.
    waves: understage::Waves<'static>,
    context: LeaseContext,
    cancel: CancelToken,
}

impl Drop for Series {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}

/// Leases that together hold each expert once. Asking for the next releases the one before.
#[pyclass(module = "understage")]
pub struct Waves {
    resident: Vec<u32>,
    current: Option<Py<Lease>>,
    series: Option<Series>,
}

impl Waves {
    fn release_current(&mut self) -> PyResult<()> {
        self.current.take().map_or(Ok(()), |lease| lease.get().release())
    }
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

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Py<Lease>>> {
        self.release_current()?;
        let Some(Series { waves, context, .. }) = &mut self.series else { return Ok(None) };
        let Some(lease) = py.detach(|| waves.next()) else {
            self.close(py)?;
            return Ok(None);
        };
        let lease = Py::new(py, context.clone().wrap(lease.or_raise()?))?;
        self.current = Some(lease.clone_ref(py));
        if let Err(interruption) = py.check_signals() {
            self.close(py)?;
            return Err(interruption);
        }
        Ok(Some(lease))
    }

    /// Releases the current lease, and cancels the waves to come.
    fn close(&mut self, py: Python<'_>) -> PyResult<()> {
        let released = self.release_current();
        let series = self.series.take();
        py.detach(|| drop(series));
        released
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}
