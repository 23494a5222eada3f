//! A bounded run of one request's positions in one table, on its way through the actors.

use std::ops::Range;
use std::sync::Arc;

use crossbeam::channel::Sender;
use tracing::{Span, debug_span};

use super::{Demand, HasherMessage, Input, Job, Message, Outbox, RowOrder, Urgency};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::hash::{Context, NgramHash};
use crate::io::plan::WantedRow;
use crate::memory::{Buffer, Tile};
use crate::profile::Clock;

/// What some position looks up: an n-gram's mix and its order, or a row id.
#[derive(Clone, Copy)]
pub(super) struct Key {
    pub value: u64,
    pub order: u32,
    pub position: u32,
}

/// A distinct key, whose rows follow each other in staging.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub value: u64,
    pub order: u32,
    pub first_staged: u32,
    pub progress: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Open,
    /// `shared` if other batches can find this read and wait for it.
    Reading {
        shared: bool,
    },
    Staged,
}

/// The memory of one batch. It is allocated when the engine opens, and reused.
pub(crate) struct Workspace {
    /// The pool that it belongs to.
    pub(super) class: Urgency,
    pub(super) tokens: usize,
    pub(super) keys: Vec<Key>,
    pub(super) lookups: Vec<Lookup>,
    /// The rows to read next, ascending.
    pub(super) wanted: Vec<WantedRow>,
    /// For each output row, the staged row that it repeats, or its id if the table is pinned.
    pub(super) index: Vec<u32>,
    pub(super) staged_rows: usize,
    /// The distinct rows as stored, packed.
    pub(super) staging: Buffer,
    /// The same on the GPU.
    pub(super) mirror: Option<Buffer>,
}

impl Workspace {
    /// The most that the lists cost for each row, beside staging. The last part is the deduper's.
    pub const BYTES_PER_ROW: usize = size_of::<Key>() + size_of::<Lookup>() + size_of::<WantedRow>() + 4 + 64;

    pub fn new(
        class: Urgency,
        tokens: usize,
        rows: usize,
        staging: Buffer,
        mirror: Option<Buffer>,
    ) -> Box<Self> {
        Box::new(Self {
            class,
            tokens,
            keys: Vec::with_capacity(rows),
            lookups: Vec::with_capacity(rows),
            wanted: Vec::with_capacity(rows),
            index: Vec::with_capacity(rows),
            staged_rows: 0,
            staging,
            mirror,
        })
    }

    /// Staging for `tokens` tokens of `table`, and for the index that follows them to a GPU.
    /// A pinned table's rows are used where they are.
    pub fn staging_bytes(table: &Table, tokens: usize, pinned: bool) -> usize {
        let rows = tokens * table.heads();
        Self::index_offset(table, if pinned { 0 } else { rows }) + rows * size_of::<u32>()
    }

    fn index_offset(table: &Table, staged_rows: usize) -> usize {
        (staged_rows * table.row_bytes(Dtype::Raw)).next_multiple_of(size_of::<u32>())
    }

    /// Where a gate's kernel finds the index, whatever the step.
    pub fn fixed_index_offset(&self, table: &Table) -> usize {
        self.staging.len() - self.tokens * table.heads() * size_of::<u32>()
    }
}

/// Where a batch's rows go.
pub(crate) enum Output {
    Tile(Tile),
    /// They stay in staging, for the gate whose workspace it is.
    Gate(Sender<Box<Workspace>>),
    /// Into the cache alone.
    Hint,
}

pub(crate) struct Batch {
    pub(super) space: Box<Workspace>,
    /// Boxed, because a batch is moved many times at every hop.
    pub(super) part: Box<Part>,
}

/// A batch's share of its request.
pub(super) struct Part {
    pub output: Output,
    pub lines: usize,
    pub order: Arc<RowOrder>,
    pub table: usize,
    /// Another batch that waits for this one's reads may raise it.
    pub demand: Demand,
    pub clock: Clock,
    pub span: Span,
    /// Last, so that the tile is gone when this completes the request.
    pub job: Arc<Job>,
}

impl Batch {
    /// Turns the `band` of an order's positions into keys.
    pub fn hashed(
        mut space: Box<Workspace>,
        (table, tables): (usize, &[Table]),
        (order, band): (Arc<RowOrder>, Range<usize>),
        output: Output,
        job: Arc<Job>,
    ) -> Self {
        let lines = band.len();
        let span = debug_span!(parent: None, "batch", ticket = job.ticket, table, positions = lines);
        let _stage = debug_span!(parent: &span, "hash").entered();
        space.keys.clear();
        match &order.input {
            Input::Tokens { sequences, .. } => {
                hash(&tables[table].hash, sequences, &order, band, &mut space.keys)
            }
            Input::RowIds(ids) => {
                space.keys.extend(ids[band].iter().zip(0..).map(|(&value, position)| Key {
                    value,
                    order: 0,
                    position,
                }));
            }
        }
        Self {
            space,
            part: Box::new(Part {
                output,
                lines,
                order,
                table,
                demand: Demand::new(job.urgency),
                clock: Clock::queued_now(),
                span,
                job,
            }),
        }
    }

    pub(super) fn job(&self) -> &Job {
        &self.part.job
    }

    /// Where the index goes in staging, for a GPU.
    pub(super) fn index_offset(&self, table: &Table) -> usize {
        match self.part.output {
            Output::Gate(_) => self.space.fixed_index_offset(table),
            _ => Workspace::index_offset(table, self.space.staged_rows),
        }
    }

    /// Counts the batch as written, and ends it.
    pub(super) fn finish(self, outbox: &dyn Outbox) {
        self.job().finish(self.part.lines);
        self.retire(outbox);
    }

    /// Returns the workspace first, so that the request after this completion finds it.
    pub(super) fn retire(self, outbox: &dyn Outbox) {
        match &self.part.output {
            // This fails only if the gate is gone.
            Output::Gate(gate) => _ = gate.try_send(self.space),
            _ => outbox.send(Message::Hasher(HasherMessage::Returned(self.space))),
        }
    }
}

/// Adds a key for each position of the band and each order of n-gram that is asked for.
fn hash(
    hash: &NgramHash,
    sequences: &[Context],
    request: &RowOrder,
    band: Range<usize>,
    keys: &mut Vec<Key>,
) {
    let mut first = 0;
    for sequence in sequences {
        for position in band.start.max(first)..band.end.min(first + sequence.len()) {
            if !hash.is_blank(sequence, position - first) {
                let mixes = hash.mixes(sequence, position - first);
                let position = (position - band.start) as u32;
                let orders = (0..hash.orders() as u32).filter(|&order| !request.columns_of(order).is_empty());
                keys.extend(orders.map(|order| Key { value: mixes[order as usize], order, position }));
            }
        }
        first += sequence.len();
    }
}
