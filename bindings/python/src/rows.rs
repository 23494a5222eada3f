//! Requests for table rows, and where they go.

use pyo3::prelude::*;
use understage::{Buffer, CancelToken, Dtype, Engine, ErrorKind, Gather, Priority, Rejected, Rows, Table};

use crate::array::{RowType, product};
use crate::batch::{Batch, BatchArguments};
use crate::checkpoint::table_of;
use crate::destination::{Destination, allocate};
use crate::error::{OrRaise, require};
use crate::foreign::Foreign;
use crate::input::{self, with};
use crate::integers::{Argument, Integers};
use crate::shared::Core;
use crate::ticket::{Promise, Ticket};
use crate::{Object, gil};

/// A request of up to this many rows uses the core's blocking call. Ctrl-C cannot interrupt that, but it
/// takes only milliseconds.
const FEW_ROWS: usize = 4096;

/// Which rows are wanted. The tokens or ids have been measured, and not yet converted.
pub enum SourceArguments<'py> {
    Tokens { batch: BatchArguments<'py>, selection: Selection },
    Ids { table: usize, ids: Argument<'py> },
}

enum Source {
    Tokens { batch: Batch, selection: Selection },
    Ids { table: usize, ids: Integers<u64> },
}

/// The tables and heads of a gather. `None` is all of them.
pub struct Selection {
    tables: Option<Vec<usize>>,
    heads: Option<Vec<usize>>,
}

pub struct RowRequest {
    engine: Core,
    source: Source,
    dtype: Dtype,
    priority: Option<Priority>,
    stride: usize,
    rows: usize,
    destination: Destination,
}

impl Selection {
    fn apply<'a>(&'a self, gather: Gather<'a>) -> Gather<'a> {
        with(with(gather, self.tables.as_deref(), Gather::tables), self.heads.as_deref(), Gather::heads)
    }

    /// Lets the core check it, so that its messages are used.
    fn check(&self, engine: &Engine, dtype: Dtype) -> PyResult<()> {
        engine.gather_len(&self.apply(Gather::new(&[], dtype))).map(drop).or_raise()
    }

    /// The shape of one token's values.
    fn line_shape(&self, engine: &Engine, row_type: RowType) -> PyResult<Vec<usize>> {
        self.check(engine, row_type.dtype)?;
        let all = engine.checkpoint().tables();
        let widths: Vec<usize> = match &self.tables {
            Some(tables) => tables.iter().map(|&index| row_type.width(&all[index])).collect(),
            None => all.iter().map(|table| row_type.width(table)).collect(),
        };
        require!(
            widths.iter().all(|&each| each == widths[0]),
            "the tables' rows have {widths:?} values, which is no one array; choose one with tables="
        );
        let heads = self.heads.as_ref().map_or(self.first_table(engine)?.heads(), Vec::len);
        Ok(vec![widths.len(), heads, widths[0]])
    }

    /// The core takes the heads and the vocabulary from it.
    fn first_table<'a>(&self, engine: &'a Engine) -> PyResult<&'a Table> {
        table_of(engine.checkpoint(), self.tables.iter().flatten().next().copied().unwrap_or(0))
    }
}

impl<'py> SourceArguments<'py> {
    pub fn tokens(
        engine: &Engine,
        tokens: &Object<'py>,
        history: Option<&Object<'py>>,
        mask: Option<&Object<'py>>,
        tables: Option<&Object<'py>>,
        heads: Option<&Object<'py>>,
    ) -> PyResult<Self> {
        let all = engine.checkpoint().tables();
        let selection = Selection {
            tables: input::indices(tables, "tables", all.len())?,
            heads: input::indices(heads, "heads", all.iter().map(Table::heads).max().unwrap_or(0))?,
        };
        Ok(Self::Tokens { batch: BatchArguments::new(tokens, history, mask)?, selection })
    }

    pub fn ids(ids: &Object<'py>, table: usize) -> PyResult<Self> {
        Ok(Self::Ids { table, ids: Argument::new(ids, "ids")? })
    }

    pub fn hint(self, py: Python<'_>, engine: &Engine) -> PyResult<()> {
        if let Self::Tokens { selection, .. } = &self {
            selection.check(engine, Dtype::Raw)?;
        }
        let source = self.read(engine)?;
        let hint =
            || source.visit(Dtype::Raw, |gather| engine.hint_gather(&gather), |rows| engine.hint_rows(&rows));
        gil::released(py, hint)?.or_raise()
    }

    /// A line holds the values of one token or of one id.
    fn lines(&self) -> usize {
        match self {
            Self::Tokens { batch, .. } => batch.tokens.count,
            Self::Ids { ids, .. } => ids.count,
        }
    }

    fn line_shape(&self, engine: &Engine, row_type: RowType) -> PyResult<Vec<usize>> {
        match self {
            Self::Tokens { selection, .. } => selection.line_shape(engine, row_type),
            Self::Ids { table, .. } => Ok(vec![row_type.width(table_of(engine.checkpoint(), *table)?)]),
        }
    }

    fn read(self, engine: &Engine) -> PyResult<Source> {
        Ok(match self {
            Self::Tokens { batch, selection } => {
                Source::Tokens { batch: batch.read(selection.first_table(engine)?.vocab_size())?, selection }
            }
            Self::Ids { table, ids } => {
                Source::Ids { table, ids: ids.below(table_of(engine.checkpoint(), table)?.rows()).read()? }
            }
        })
    }
}

impl Source {
    /// Builds the core's request, and passes it to the call for its kind.
    fn visit<T>(
        &self,
        dtype: Dtype,
        on_gather: impl FnOnce(Gather<'_>) -> T,
        on_rows: impl FnOnce(Rows<'_>) -> T,
    ) -> PyResult<T> {
        Ok(match self {
            Self::Tokens { batch, selection } => {
                on_gather(selection.apply(Gather::new(&batch.sequences()?, dtype)))
            }
            Self::Ids { table, ids } => on_rows(Rows::new(*table, &ids.values, dtype)),
        })
    }

    /// The result's leading dimensions, which index its lines.
    fn shape(&self) -> Vec<usize> {
        match self {
            Self::Tokens { batch, .. } => vec![batch.tokens()],
            Self::Ids { ids, .. } => ids.shape.clone(),
        }
    }
}

impl RowRequest {
    pub fn new(
        py: Python<'_>,
        engine: Core,
        arguments: SourceArguments<'_>,
        dtype: Option<&str>,
        out: Option<&Object<'_>>,
        stream: Option<&Object<'_>>,
        priority: Option<&str>,
    ) -> PyResult<Self> {
        require!(out.is_some() || stream.is_none(), "a stream is given, which needs out on a GPU");
        let wanted = dtype.map(input::row_type).transpose()?;
        let priority = input::priority(priority)?;
        let given = out.map(|out| Foreign::destination(out, stream, "out")).transpose()?;
        let row_type =
            given.as_ref().map_or(Ok(wanted.unwrap_or(RowType::F32)), |out| out.row_type(wanted))?;
        let line_shape = arguments.line_shape(&engine, row_type)?;
        let line_values = product(&line_shape);

        // The result is much larger than the tokens or ids, so room for it is found before they are converted.
        let (source, destination) = match out.zip(given) {
            Some((out, memory)) => {
                memory.check_room(arguments.lines(), line_values, "out")?;
                (arguments.read(&engine)?, Destination { result: out.clone().unbind(), memory })
            }
            None => {
                let element = row_type.element;
                let buffer =
                    allocate(py, &engine, product(&[arguments.lines(), line_values, element.bytes]))?;
                let source = arguments.read(&engine)?;
                let shape = [&source.shape()[..], &line_shape].concat();
                (source, Destination::new(py, &engine, buffer, shape, element)?)
            }
        };
        let lines = product(&source.shape());
        let stride = destination.memory.line_stride(lines, line_values, "out")?;
        let rows = lines * product(&line_shape[..line_shape.len() - 1]);
        Ok(Self { engine, source, dtype: row_type.dtype, priority, stride, rows, destination })
    }

    /// # Safety
    /// The destination must be kept until the request is complete.
    unsafe fn start<T>(
        &self,
        cancel: &CancelToken,
        on_gather: impl FnOnce(&Engine, &Gather<'_>, Buffer) -> Result<T, Rejected>,
        on_rows: impl FnOnce(&Engine, &Rows<'_>, Buffer) -> Result<T, Rejected>,
    ) -> PyResult<Result<T, Rejected>> {
        let Self { engine, priority, stride, destination: Destination { memory, .. }, .. } = self;
        // An empty destination becomes a host buffer, which cannot be written on a stream.
        let stream = if self.rows > 0 { memory.stream.as_ref().map(|stream| stream.raw()) } else { None };
        // SAFETY: the caller keeps the destination, and only one of the two calls makes a buffer.
        let buffer = || unsafe { memory.buffer() };
        self.source.visit(
            self.dtype,
            |gather| {
                let gather = with(gather.stride(*stride).cancel_on(cancel), *priority, Gather::priority);
                on_gather(engine, &with(gather, stream, Gather::on_stream), buffer())
            },
            |rows| {
                let rows = with(rows.stride(*stride).cancel_on(cancel), *priority, Rows::priority);
                on_rows(engine, &with(rows, stream, Rows::on_stream), buffer())
            },
        )
    }

    fn try_submit(
        &self,
        py: Python<'_>,
        cancel: &CancelToken,
    ) -> PyResult<Result<understage::Ticket, Rejected>> {
        // SAFETY: both callers move the destination into a `Ticket`, which keeps it until the request ends.
        gil::released(py, || unsafe { self.start(cancel, Engine::submit_gather, Engine::submit_rows) })
    }

    pub fn submit(self, py: Python<'_>) -> PyResult<Ticket> {
        let cancel = CancelToken::new();
        let ticket = self.try_submit(py, &cancel)?.or_raise()?;
        Ok(Ticket::new(self.engine, ticket, cancel, Promise::Rows(self.destination)))
    }

    pub fn run(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let cancel = CancelToken::new();
        if self.rows > FEW_ROWS {
            match self.try_submit(py, &cancel)? {
                Ok(ticket) => {
                    return Ticket::new(self.engine, ticket, cancel, Promise::Rows(self.destination))
                        .result(py, None);
                }
                // Every ticket is taken. The core's blocking call still gets through, unlike a submit.
                Err(rejected) if rejected.error.kind() == ErrorKind::Busy => {}
                Err(rejected) => return Err(rejected).or_raise(),
            }
        }
        // SAFETY: these calls return after the completion.
        let fill = || unsafe { self.start(&cancel, Engine::gather_into, Engine::rows_into) };
        let Err(rejected) = gil::released(py, fill)? else { return Ok(self.destination.result) };
        if self.rows > 0 && rejected.buffer.is_empty() {
            // The engine has given up on something that may still write to the destination.
            std::mem::forget(self.destination);
        }
        Err(rejected).or_raise()
    }
}
