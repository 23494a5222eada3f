//! Requests for table rows, and where they go.

use std::sync::Arc;

use pyo3::prelude::*;
use understage::{Buffer, CancelToken, Device, Dtype, Engine, ErrorKind, Gather, Priority, Rejected, Rows};

use crate::Object;
use crate::array::{Array, Element};
use crate::checkpoint::table_of;
use crate::error::{OrRaise, require};
use crate::foreign::Foreign;
use crate::input::{self, Batch, Integers, with};
use crate::ticket::{Promise, Ticket};

/// A request of up to this many rows uses the core's blocking call. Ctrl-C cannot interrupt that, but it
/// takes only milliseconds.
const FEW_ROWS: usize = 4096;

pub enum Source {
    Tokens { batch: Batch, tables: Option<Vec<usize>>, heads: Option<Vec<usize>> },
    Ids { table: usize, ids: Integers<u64> },
}

/// The caller's `out`, or a new array.
pub struct Destination {
    pub result: Py<PyAny>,
    memory: Foreign,
}

pub struct RowRequest {
    engine: Arc<Engine>,
    source: Source,
    dtype: Dtype,
    priority: Option<Priority>,
    stride: usize,
    rows: usize,
    destination: Destination,
}

impl Source {
    pub fn tokens(
        tokens: &Object<'_>,
        history: Option<&Object<'_>>,
        mask: Option<&Object<'_>>,
        tables: Option<&Object<'_>>,
        heads: Option<&Object<'_>>,
    ) -> PyResult<Self> {
        Ok(Self::Tokens {
            batch: Batch::read(tokens, history, mask)?,
            tables: input::indices(tables, "tables")?,
            heads: input::indices(heads, "heads")?,
        })
    }

    pub fn ids(ids: &Object<'_>, table: usize) -> PyResult<Self> {
        Ok(Self::Ids { table, ids: Integers::read(ids, "ids")? })
    }

    /// Builds the core's request, and passes it to the call for its kind.
    fn visit<T>(
        &self,
        dtype: Dtype,
        on_gather: impl FnOnce(Gather<'_>) -> T,
        on_rows: impl FnOnce(Rows<'_>) -> T,
    ) -> T {
        match self {
            Self::Tokens { batch, tables, heads } => {
                let sequences = batch.sequences();
                let gather = with(Gather::new(&sequences, dtype), tables.as_deref(), Gather::tables);
                on_gather(with(gather, heads.as_deref(), Gather::heads))
            }
            Self::Ids { table, ids } => on_rows(Rows::new(*table, &ids.values, dtype)),
        }
    }

    pub fn hint(&self, engine: &Engine) -> understage::Result<()> {
        self.visit(Dtype::Raw, |gather| engine.hint_gather(&gather), |rows| engine.hint_rows(&rows))
    }

    /// The result's shape, and how many of its leading dimensions index lines. A line holds the values of one
    /// token or of one id.
    fn shape(&self, engine: &Engine, dtype: Dtype) -> PyResult<(Vec<usize>, usize)> {
        let width = |index: usize| {
            PyResult::Ok(table_of(engine.checkpoint(), index)?.row_bytes(dtype) / Element::of(dtype).bytes)
        };
        let (batch, tables, heads) = match self {
            Self::Ids { table, ids } => {
                return Ok(([&ids.shape[..], &[width(*table)?]].concat(), ids.shape.len()));
            }
            Self::Tokens { batch, tables, heads } => (batch, tables.as_deref(), heads.as_deref()),
        };
        // Let the core check the selection, so that its messages are used.
        let selection = with(with(Gather::new(&[], dtype), tables, Gather::tables), heads, Gather::heads);
        engine.gather_len(&selection).or_raise()?;
        let all = engine.checkpoint().tables();
        let widths = match tables {
            Some(tables) => tables.iter().copied().map(width).collect::<PyResult<Vec<_>>>()?,
            None => (0..all.len()).map(width).collect::<PyResult<_>>()?,
        };
        require!(
            widths.iter().all(|&each| each == widths[0]),
            "the tables' rows have {widths:?} values, which is no one array; choose one with tables="
        );
        Ok((vec![batch.tokens(), widths.len(), heads.map_or(all[0].heads(), <[_]>::len), widths[0]], 1))
    }
}

impl RowRequest {
    pub fn new(
        py: Python<'_>,
        engine: Arc<Engine>,
        source: Source,
        dtype: Option<&str>,
        out: Option<&Object<'_>>,
        stream: Option<&Object<'_>>,
        priority: Option<&str>,
    ) -> PyResult<Self> {
        require!(out.is_some() || stream.is_none(), "a stream is given, which needs out on a GPU");
        let wanted = dtype.map(input::dtype).transpose()?;
        let priority = input::priority(priority)?;
        let given = out.map(|out| Foreign::destination(out, stream, "out")).transpose()?;
        let dtype = given.as_ref().map_or(Ok(wanted.unwrap_or(Dtype::F32)), |out| out.row_dtype(wanted))?;
        let (shape, line_dimensions) = source.shape(&engine, dtype)?;
        let count = |dimensions: &[usize]| dimensions.iter().product::<usize>();
        let lines = count(&shape[..line_dimensions]);
        let line_values = count(&shape[line_dimensions..]);
        let rows = count(&shape[..shape.len() - 1]);
        let destination = match out.zip(given) {
            Some((out, memory)) => Destination { result: out.clone().unbind(), memory },
            None => Destination::allocate(py, &engine, shape, Element::of(dtype))?,
        };
        let stride = destination.memory.line_stride(lines, line_values, "out")?;
        Ok(Self { engine, source, dtype, priority, stride, rows, destination })
    }

    /// # Safety
    /// The destination must be kept until the request is complete.
    unsafe fn start<T>(
        &self,
        cancel: &CancelToken,
        on_gather: impl FnOnce(&Engine, &Gather<'_>, Buffer) -> Result<T, Rejected>,
        on_rows: impl FnOnce(&Engine, &Rows<'_>, Buffer) -> Result<T, Rejected>,
    ) -> understage::Result<T> {
        let Self { engine, priority, stride, destination: Destination { memory, .. }, .. } = self;
        // An empty destination becomes a host buffer, which cannot be written on a stream.
        let stream = if self.rows > 0 { memory.stream.as_ref().map(|stream| stream.raw()) } else { None };
        // SAFETY: the caller keeps the destination, and only one of the two calls makes a buffer.
        let buffer = || unsafe { memory.buffer() };
        let outcome = self.source.visit(
            self.dtype,
            |gather| {
                let gather = with(gather.stride(*stride).cancel_on(cancel), *priority, Gather::priority);
                on_gather(engine, &with(gather, stream, Gather::on_stream), buffer())
            },
            |rows| {
                let rows = with(rows.stride(*stride).cancel_on(cancel), *priority, Rows::priority);
                on_rows(engine, &with(rows, stream, Rows::on_stream), buffer())
            },
        );
        Ok(outcome?)
    }

    fn try_submit(&self, py: Python<'_>, cancel: &CancelToken) -> understage::Result<understage::Ticket> {
        // SAFETY: both callers move the destination into a `Ticket`, which keeps it until the request ends.
        py.detach(|| unsafe { self.start(cancel, Engine::submit_gather, Engine::submit_rows) })
    }

    pub fn submit(self, py: Python<'_>) -> PyResult<Ticket> {
        let cancel = CancelToken::new();
        let ticket = self.try_submit(py, &cancel).or_raise()?;
        Ok(Ticket::new(self.engine, ticket, cancel, Promise::Rows(self.destination)))
    }

    pub fn run(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let cancel = CancelToken::new();
        if self.rows > FEW_ROWS {
            match self.try_submit(py, &cancel) {
                Ok(ticket) => {
                    return Ticket::new(self.engine, ticket, cancel, Promise::Rows(self.destination))
                        .result(py, None);
                }
                // Every ticket is taken. The core's blocking call still gets through, unlike a submit.
                Err(error) if error.kind() == ErrorKind::Busy => {}
                Err(error) => return Err(error).or_raise(),
            }
        }
        // SAFETY: these calls return after the completion.
        let fill = || unsafe { self.start(&cancel, Engine::gather_into, Engine::rows_into) };
        py.detach(fill).or_raise()?;
        Ok(self.destination.result)
    }
}

impl Destination {
    fn allocate(py: Python<'_>, engine: &Engine, shape: Vec<usize>, element: Element) -> PyResult<Self> {
        let len = shape.iter().product::<usize>() * element.bytes;
        let buffer = py.detach(|| engine.buffer(len.max(1))).or_raise()?;
        let address = buffer.address();
        let device = buffer.cuda_device().map_or(Device::Host, Device::Cuda);
        let array = Array { owner: Arc::new(buffer), address, device, element, shape, is_read_only: false };
        let result = Bound::new(py, array)?.into_any();
        // Without a stream, the completion comes after the last write has finished.
        Ok(Self { memory: Foreign::borrow(&result, device, None)?, result: result.unbind() })
    }
}
