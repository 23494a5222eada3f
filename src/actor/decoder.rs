//! Writes a batch's rows to host memory. An accelerator decodes for itself, so for one of those this only
//! checks the codes and copies the index into staging.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::batch::Part;
use super::{Actor, Batch, Message, Outbox, Output, PriorityQueue, SharedState, UploaderMessage};
use crate::codec::{Dtype, InvalidCode, Isa};
use crate::config::Role;
use crate::device::BLANK_ROW;
use crate::error::{Error, Result, error};
use crate::memory::prefetch;

/// Rows in one step: few enough that a reader on the same thread keeps its queue full.
const ROWS_PER_STEP: usize = 1024;
/// A pinned table's rows are scattered through memory, so each is fetched this many rows before its turn.
const PREFETCH_DISTANCE: usize = 16;

pub(crate) struct Decoder {
    shared: Arc<SharedState>,
    isa: Isa,
    waiting: PriorityQueue<Task>,
}

struct Task {
    span: Span,
    batch: Batch,
    /// The next line of the tile to write or, for an accelerator, the next row to check.
    cursor: usize,
}

/// A stored row that cannot be decoded.
struct InvalidRow {
    /// The row, as the batch's index names it.
    source: u32,
    code: InvalidCode,
}

impl Task {
    /// Does one step's work, and says whether the batch is done.
    fn advance(&mut self, shared: &SharedState, isa: Isa) -> Result<bool, InvalidRow> {
        let Batch { workspace, part } = &mut self.batch;
        let Part { output, request, table, positions, .. } = &mut **part;
        let tile = match output {
            Output::Tile(tile) if tile.is_on_host() => tile,
            _ => return self.check_some(shared),
        };
        let pinned = shared.resident.rows(*table);
        let stored = pinned.unwrap_or(&workspace.staging).host();
        let table = &shared.checkpoint.tables()[*table];
        let dtype = request.dtype;
        let stored_bytes = table.row_bytes(Dtype::Raw);
        let output_bytes = table.row_bytes(dtype);
        let columns = request.columns();
        let end = (*positions).min(self.cursor + ROWS_PER_STEP.div_ceil(columns));
        let stored_row = |source: u32| &stored[source as usize * stored_bytes..][..stored_bytes];
        let to_prefetch = if pinned.is_some() { &workspace.index[self.cursor * columns..] } else { &[] };
        let mut upcoming =
            to_prefetch.iter().filter(|&&source| source != BLANK_ROW).map(|&source| stored_row(source));
        upcoming.by_ref().take(PREFETCH_DISTANCE).for_each(prefetch);
        for line in self.cursor..end {
            let outputs = tile.line_mut(line).chunks_exact_mut(output_bytes);
            for (&source, out) in workspace.index[line * columns..].iter().zip(outputs) {
                if source == BLANK_ROW {
                    out.fill(0);
                } else {
                    upcoming.next().into_iter().for_each(prefetch);
                    let row = stored_row(source);
                    table.codec.decode(isa, row, dtype, out).map_err(|code| InvalidRow { source, code })?;
                }
            }
        }
        self.cursor = end;
        Ok(end == *positions)
    }

    /// One step's work for an accelerator.
    fn check_some(&mut self, shared: &SharedState) -> Result<bool, InvalidRow> {
        let Batch { workspace, part } = &self.batch;
        let pinned = shared.resident.rows(part.table);
        let stored = pinned.unwrap_or(&workspace.staging).host();
        let table = &shared.checkpoint.tables()[part.table];
        let stored_bytes = table.row_bytes(Dtype::Raw);
        // Staged rows are distinct, so each is checked once. A pinned table's are found through the index.
        let count = if pinned.is_some() { workspace.index.len() } else { workspace.staged_rows };
        let end = count.min(self.cursor + ROWS_PER_STEP);
        for at in self.cursor..end {
            let source = if pinned.is_some() { workspace.index[at] } else { at as u32 };
            if source != BLANK_ROW {
                let row = &stored[source as usize * stored_bytes..][..stored_bytes];
                table.codec.check(row, part.request.dtype).map_err(|code| InvalidRow { source, code })?;
            }
        }
        self.cursor = end;
        if end < count {
            return Ok(false);
        }
        let index_at = self.batch.index_offset(table);
        let workspace = &mut *self.batch.workspace;
        let staged_index = workspace.staging.host_mut()[index_at..].as_chunks_mut().0;
        for (out, source) in staged_index.iter_mut().zip(&workspace.index) {
            *out = source.to_le_bytes();
        }
        Ok(true)
    }

    fn describe(&self, shared: &SharedState, InvalidRow { source, code }: InvalidRow) -> Error {
        let Batch { workspace, part } = &self.batch;
        let table = &shared.checkpoint.tables()[part.table];
        let row = match workspace.lookups.iter().rfind(|lookup| lookup.first_staged <= source) {
            Some(lookup) => {
                let (head, _) =
                    part.request.columns_of(lookup.order)[(source - lookup.first_staged) as usize];
                part.request.row(table, head, lookup.order, lookup.value)
            }
            // A pinned table has no lookups, and its index holds row ids.
            None => source.into(),
        };
        let (extent, _) = table.planes[0].locate(row);
        let path = &shared.checkpoint.files()[extent.file].path;
        error!(InvalidRow, "{}: tensor {}, row {row}: {code}", path.display(), extent.tensor).at(path)
    }
}

impl Decoder {
    pub fn new(shared: Arc<SharedState>, isa: Isa) -> Self {
        Self { shared, isa, waiting: PriorityQueue::new() }
    }
}

impl Actor for Decoder {
    type Input = Batch;

    fn receive(&mut self, batch: Batch) {
        let span = debug_span!(parent: &batch.part.span, "decode");
        self.waiting.push(batch.job().urgency, Task { span, batch, cursor: 0 });
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let Some(mut task) = self.waiting.pop() else { return Ok(false) };
        if task.batch.job().is_abandoned() {
            task.batch.end(outbox);
            return Ok(true);
        }
        self.shared.profiler.start(&mut task.batch.part.timer);
        let is_done = task.span.clone().in_scope(|| task.advance(&self.shared, self.isa));
        if let Ok(false) = is_done {
            self.waiting.push_front(task.batch.job().urgency, task);
            return Ok(true);
        }
        self.shared.profiler.stop(&mut task.batch.part.timer, Role::Decoder);
        let needs_upload = matches!(&task.batch.part.output, Output::Tile(tile) if !tile.is_on_host());
        if let Err(invalid) = is_done {
            task.batch.job().fail(task.describe(&self.shared, invalid));
            task.batch.end(outbox);
        } else if needs_upload {
            outbox.send(Message::Uploader(UploaderMessage::Rows(task.batch)));
        } else {
            task.batch.finish(outbox);
        }
        Ok(true)
    }
}
