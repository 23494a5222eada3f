//! Writes a batch's rows to host memory. For a GPU, which decodes for itself, it checks the codes
//! and appends the index to the staged rows.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::{Actor, Backlog, Batch, Catalog, Message, Outbox, Work, Workspace};
use crate::checkpoint::Checkpoint;
use crate::codec::{Dtype, InvalidCode, Isa};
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
    /// The next line of the tile or, for a GPU, the next staged row.
    cursor: usize,
}

/// A staged row, and what is wrong with it.
type Refusal = (u32, InvalidCode);

impl Task {
    /// Says whether the batch is done.
    fn decode_some(&mut self, checkpoint: &Checkpoint, isa: Isa) -> Result<bool, Refusal> {
        let Batch { space, part } = &mut self.batch;
        let (table, dtype, columns) =
            (&checkpoint.tables()[part.table], part.order.dtype, part.order.columns());
        let (stored, delivered, staging) =
            (table.row_bytes(Dtype::Raw), table.row_bytes(dtype), space.staging.host());
        let end = part.tile.lines().min(self.cursor + ROWS_PER_STEP.div_ceil(columns));
        for line in self.cursor..end {
            let outputs = part.tile.line_mut(line).chunks_exact_mut(delivered);
            for (&staged, out) in space.index[line * columns..].iter().zip(outputs) {
                if staged == BLANK_ROW {
                    out.fill(0);
                } else {
                    let row = &staging[staged as usize * stored..][..stored];
                    table.codec.decode(isa, row, dtype, out).map_err(|code| (staged, code))?;
                }
            }
        }
        self.cursor = end;
        Ok(end == part.tile.lines())
    }

    /// Says whether the batch is ready to upload.
    fn check_some(&mut self, checkpoint: &Checkpoint) -> Result<bool, Refusal> {
        let Batch { space, part } = &mut self.batch;
        let (table, staging) = (&checkpoint.tables()[part.table], space.staging.host_mut());
        let (stored, rows) = (table.row_bytes(Dtype::Raw), space.wanted.len());
        let end = rows.min(self.cursor + ROWS_PER_STEP);
        for staged in self.cursor..end {
            let row = &staging[staged * stored..][..stored];
            table.codec.check(row, part.order.dtype).map_err(|code| (staged as u32, code))?;
        }
        self.cursor = end;
        if end == rows {
            let index = staging[Workspace::index_offset(table, rows)..].as_chunks_mut().0;
            index.iter_mut().zip(&space.index).for_each(|(out, staged)| *out = staged.to_le_bytes());
        }
        Ok(end == rows)
    }

    fn describe(&self, checkpoint: &Checkpoint, (staged, code): Refusal) -> Error {
        let table = &checkpoint.tables()[self.batch.part.table];
        let wanted = self.batch.space.wanted.iter().find(|wanted| wanted.staged == staged);
        let row = wanted.expect("every staged row was wanted").row;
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
        let (checkpoint, on_device) = (&self.catalog.checkpoint, task.batch.part.tile.is_on_device());
        let done = task.stage.clone().in_scope(|| {
            if on_device { task.check_some(checkpoint) } else { task.decode_some(checkpoint, self.isa) }
        });
        match done {
            Ok(false) => self.waiting.lane(task.batch.job().priority).push_front(task),
            Ok(true) if on_device => outbox.send(Message::Uploader(Work::Rows(task.batch))),
            Ok(true) => task.batch.finish(outbox),
            Err(refusal) => {
                task.batch.job().fail(task.describe(checkpoint, refusal));
                task.batch.retire(outbox);
            }
        }
        Ok(true)
    }
}
