//! Writes a batch's rows to host memory. For a GPU, which decodes for itself, it checks the codes
//! and appends the index to the staged rows.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::{Actor, Backlog, Batch, Catalog, Message, Outbox, Upload, Workspace};
use crate::codec::{Dtype, InvalidCode, Isa};
use crate::device::BLANK_ROW;
use crate::error::{Error, Result, error};
use crate::memory::Buffer;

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

/// A staged row, and what is wrong with it.
type Refusal = (u32, InvalidCode);

impl Task {
    /// Says whether the batch is done.
    fn decode_some(&mut self, catalog: &Catalog, isa: Isa) -> Result<bool, Refusal> {
        let Batch { space, part } = &mut self.batch;
        let (table, dtype, columns) =
            (&catalog.checkpoint.tables()[part.table], part.order.dtype, part.order.columns());
        let (stored, delivered) = (table.row_bytes(Dtype::Raw), table.row_bytes(dtype));
        let rows = catalog.resident.rows(part.table).unwrap_or(&space.staging).host();
        let end = part.tile.lines().min(self.cursor + ROWS_PER_STEP.div_ceil(columns));
        for line in self.cursor..end {
            let outputs = part.tile.line_mut(line).chunks_exact_mut(delivered);
            for (&staged, out) in space.index[line * columns..].iter().zip(outputs) {
                if staged == BLANK_ROW {
                    out.fill(0);
                } else {
                    let row = &rows[staged as usize * stored..][..stored];
                    table.codec.decode(isa, row, dtype, out).map_err(|code| (staged, code))?;
                }
            }
        }
        self.cursor = end;
        Ok(end == part.tile.lines())
    }

    /// Says whether the batch is ready to upload.
    fn check_some(&mut self, catalog: &Catalog) -> Result<bool, Refusal> {
        let Batch { space, part } = &mut self.batch;
        let (table, pinned) = (&catalog.checkpoint.tables()[part.table], catalog.resident.rows(part.table));
        let (stored, rows) = (table.row_bytes(Dtype::Raw), pinned.map_or(space.staging.host(), Buffer::host));
        let count = if pinned.is_some() { space.index.len() } else { space.wanted.len() };
        let end = count.min(self.cursor + ROWS_PER_STEP);
        let unchecked =
            (self.cursor..end).map(|at| if pinned.is_some() { space.index[at] } else { at as u32 });
        for staged in unchecked.filter(|&staged| staged != BLANK_ROW) {
            let row = &rows[staged as usize * stored..][..stored];
            table.codec.check(row, part.order.dtype).map_err(|code| (staged, code))?;
        }
        self.cursor = end;
        if end == count {
            let index = &mut space.staging.host_mut()[Workspace::index_offset(table, space.wanted.len())..];
            index
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(&space.index)
                .for_each(|(out, staged)| *out = staged.to_le_bytes());
        }
        Ok(end == count)
    }

    fn describe(&self, Catalog { checkpoint, .. }: &Catalog, (staged, code): Refusal) -> Error {
        let table = &checkpoint.tables()[self.batch.part.table];
        // Nothing is staged from a pinned table, whose index holds row ids.
        let wanted = self.batch.space.wanted.iter().find(|wanted| wanted.staged == staged);
        let row = wanted.map_or(staged.into(), |wanted| wanted.row);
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
        self.waiting.push(batch.job().priority, Task { stage, batch, cursor: 0 });
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let Some(mut task) = self.waiting.pop() else { return Ok(false) };
        if task.batch.job().is_abandoned() {
            task.batch.retire(outbox);
            return Ok(true);
        }
        let (catalog, on_device) = (&*self.catalog, task.batch.part.tile.is_on_device());
        let done = task.stage.clone().in_scope(|| {
            if on_device { task.check_some(catalog) } else { task.decode_some(catalog, self.isa) }
        });
        match done {
            Ok(false) => self.waiting.lane(task.batch.job().priority).push_front(task),
            Ok(true) if on_device => outbox.send(Message::Uploader(Upload::Rows(task.batch))),
            Ok(true) => task.batch.finish(outbox),
            Err(refusal) => {
                task.batch.job().fail(task.describe(catalog, refusal));
                task.batch.retire(outbox);
            }
        }
        Ok(true)
    }
}
