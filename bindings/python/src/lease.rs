//! Leases, and views of their slots.

use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use understage::{ExpertBank, Plane, SlotArray, SlotLayout};

use crate::array::{Array, Element};
use crate::error::{OrRaise, refusal, require};
use crate::integers::reserve;
use crate::process::ProcessOwned;
use crate::shared::Core;
use crate::stream::Stream;
use crate::{lock, log};

/// A lease's `repr` lists no more ids than this.
const MAX_SHOWN_IDS: usize = 1024;

/// What leases on one layer have in common.
#[derive(Clone)]
pub struct LeaseContext {
    pub engine: Core,
    pub layer: u32,
    pub chunk_experts: bool,
    /// On a GPU, the stream that reads the slots.
    pub stream: Option<Arc<Stream>>,
}

impl LeaseContext {
    pub fn new(engine: Core, layer: u32, chunk_experts: bool) -> Self {
        Self { engine, layer, chunk_experts, stream: None }
    }

    pub fn wrap(self, lease: understage::Lease) -> PyResult<Lease> {
        let ids = copy(lease.ids())?;
        let slots = copy(lease.slots())?;
        let held = self.engine.clone().sibling(Some(Held::new(lease, self)).into());
        Ok(Lease(Arc::new(LeaseState { ids, slots, held })))
    }

    pub fn bank(&self) -> Option<&ExpertBank> {
        let checkpoint = self.engine.checkpoint();
        let banks = if self.chunk_experts { checkpoint.chunk_banks() } else { checkpoint.expert_banks() };
        banks.iter().find(|bank| bank.layer() == self.layer)
    }

    fn bank_to_view(&self) -> PyResult<&ExpertBank> {
        // A forked child has no slot memory.
        self.engine.check_process()?;
        self.bank().ok_or_else(|| refusal!("layer {} has no such experts", self.layer))
    }

    /// A view of slot memory, which `owner` keeps allocated.
    fn view(
        &self,
        owner: Arc<dyn Send + Sync>,
        plane: &Plane,
        address: usize,
        slots: Option<usize>,
    ) -> Array {
        let (element, shape) = Element::with_shape_of(plane);
        Array {
            owner,
            address,
            device: self.engine.device(),
            element,
            shape: slots.into_iter().chain(shape).collect(),
            is_read_only: true,
        }
    }

    pub fn slot_arrays<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let planes = self.bank_to_view()?.planes();
        let arrays = PyDict::new(py);
        let info = self.engine.info();
        for array in &info.slot_arrays {
            if array.chunk_experts == self.chunk_experts && array.layers.contains(&self.layer) {
                let plane = &planes[array.plane];
                let mut view =
                    self.view(Arc::new(self.engine.clone()), plane, array.address, Some(array.slots));
                if array.joined_plane.is_some() {
                    // A scalar has no rows to double.
                    match view.shape.get_mut(1) {
                        Some(rows) => *rows *= 2,
                        None => view.shape.push(2),
                    }
                }
                arrays.set_item(array_name(array, planes), view)?;
            }
        }
        let is_padded = info.slot_pools.iter().any(|pool| pool.layout == SlotLayout::Padded);
        require!(
            !is_padded,
            "padded slots have no arrays; use Lease.planes, or set experts.layout = \"packed\""
        );
        require!(
            !arrays.is_empty(),
            "this engine serves no experts of layer {}; open it with memory or slots",
            self.layer
        );
        Ok(arrays)
    }
}

/// Its key in `Engine.slot_arrays`. `planes` are its bank's.
pub fn array_name(array: &SlotArray, planes: &[Plane]) -> String {
    let name = planes[array.plane].name();
    if array.joined_plane.is_some() { name.replacen("gate", "gate_up", 1) } else { name.to_owned() }
}

/// The id that names no expert, and its slot, become -1.
fn copy(ids: &[u32]) -> PyResult<Vec<i32>> {
    let mut copy = Vec::new();
    reserve(&mut copy, ids.len(), "the lease")?;
    copy.extend(ids.iter().map(|&id| id as i32));
    Ok(copy)
}

/// Experts of one layer that stay in their slots until this is released. It is a context manager.
#[pyclass(frozen, module = "understage")]
#[derive(Clone)]
pub struct Lease(Arc<LeaseState>);

struct LeaseState {
    ids: Vec<i32>,
    slots: Vec<i32>,
    /// `None` once it is released.
    held: ProcessOwned<Mutex<Option<Held>>>,
}

struct Held {
    slots: Arc<ProcessOwned<Slots>>,
    /// Each slot of which views were made, and those views' owner.
    viewed: Vec<(u32, Weak<ViewOwner>)>,
}

type ViewOwner = Arc<ProcessOwned<Slots>>;

/// What a lease and its views share. The last of them to go releases the slots.
struct Slots {
    lease: Mutex<Option<understage::Lease>>,
    context: LeaseContext,
}

impl Slots {
    /// Releases all but the `kept` slots.
    fn release(&self, kept: &[u32]) -> understage::Result<()> {
        let stream = self.context.stream.as_ref().map(|stream| stream.raw());
        let mut lease = lock(&self.lease);
        match &mut *lease {
            Some(lease) if !kept.is_empty() => lease.keep_only(kept, stream),
            _ => lease.take().zip(stream).map_or(Ok(()), |(lease, stream)| lease.release_on(stream)),
        }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // They are released even if this fails, and a drop cannot raise the error.
        let _ = self.release(&[]);
    }
}

impl Held {
    fn new(lease: understage::Lease, context: LeaseContext) -> Self {
        let slots = context.engine.clone().sibling(Slots { lease: Some(lease).into(), context });
        Self { slots: Arc::new(slots), viewed: Vec::new() }
    }

    /// The addresses of an expert's planes, and the owner of their views.
    fn view(&mut self, expert: u32) -> Option<(Vec<usize>, Arc<ViewOwner>)> {
        let lease = lock(&self.slots.lease);
        let slot = lease.as_ref()?.slot_of(expert)?;
        let addresses = lease.as_ref()?.planes(slot)?.iter().map(|buffer| buffer.address()).collect();
        let owner = Arc::new(self.slots.clone());
        self.viewed.retain(|(_, owner)| owner.strong_count() > 0);
        self.viewed.push((slot, Arc::downgrade(&owner)));
        Some((addresses, owner))
    }
}

impl LeaseState {
    fn release(&self) -> PyResult<()> {
        if self.held.is_inherited() {
            return Ok(());
        }
        // The lock is kept, so that no other thread's release returns before the slots are free.
        let mut held = lock(&self.held);
        let Some(Held { slots, viewed }) = held.take() else { return Ok(()) };
        let in_view = viewed.iter().filter(|(_, owner)| owner.strong_count() > 0);
        let outcome = slots.release(&in_view.map(|&(slot, _)| slot).collect::<Vec<_>>());
        // Raising, and dropping the context, may run Python code.
        drop(held);
        outcome.or_raise()
    }
}

impl Drop for LeaseState {
    fn drop(&mut self) {
        // The lease is released even if this fails, and a drop cannot raise the error.
        let _ = self.release();
    }
}

impl Lease {
    /// Releases it, with or without the GIL.
    pub fn give_back(&self) -> PyResult<()> {
        self.0.release()
    }
}

#[pymethods]
impl Lease {
    #[getter]
    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.0.ids)
    }

    #[getter]
    fn slots<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.0.slots)
    }

    /// The slot of an expert, or None if the lease does not hold it.
    fn slot_of(&self, expert: i64) -> PyResult<Option<u32>> {
        self.0.held.check_process()?;
        let slot_in = |held: &Held| lock(&held.slots.lease).as_ref()?.slot_of(u32::try_from(expert).ok()?);
        Ok(lock(&self.0.held).as_ref().and_then(slot_in))
    }

    /// An expert's planes by name. They keep its slot for as long as they exist, even after the release.
    fn planes<'py>(&self, py: Python<'py>, expert: u32) -> PyResult<Bound<'py, PyDict>> {
        self.0.held.check_process()?;
        let viewed = lock(&self.0.held).as_mut().map(|held| held.view(expert));
        let viewed = viewed.ok_or_else(|| refusal!("the lease has been released"))?;
        let (addresses, owner) = viewed.ok_or_else(|| refusal!("the lease does not hold expert {expert}"))?;
        let context = &owner.context;
        let planes = PyDict::new(py);
        for (plane, address) in context.bank_to_view()?.planes().iter().zip(addresses) {
            planes.set_item(plane.name(), context.view(owner.clone(), plane, address, None))?;
        }
        Ok(planes)
    }

    /// Lets the slots be reused: on a GPU, after the work that the lease's stream holds now.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let outcome = self.give_back();
        log::deliver(py);
        outcome
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.release(py)
    }

    fn __repr__(&self) -> String {
        let LeaseState { ids, slots, .. } = &*self.0;
        if ids.len() > MAX_SHOWN_IDS {
            return format!("<understage.Lease of {} expert ids>", ids.len());
        }
        format!("<understage.Lease of experts {ids:?} in slots {slots:?}>")
    }
}
