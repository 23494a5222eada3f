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
pub struct Terms {
    engine: Arc<Engine>,
    /// The one that opened the engine. A forked child has no slot memory.
    process: u32,
    layer: u32,
    chunk_experts: bool,
    /// On a GPU, where the slots are read.
    stream: Option<Arc<Stream>>,
}

impl Terms {
    pub fn new(engine: Arc<Engine>, process: u32, layer: u32, chunk_experts: bool) -> Self {
        Self { engine, process, layer, chunk_experts, stream: None }
    }

    pub fn hold(self, lease: understage::Lease) -> Lease {
        Lease { ids: lease.ids().to_vec(), slots: lease.slots().to_vec(), held: Some((lease, self)).into() }
    }

    fn bank_to_view(&self) -> PyResult<&ExpertBank> {
        if self.process != std::process::id() {
            return Err(StoppedError::new_err("the engine was opened before this process forked"));
        }
        let (checkpoint, layer) = (self.engine.checkpoint(), self.layer);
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
        let (planes, arrays) = (self.bank_to_view()?.planes(), PyDict::new(py));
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
    terms: Terms,
    ids: Vec<u32>,
    priority: Option<Priority>,
    cancel: CancelToken,
}

impl ExpertRequest {
    pub fn new(
        mut terms: Terms,
        ids: &Object<'_>,
        stream: Option<&Object<'_>>,
        priority: Option<&str>,
    ) -> PyResult<Self> {
        terms.stream =
            Stream::choose(ids.py(), stream, terms.engine.info().device, "an engine")?.map(Arc::new);
        let (ids, priority) = (Integers::read(ids, "ids")?.values, input::priority(priority)?);
        Ok(Self { terms, ids, priority, cancel: CancelToken::new() })
    }

    fn acquire(&self) -> Acquire<'_> {
        let acquire = Acquire::new(self.terms.layer, &self.ids).cancel_on(&self.cancel);
        let acquire = with(acquire, self.priority, Acquire::priority);
        if self.terms.chunk_experts { acquire.chunk_experts() } else { acquire }
    }

    fn ticket(self, ticket: understage::Ticket) -> Ticket {
        Ticket::new(self.terms.engine.clone(), ticket, self.cancel, Promise::Lease(self.terms))
    }

    pub fn hint(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.terms.engine.hint_experts(&self.acquire())).or_raise()
    }

    pub fn submit(self, py: Python<'_>) -> PyResult<Ticket> {
        let ticket = py.detach(|| self.terms.engine.submit_acquire(&self.acquire())).or_raise()?;
        Ok(self.ticket(ticket))
    }

    pub fn run(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match py.detach(|| self.terms.engine.submit_acquire(&self.acquire())) {
            // Unlike a submit, a blocking call gets through while others hold every ticket.
            Err(error) if error.kind() == ErrorKind::Busy => {
                let lease = py.detach(|| self.terms.engine.acquire(&self.acquire())).or_raise()?;
                Ok(Py::new(py, self.terms.hold(lease))?.into_any())
            }
            submitted => self.ticket(submitted.or_raise()?).result(py, None),
        }
    }

    /// Also writes the slot ids to `out`, or zeros after an error.
    pub fn run_into(self, out: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<Py<PyAny>> {
        let (py, count) = (out.py(), self.ids.len());
        let is_on_host = crate::foreign::device_of(out).ok().flatten() == Some(understage::Device::Host);
        let out = Foreign::destination(out, stream.filter(|_| !is_on_host), "slots_out")?;
        require!(
            out.dtype.matches(Element::INT32.dlpack()) && out.address.is_multiple_of(align_of::<i32>()),
            "slots_out has another type than aligned int32"
        );
        out.line_stride(1, count, "slots_out")?;
        let lease = py.detach(|| match &out.stream {
            _ if count == 0 => self.terms.engine.acquire(&self.acquire()),
            Some(stream) => {
                // SAFETY: `out` outlives the call, and the write is in the order of the stream that uses it.
                let mut slots = unsafe { out.buffer() };
                self.terms.engine.acquire_on(&self.acquire(), &mut slots, stream.raw())
            }
            None => {
                let first = std::ptr::with_exposed_provenance_mut(out.address);
                // SAFETY: `out` is this many packed, aligned and writable i32s on the host.
                self.terms
                    .engine
                    .acquire_into(&self.acquire(), unsafe { std::slice::from_raw_parts_mut(first, count) })
            }
        });
        Ok(Py::new(py, self.terms.hold(lease.or_raise()?))?.into_any())
    }

    pub fn waves(self, py: Python<'_>) -> PyResult<Waves> {
        // SAFETY: `Series` keeps the engine, and drops the borrow first.
        let engine: &'static Engine = unsafe { &*Arc::as_ptr(&self.terms.engine) };
        let waves = py.detach(|| engine.waves(&self.acquire())).or_raise()?;
        let resident = waves.resident().to_vec();
        let series = Series { waves, terms: self.terms, cancel: self.cancel };
        Ok(Waves { resident, current: None, series: Some(series) })
    }
}

/// Experts of one layer that stay in their slots until this is released. It is a context manager.
#[pyclass(frozen, module = "understage")]
pub struct Lease {
    ids: Vec<u32>,
    slots: Vec<u32>,
    held: Mutex<Option<(understage::Lease, Terms)>>,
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
        let (addresses, terms): (Vec<usize>, Terms) = {
            let held = lock(&self.held);
            let (lease, terms) = held.as_ref().ok_or_else(|| refusal!("the lease has been released"))?;
            let buffers = lease.slot_of(expert).and_then(|slot| lease.planes(slot));
            let buffers = buffers.ok_or_else(|| refusal!("the lease does not hold expert {expert}"))?;
            (buffers.iter().map(|buffer| buffer.address()).collect(), terms.clone())
        };
        let planes = PyDict::new(py);
        for (plane, address) in terms.bank_to_view()?.planes().iter().zip(addresses) {
            planes.set_item(plane.name(), terms.view(plane, address, None))?;
        }
        Ok(planes)
    }

    /// Lets the slots be reused: on a GPU, after the work that the lease's stream holds now.
    fn release(&self) -> PyResult<()> {
        let held = lock(&self.held).take();
        match held {
            Some((lease, Terms { stream: Some(stream), .. })) => lease.release_on(stream.raw()).or_raise(),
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
        // It is released also after an error, which has nowhere to go.
        let _ = self.release();
    }
}

struct Series {
    /// Borrows the engine of `terms`, and so comes first.
    waves: understage::Waves<'static>,
    terms: Terms,
    cancel: CancelToken,
}

impl Drop for Series {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}

/// Leases that together hold each expert once. Asking for the next releases the last.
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
        let Some(Series { waves, terms, .. }) = &mut self.series else { return Ok(None) };
        let Some(lease) = py.detach(|| waves.next()) else { return self.close(py).map(|()| None) };
        let lease = Py::new(py, terms.clone().hold(lease.or_raise()?))?;
        self.current = Some(lease.clone_ref(py));
        py.check_signals().or_else(|interruption| self.close(py).and(Err(interruption)))?;
        Ok(Some(lease))
    }

    /// Releases the current lease, and cancels the waves to come.
    fn close(&mut self, py: Python<'_>) -> PyResult<()> {
        let (released, series) = (self.release_current(), self.series.take());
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
