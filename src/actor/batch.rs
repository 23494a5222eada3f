//! A bounded run of one request's positions in one table, on its way through the actors.

use std::sync::Arc;

use tracing::Span;

use super::{HasherMessage, Job, Message, Outbox};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::hash::Context;
use crate::io::plan::WantedRow;
use crate::memory::{Buffer, Tile};
use crate::request::Priority;

/// A checked request for rows. A position is a token, or a row id.
pub(crate) struct RowOrder {
    pub input: Input,
    pub positions: usize,
    pub tables: Vec<usize>,
    pub dtype: Dtype,
}

pub(crate) enum Input {
    Tokens { sequences: Vec<Context>, heads: Vec<usize> },
    RowIds(Vec<u64>),
}

impl RowOrder {
    /// Rows for each position and table.
    pub fn columns(&self) -> usize {
        match &self.input {
            Input::Tokens { heads, .. } => heads.len(),
            Input::RowIds(_) => 1,
        }
    }

    /// Bytes for each position in one table.
    pub fn tile_width(&self, table: &Table) -> usize {
        self.columns() * table.row_bytes(self.dtype)
    }

    /// How many positions make `tokens` tokens' worth of rows.
    pub fn positions_in(&self, tokens: usize, tables: &[Table]) -> usize {
        match self.input {
            Input::Tokens { .. } => tokens,
            Input::RowIds(_) => tokens * tables[self.tables[0]].heads(),
        }
    }
}

/// What some position looks up: an n-gram's mix and its order, or a row id.
#[derive(Clone, Copy)]
pub(super) struct Key {
    pub value: u64,
    pub order: u32,
    pub position: u32,
}

/// The memory of one batch. It is allocated when the engine opens, and reused.
pub(crate) struct Workspace {
    /// The pool that it belongs to.
    pub(super) class: Priority,
    pub(super) tokens: usize,
    pub(super) keys: Vec<Key>,
    /// Ascending by row.
    pub(super) wanted: Vec<WantedRow>,
    /// For each output row, the staged row that it repeats, or its id if the table is pinned.
    pub(super) index: Vec<u32>,
    /// The distinct rows as stored, packed.
    pub(super) staging: Buffer,
    /// The same on the GPU.
    pub(super) mirror: Option<Buffer>,
}

impl Workspace {
    /// What the lists cost for each row, beside staging.
    pub const BYTES_PER_ROW: usize = size_of::<Key>() + size_of::<WantedRow>() + size_of::<u32>();

    pub fn new(
        class: Priority,
        tokens: usize,
        rows: usize,
        staging: Buffer,
        mirror: Option<Buffer>,
    ) -> Box<Self> {
        let (keys, wanted, index) =
            (Vec::with_capacity(rows), Vec::with_capacity(rows), Vec::with_capacity(rows));
        Box::new(Self { class, tokens, keys, wanted, index, staging, mirror })
    }

    /// Staging for `tokens` tokens of `table`, and for the index that follows them to a GPU.
    /// A pinned table's rows are used where they are.
    pub fn staging_bytes(table: &Table, tokens: usize, pinned: bool) -> usize {
        let rows = tokens * table.heads();
        Self::index_offset(table, if pinned { 0 } else { rows }) + rows * size_of::<u32>()
    }

    pub(super) fn index_offset(table: &Table, staged_rows: usize) -> usize {
        (staged_rows * table.row_bytes(Dtype::Raw)).next_multiple_of(size_of::<u32>())
    }
}

pub(crate) struct Batch {
    pub(super) space: Box<Workspace>,
    pub(super) part: Part,
}

/// A batch's share of its request.
pub(super) struct Part {
    pub tile: Tile,
    pub order: Arc<RowOrder>,
    pub table: usize,
    pub span: Span,
    /// Last, so that the tile is gone when this completes the request.
    pub job: Arc<Job>,
}

impl Batch {
    pub(super) fn job(&self) -> &Job {
        &self.part.job
    }

    /// Counts the batch as written, and ends it.
    pub(super) fn finish(self, outbox: &dyn Outbox) {
        self.job().finish(self.part.tile.lines());
        self.retire(outbox);
    }

    /// Returns the workspace first, so that the request after this completion finds it.
    pub(super) fn retire(self, outbox: &dyn Outbox) {
        outbox.send(Message::Hasher(HasherMessage::Returned(self.space)));
    }
}
