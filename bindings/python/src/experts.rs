//! Requests for experts.

use std::sync::Arc;

use pyo3::prelude::*;
use understage::{Acquire, CancelToken, ErrorKind, ExpertBank, Priority};

use crate::array::Element;
use crate::error::{OrRaise, require};
use crate::foreign::Foreign;
use crate::input::{self, when, with};
use crate::integers::Argument;
use crate::lease::LeaseContext;
use crate::stream::Stream;
use crate::ticket::{Promise, Ticket};
use crate::waves::Waves;
use crate::{Object, gil};

/// An id that is -1 if it names no expert.
struct ExpertId(u32);

impl TryFrom<i128> for ExpertId {
    type Error = ();

    fn try_from(id: i128) -> Result<Self, ()> {
        match i32::try_from(id) {
            Ok(id @ -1..) => Ok(Self(id as u32)),
            _ => Err(()),
        }
    }
}

/// The keywords that switch on an [`Acquire`]'s methods of the same names.
#[derive(Clone, Copy, Default)]
pub struct Switches {
    pub wait_for_slots: bool,
    pub in_landing_order: bool,
    pub borrow_pool: bool,
}

pub struct ExpertRequest {
    context: LeaseContext,
    ids: Vec<u32>,
    priority: Option<Priority>,
    switches: Switches,
    cancel: CancelToken,
}

impl ExpertRequest {
    pub fn new(
        context: LeaseContext,
        ids: &Object<'_>,
        stream: Option<&Object<'_>>,
        priority: Option<&str>,
    ) -> PyResult<Self> {
        let experts = context.bank().map_or(0, ExpertBank::experts);
        Self::read(ids.py(), context, &Argument::new(ids, "ids")?.below(experts.into()), stream, priority)
    }

    fn read(
        py: Python<'_>,
        mut context: LeaseContext,
        ids: &Argument<'_>,
        stream: Option<&Object<'_>>,
        priority: Option<&str>,
    ) -> PyResult<Self> {
        context.stream = Stream::choose(py, stream, context.engine.device(), "an engine")?.map(Arc::new);
        let priority = input::priority(priority)?;
        let ids = ids.read()?.values.into_iter().map(|ExpertId(id)| id).collect();
        Ok(Self { context, ids, priority, switches: Switches::default(), cancel: CancelToken::new() })
    }

    pub fn with_switches(self, switches: Switches) -> Self {
        Self { switches, ..self }
    }

    fn acquire(&self) -> Acquire<'_> {
        let acquire = Acquire::new(self.context.layer, &self.ids).cancel_on(&self.cancel);
        let acquire = with(acquire, self.priority, Acquire::priority);
        let acquire = when(acquire, self.context.chunk_experts, Acquire::chunk_experts);
        let acquire = when(acquire, self.switches.wait_for_slots, Acquire::wait_for_slots);
        let acquire = when(acquire, self.switches.in_landing_order, Acquire::in_landing_order);
        when(acquire, self.switches.borrow_pool, Acquire::borrow_pool)
    }

    fn ticket(self, ticket: understage::Ticket) -> Ticket {
        Ticket::new(self.context.engine.clone(), ticket, self.cancel, Promise::Lease(self.context))
    }

    pub fn hint(&self, py: Python<'_>) -> PyResult<()> {
        gil::released(py, || self.context.engine.hint_experts(&self.acquire())).or_raise()
    }

    pub fn look_ahead(&self, py: Python<'_>) -> PyResult<()> {
        gil::released(py, || self.context.engine.look_ahead(&self.acquire())).or_raise()
    }

    pub fn resident(&self) -> PyResult<Vec<u32>> {
        self.context.engine.resident(&self.acquire()).or_raise()
    }

    pub fn submit(self, py: Python<'_>) -> PyResult<Ticket> {
        let ticket = gil::released(py, || self.context.engine.submit_acquire(&self.acquire())).or_raise()?;
        Ok(self.ticket(ticket))
    }

    pub fn run(mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // This blocks on a submit, so that Ctrl-C works, and the core cannot see that it might deadlock.
        self.switches.wait_for_slots &= !understage::Lease::is_any_held_by_this_thread();
        match gil::released(py, || self.context.engine.submit_acquire(&self.acquire())) {
            // Every ticket is taken. The core's blocking call still gets through, unlike a submit.
            Err(error) if error.kind() == ErrorKind::Busy => {
                let lease = gil::released(py, || self.context.engine.acquire(&self.acquire())).or_raise()?;
                Ok(Py::new(py, self.context.wrap(lease)?)?.into_any())
            }
            submitted => self.ticket(submitted.or_raise()?).result(py, None),
        }
    }

    /// An acquire that also writes the slot ids to `out`, or zeros after an error.
    pub fn run_into(
        context: LeaseContext,
        ids: &Object<'_>,
        out: &Object<'_>,
        stream: Option<&Object<'_>>,
        priority: Option<&str>,
        switches: Switches,
    ) -> PyResult<Py<PyAny>> {
        let py = out.py();
        let is_on_host = crate::foreign::device_of(out).ok().flatten() == Some(understage::Device::Host);
        // The stream still orders the lease's release, but a write to host memory does not use it.
        let out = Foreign::destination(out, if is_on_host { None } else { stream }, "slots_out")?;
        require!(
            out.dtype.matches(Element::INT32.dlpack()) && out.address.is_multiple_of(align_of::<i32>()),
            "slots_out has another type than aligned int32"
        );
        let ids = Argument::new(ids, "ids")?;
        out.check_room(1, ids.count, "slots_out")?;
        Self::read(py, context, &ids, stream, priority)?.with_switches(switches).write_slots(py, &out)
    }

    /// `out` holds aligned i32s.
    fn write_slots(self, py: Python<'_>, out: &Foreign) -> PyResult<Py<PyAny>> {
        let count = self.ids.len();
        out.line_stride(1, count, "slots_out")?;
        let lease = gil::released(py, || match &out.stream {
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
        Ok(Py::new(py, self.context.wrap(lease.or_raise()?)?)?.into_any())
    }

    pub fn waves(self, py: Python<'_>) -> PyResult<Waves> {
        let waves = gil::released(py, || self.context.engine.waves_owned(&self.acquire())).or_raise()?;
        Ok(Waves::new(waves, self.context, self.cancel, self.switches.wait_for_slots))
    }
}
