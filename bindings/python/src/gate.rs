//! The graph gate.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use understage::{Device, GateOptions, GateStep};

use crate::array::{Array, Element, RowType};
use crate::batch::BatchArguments;
use crate::checkpoint::table_of;
use crate::error::{OrRaise, StoppedError, refusal, require};
use crate::foreign::Foreign;
use crate::input::{self, with};
use crate::process::ProcessOwned;
use crate::shared::Core;
use crate::stream::Stream;
use crate::{Object, gil, lock};

/// A place in captured CUDA graphs at which the stream waits for one table's rows.
#[pyclass(frozen, module = "understage")]
pub struct Gate {
    open: Mutex<Option<Arc<ProcessOwned<Open>>>>,
    device: Device,
    row_type: RowType,
    max_tokens: usize,
    line_values: usize,
    vocab_size: u32,
}

struct Open {
    /// Listed first, so that it is dropped first. That waits for the GPU, which may still be writing to the
    /// destinations.
    gate: understage::Gate,
    _engine: Core,
    destinations: Mutex<Vec<Foreign>>,
}

impl Gate {
    pub fn new(
        py: Python<'_>,
        engine: Core,
        max_tokens: usize,
        table: usize,
        row_type: RowType,
        heads: Option<Vec<usize>>,
        timeout: Option<f64>,
        fill_before_launch: bool,
    ) -> PyResult<Self> {
        let options =
            with(GateOptions::new(table, max_tokens, row_type.dtype), heads.as_deref(), GateOptions::heads);
        let options = with(options, timeout.map(input::timeout).transpose()?, GateOptions::timeout);
        let options = if fill_before_launch { options.fill_before_launch() } else { options };
        let gate = gil::released(py, || engine.gate(&options)).or_raise()?;
        let table = table_of(engine.checkpoint(), table)?;
        let line_values = heads.map_or(table.heads(), |heads| heads.len()) * row_type.width(table);
        let device = engine.device();
        let open = engine.sibling(Open { gate, _engine: engine.clone(), destinations: Mutex::default() });
        let open = Some(Arc::new(open)).into();
        Ok(Self { open, device, row_type, max_tokens, line_values, vocab_size: table.vocab_size() })
    }

    fn open(&self) -> PyResult<Arc<ProcessOwned<Open>>> {
        let open = lock(&self.open).clone().ok_or_else(|| StoppedError::new_err("the gate was closed"))?;
        open.check_process()?;
        Ok(open)
    }
}

#[pymethods]
impl Gate {
    /// Puts "wait for the rows, then write them to `out` as [token, head, value]" into the stream.
    /// The gate keeps `out`, and must itself be kept for as long as the graph is replayed.
    #[pyo3(signature = (out, *, stream=None))]
    fn record(&self, out: &Object<'_>, stream: Option<&Object<'_>>) -> PyResult<()> {
        let open = self.open()?;
        let out = Foreign::destination(out, stream, "out")?;
        let expected = self.device;
        let stream =
            out.stream.as_ref().ok_or_else(|| refusal!("out is on the host, expected {expected}"))?.raw();
        out.row_type(Some(self.row_type))?;
        require!(out.shape.len() > 1, "out has shape {:?}, expected [token, head, value]", out.shape);
        let tokens = out.shape[0];
        let stride = out.line_stride(tokens, self.line_values, "out")?;
        // SAFETY: the destination is kept with the gate, which the caller keeps.
        unsafe { open.gate.record(stream, &out.buffer(), tokens, Some(stride)) }.or_raise()?;
        let is_known = |kept: &Foreign| kept.address == out.address && kept.shape == out.shape;
        let mut kept = lock(&open.destinations);
        if !kept.iter().any(is_known) {
            kept.push(out);
        }
        Ok(())
    }

    /// Starts on the rows for the next replay. Call it before the launch, outside any capture.
    #[pyo3(signature = (tokens, *, history=None, mask=None, late=false, stream=None))]
    fn submit(
        &self,
        tokens: &Object<'_>,
        history: Option<&Object<'_>>,
        mask: Option<&Object<'_>>,
        late: bool,
        stream: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let py = tokens.py();
        let open = self.open()?;
        let mut arguments = BatchArguments::new(tokens, history, mask)?;
        arguments.tokens = arguments.tokens.at_most(self.max_tokens)?;
        let batch = arguments.read(self.vocab_size)?;
        let stream = Stream::choose(py, stream, self.device, "a gate")?
            .ok_or_else(|| refusal!("the gate is on {}, which has no streams", self.device))?;
        let sequences = batch.sequences()?;
        let step = GateStep::new(&sequences);
        let step = if late { step.late_tokens() } else { step };
        gil::released(py, || open.gate.submit(stream.raw(), &step)).or_raise()
    }

    /// Raises the first reason, since the last check, why a replay got NaNs.
    fn check(&self) -> PyResult<()> {
        self.open()?.gate.check().or_raise()
    }

    #[getter]
    fn late_tokens(&self) -> PyResult<Array> {
        let open = self.open()?;
        Ok(Array {
            address: open.gate.late_tokens(),
            owner: open,
            device: Device::Host,
            element: Element::INT32,
            shape: vec![self.max_tokens],
            is_read_only: false,
        })
    }

    #[getter]
    fn waits_on_gpu(&self) -> PyResult<bool> {
        Ok(self.open()?.gate.waits_on_gpu())
    }

    /// Waits for the GPU's work, and frees the gate. Its graphs must not be replayed afterwards. It raises as a
    /// last check would.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let open = lock(&self.open).take();
        match open.map(Arc::try_unwrap) {
            Some(Ok(open)) => {
                let Some(Open { gate, _engine, destinations: _kept }) = open.into_inner() else {
                    return Ok(());
                };
                gil::released(py, || gate.close()).or_raise()
            }
            // A view of the late tokens keeps it.
            Some(Err(open)) if !open.is_inherited() => open.gate.check().or_raise(),
            _ => Ok(()),
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}
