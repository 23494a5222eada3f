//! Writes a batch's rows to host memory. For a GPU, which decodes for itself, it checks the codes
//! and puts the index in staging.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::batch::Part;
use super::{Actor, Backlog, Batch, Catalog, Message, Outbox, Output, Upload};
use crate::codec::{Dtype, InvalidCode, Isa};
use crate::config::Role;
use crate::device::BLANK_ROW;
use crate::error::{Error, Result, error};

/// Rows in one step: few enough that a reader on the same thread keeps its queue full.
const ROWS_PER_STEP: usize = 1024;

pub(crate) struct Decoder {
    catalog: Arc<Catalog>,
    isa: Isa,
    waiting: Backlog<Task>,
}

struct Task {
    stage: Span,
    batch: Batch,
    /// The next line of the tile or, for a GPU, the next row to check.
    cursor: usize,
}

/// An entry of the index, and what is wrong with its row.
type Refusal = (u32, InvalidCode);

impl Task {
    /// Says whether the batch is done.
    fn advance(&mut self, catalog: &Catalog, isa: Isa) -> Result<bool, Refusal> {
        let Batch { space, part } = &mut self.batch;
        let Part { output, order, table, lines, .. } = &mut **part;
        let (pinned, table) = (catalog.resident.rows(*table), &catalog.checkpoint.tables()[*table]);
        let (dtype, columns, stored) = (order.dtype, order.columns(), table.row_bytes(Dtype::Raw));
        let rows = pinned.unwrap_or(&space.staging).host();
        let row = |source: u32| &rows[source as usize * stored..][..stored];

        if let Output::Tile(tile) = output
            && !tile.is_on_device()
        {
            let (end, delivered) =
                ((*lines).min(self.cursor + ROWS_PER_STEP.div_ceil(columns)), table.row_bytes(dtype));
            for line in std::mem::replace(&mut self.cursor, end)..end {
                let outputs = tile.line_mut(line).chunks_exact_mut(delivered);
                for (&source, out) in space.index[line * columns..].iter().zip(outputs) {
                    if source == BLANK_ROW {
                        out.fill(0);
                    } else {
                        table.codec.decode(isa, row(source), dtype, out).map_err(|code| (source, code))?;
                    }
                }
            }
            return Ok(end == *lines);
        }

        let count = if pinned.is_some() { space.index.len() } else { space.staged_rows };
        let end = count.min(self.cursor + ROWS_PER_STEP);
        let unchecked = std::mem::replace(&mut self.cursor, end)..end;
        let sources = unchecked.map(|at| if pinned.is_some() { space.index[at] } else { at as u32 });
        for source in sources.filter(|&source| source != BLANK_ROW) {
            table.codec.check(row(source), dtype).map_err(|code| (source, code))?;
        }
        if end == count {
            let (at, space) = (self.batch.index_offset(table), &mut *self.batch.space);
            let index = space.staging.host_mut()[at..].as_chunks_mut().0;
            index.iter_mut().zip(&space.index).for_each(|(out, source)| *out = source.to_le_bytes());
        }
        Ok(end == count)
    }

    fn describe(&self, Catalog { checkpoint, .. }: &Catalog, (source, code): Refusal) -> Error {
        let Batch { space, part } = &self.batch;
        let table = &checkpoint.tables()[part.table];
        // A pinned table has no lookups, and its index holds row ids.
        let row = space.lookups.iter().rfind(|lookup| lookup.first_staged <= source).map_or(
            source.into(),
            |lookup| {
                let (head, _) = part.order.columns_of(lookup.order)[(source - lookup.first_staged) as usize];
                part.order.row(table, head, lookup.value)
            },
        );
        let extent = table.planes[0].locate(row).0;
        let path = checkpoint.files()[extent.file].path.display();
        error!(InvalidRow, "{path}: tensor {}, row {row}: {code}", extent.tensor)
    }
}

impl Decoder {
    pub fn new(catalog: Arc<Catalog>, isa: Isa) -> Self {
        Self { catalog, isa, waiting: Backlog::new() }
    }
}

impl Actor for Decoder {
    type Input = Batch;

    fn receive(&mut self, batch: Batch) {
        let stage = debug_span!(parent: &batch.part.span, "decode");
        self.waiting.push(batch.job().urgency, Task { stage, batch, cursor: 0 });
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let Some(mut task) = self.waiting.pop() else { return Ok(false) };
        if task.batch.job().is_abandoned() {
            task.batch.retire(outbox);
            return Ok(true);
        }
        let is_uploaded = matches!(&task.batch.part.output, Output::Tile(tile) if tile.is_on_device());
        task.batch.part.clock.start();
        let done = task.stage.clone().in_scope(|| task.advance(&self.catalog, self.isa));
        if done != Ok(false) {
            task.batch.part.clock.stop(Role::Decoder, &self.catalog.profiler);
        }
        match done {
            Ok(false) => self.waiting.lane(task.batch.job().urgency).push_front(task),
            Ok(true) if is_uploaded => outbox.send(Message::Uploader(Upload::Rows(task.batch))),
            Ok(true) => task.batch.finish(outbox),
            Err(refusal) => {
                task.batch.job().fail(task.describe(&self.catalog, refusal));
                task.batch.retire(outbox);
            }
        }
        Ok(true)
    }
}
