//! The memory of one batch: its lists, and the staging for its rows.

use std::ops::Range;

use super::{RowRequest, Urgency};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::io::plan::WantedRow;
use crate::memory::Buffer;

/// What one position looks up. It is one of:
///
/// - An n-gram of a request's tokens: its mix, and its order.
/// - One row id, with the order 0.
/// - A group of several row ids: the index of the first among the request's, and their number less one.
#[derive(Clone, Copy)]
pub(super) struct Key {
    pub value: u64,
    pub order: u32,
    /// Counted from the start of the batch.
    pub position: u32,
}

/// A distinct key. Its rows, one for each head, follow each other in staging.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub value: u64,
    pub order: u32,
    /// The number of staged rows before its first.
    pub first_staged: u32,
    pub state: LookupState,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LookupState {
    /// Its rows are still to be found, in the cache or on the disk.
    Unresolved,
    Reading {
        /// Whether other batches can find this read and wait for it.
        is_joinable: bool,
    },
    Staged,
}

/// Where a lookup's rows are read from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Table,
    /// A record of the disk cache.
    Record,
    /// That record has been read, and was not the right one.
    BadRecord,
    TableAfterBadRecord,
}

impl Lookup {
    /// Where its rows are in staging.
    pub fn staged_bytes(&self, table: &Table, request: &RowRequest) -> Range<usize> {
        let rows = request.columns_of(self.order).len();
        let first = self.first_staged as usize;
        let row_bytes = table.row_bytes(Dtype::Raw);
        first * row_bytes..(first + rows) * row_bytes
    }
}

/// It is allocated when the engine opens, and reused by one batch after another.
pub(crate) struct Workspace {
    /// The kind of work that it is set aside for.
    pub(super) pool: Urgency,
    pub(super) max_tokens: usize,
    pub(super) keys: Vec<Key>,
    pub(super) lookups: Vec<Lookup>,
    /// What to read next: `wanted_records` records of the disk cache, and then rows of the table, each ascending. A
    /// record has its place for a row, and its lookup's index for a place in staging.
    pub(super) wanted: Vec<WantedRow>,
    pub(super) wanted_records: usize,
    /// For each output row, the row that it is decoded from. That is a row of `staging` or, with the pinned
    /// backend, of the whole table.
    pub(super) index: Vec<u32>,
    pub(super) staged_rows: usize,
    /// The distinct rows as stored, packed. For an accelerator, a copy of the index follows them.
    pub(super) staging: Buffer,
    /// Where an accelerator receives the contents of `staging`.
    pub(super) device_staging: Option<Buffer>,
}

impl Workspace {
    /// An upper bound on the bookkeeping for each row, beside its staging.
    pub const BYTES_PER_ROW: usize = {
        const INDEX_ENTRY: usize = size_of::<u32>();
        /// An entry in the deduper's map of reads in flight.
        const PENDING_READ: usize = 64;
        size_of::<Key>() + size_of::<Lookup>() + size_of::<WantedRow>() + INDEX_ENTRY + PENDING_READ
    };

    pub fn new(
        pool: Urgency,
        max_tokens: usize,
        max_rows: usize,
        staging: Buffer,
        device_staging: Option<Buffer>,
    ) -> Box<Self> {
        Box::new(Self {
            pool,
            max_tokens,
            keys: Vec::with_capacity(max_rows),
            lookups: Vec::with_capacity(max_rows),
            wanted: Vec::with_capacity(max_rows),
            wanted_records: 0,
            index: Vec::with_capacity(max_rows),
            staged_rows: 0,
            staging,
            device_staging,
        })
    }

    pub(super) fn records_to_read(&self) -> &[WantedRow] {
        &self.wanted[..self.wanted_records]
    }

    pub(super) fn rows_to_read(&self) -> &[WantedRow] {
        &self.wanted[self.wanted_records..]
    }

    /// The staging for `tokens` tokens of `table`, with their index. A pinned table's rows are used where
    /// they are, so only the index is staged.
    pub fn staging_bytes(table: &Table, tokens: usize, is_pinned: bool) -> usize {
        let rows = tokens * table.heads();
        let staged_rows = if is_pinned { 0 } else { rows };
        Self::offset_after(table, staged_rows) + rows * size_of::<u32>()
    }

    /// The first offset in staging, after this many rows, at which the index may start.
    pub(super) fn offset_after(table: &Table, staged_rows: usize) -> usize {
        (staged_rows * table.row_bytes(Dtype::Raw)).next_multiple_of(size_of::<u32>())
    }

    /// The index's offset for a gate. A graph keeps that address, so it cannot depend on the step.
    pub fn fixed_index_offset(&self, table: &Table) -> usize {
        self.staging.len() - self.max_tokens * table.heads() * size_of::<u32>()
    }
}
