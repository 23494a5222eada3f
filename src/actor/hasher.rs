//! Cuts requests into batches and turns their tokens into keys. It owns the idle workspaces, so a
//! request waits here while the pipeline is full.

use std::ops::Range;
use std::sync::Arc;

use tracing::debug_span;

use super::batch::{Key, Part};
use super::{Actor, Backlog, Batch, Catalog, Input, Job, Message, Outbox, RowOrder, Workspace};
use crate::checkpoint::Table;
use crate::error::Result;
use crate::hash::{Context, NgramHash};
use crate::memory::Tiler;
use crate::request::Priority;

pub(crate) enum HasherMessage {
    Submitted(RowJob),
    Returned(Box<Workspace>),
}

/// A request with positions that are not yet in batches. A band of positions becomes one batch for
/// each table.
pub(crate) struct RowJob {
    tiler: Tiler,
    order: Arc<RowOrder>,
    band: Range<usize>,
    next_table: usize,
    /// Last, so that the tiler is gone when this completes the request.
    job: Arc<Job>,
}

impl RowJob {
    pub fn new(tiler: Tiler, order: RowOrder, job: Job) -> Self {
        Self { tiler, order: Arc::new(order), band: 0..0, next_table: 0, job: Arc::new(job) }
    }

    /// The positions of the next batch or, at the start of a band, all that are left.
    fn next_positions(&self) -> usize {
        if self.next_table == 0 { self.order.positions - self.band.end } else { self.band.len() }
    }

    fn cut(&mut self, mut space: Box<Workspace>, tables: &[Table]) -> Batch {
        if self.next_table == 0 {
            let lines = self.next_positions().min(self.order.positions_in(space.tokens, tables));
            self.band = self.band.end..self.band.end + lines;
            self.tiler.start_band(lines);
        }
        let index = self.order.tables[self.next_table];
        self.next_table = (self.next_table + 1) % self.order.tables.len();

        let (table, band) = (&tables[index], self.band.clone());
        let span = debug_span!(parent: None, "batch", ticket = self.job.ticket, table = index, positions = band.len());
        let _stage = debug_span!(parent: &span, "hash").entered();
        space.keys.clear();
        match &self.order.input {
            Input::Tokens { sequences, heads } => hash(&table.hash, sequences, heads, band, &mut space.keys),
            Input::RowIds(ids) => {
                space.keys.extend(ids[band].iter().zip(0..).map(|(&value, position)| Key {
                    value,
                    order: 0,
                    position,
                }));
            }
        }
        let tile = self.tiler.cut(self.order.tile_width(table));
        Batch {
            space,
            part: Part { tile, order: self.order.clone(), table: index, span, job: self.job.clone() },
        }
    }
}

/// Adds a key for each position of the band and each order that `heads` uses.
fn hash(hash: &NgramHash, sequences: &[Context], heads: &[usize], band: Range<usize>, keys: &mut Vec<Key>) {
    let used_orders = heads.iter().fold(0u32, |used, &head| used | 1 << hash.order_of(head));
    let mut first = 0;
    for sequence in sequences {
        for position in band.start.max(first)..band.end.min(first + sequence.len()) {
            if !hash.is_blank(sequence, position - first) {
                let mixes = hash.mixes(sequence, position - first);
                let position = (position - band.start) as u32;
                let orders = (0..hash.orders() as u32).filter(|order| used_orders >> order & 1 == 1);
                keys.extend(orders.map(|order| Key { value: mixes[order as usize], order, position }));
            }
        }
        first += sequence.len();
    }
}

pub(crate) struct Hasher {
    catalog: Arc<Catalog>,
    waiting: Backlog<RowJob>,
    idle: Backlog<Box<Workspace>>,
}

impl Hasher {
    pub fn new(catalog: Arc<Catalog>, workspaces: impl IntoIterator<Item = Box<Workspace>>) -> Self {
        let mut hasher = Self { catalog, waiting: Backlog::new(), idle: Backlog::new() };
        workspaces.into_iter().for_each(|space| hasher.receive(HasherMessage::Returned(space)));
        hasher
    }

    fn next_batch(&mut self) -> Option<Batch> {
        let tables = self.catalog.checkpoint.tables();
        for priority in [Priority::Decode, Priority::Prefill] {
            let Some(request) = self.waiting.lane(priority).front_mut() else { continue };
            // The small workspaces are kept for decode, so that it never waits for a prefill's.
            let fits = |space: &Workspace| {
                request.next_positions() <= request.order.positions_in(space.tokens, tables)
            };
            let small = self
                .idle
                .lane(Priority::Decode)
                .pop_front_if(|space| priority == Priority::Decode && fits(space));
            if let Some(space) = small.or_else(|| self.idle.lane(Priority::Prefill).pop_front()) {
                return Some(request.cut(space, tables));
            }
        }
        None
    }
}

impl Actor for Hasher {
    type Input = HasherMessage;

    fn receive(&mut self, message: HasherMessage) {
        match message {
            HasherMessage::Submitted(request) => self.waiting.push(request.job.priority, request),
            // The most recently used is the most likely to be in the processor's cache.
            HasherMessage::Returned(space) => self.idle.lane(space.class).push_front(space),
        }
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let is_live = |request: &mut RowJob| request.next_positions() > 0 && !request.job.is_abandoned();
        let dropped = self.waiting.retain(is_live);
        let Some(batch) = self.next_batch() else { return Ok(dropped) };
        // Letting go before the send keeps the completion off this thread.
        self.waiting.retain(is_live);
        outbox.send(Message::Deduper(batch));
        Ok(true)
    }
}
