//! Cuts requests into batches and turns their tokens into keys. It owns the idle workspaces, so a
//! request waits here while the pipeline is full.

use std::ops::Range;
use std::sync::Arc;

use super::{
    Actor, Backlog, Batch, Catalog, DeduperMessage, Job, Message, Outbox, Output, RowOrder, Urgency,
    Workspace,
};
use crate::checkpoint::Table;
use crate::config::Role;
use crate::error::Result;
use crate::memory::Tiler;
use crate::profile::Clock;

pub(crate) enum HasherMessage {
    Submitted(RowJob),
    Returned(Box<Workspace>),
}

/// A request with positions that are not yet in batches. A band of positions becomes one batch for
/// each table.
pub(crate) struct RowJob {
    /// `None` for a hint.
    tiler: Option<Tiler>,
    order: Arc<RowOrder>,
    band: Range<usize>,
    next_table: usize,
    clock: Clock,
    /// Last, so that the tiler is gone when this completes the request.
    job: Arc<Job>,
}

impl RowJob {
    pub fn new(tiler: Option<Tiler>, order: RowOrder, job: Job) -> Self {
        Self {
            tiler,
            order: Arc::new(order),
            band: 0..0,
            next_table: 0,
            clock: Clock::queued_now(),
            job: Arc::new(job),
        }
    }

    /// The positions of the next batch or, at the start of a band, all that are left.
    fn next_positions(&self) -> usize {
        if self.next_table == 0 { self.order.positions - self.band.end } else { self.band.len() }
    }

    fn cut(&mut self, space: Box<Workspace>, tables: &[Table]) -> Batch {
        if self.next_table == 0 {
            let lines = self.next_positions().min(self.order.positions_in(space.tokens, tables));
            self.band = self.band.end..self.band.end + lines;
            self.tiler.iter_mut().for_each(|tiler| tiler.start_band(lines));
        }
        let index = self.order.tables[self.next_table];
        self.next_table = (self.next_table + 1) % self.order.tables.len();
        let width = self.order.tile_width(&tables[index]);
        let output = self.tiler.as_mut().map_or(Output::Hint, |tiler| Output::Tile(tiler.cut(width)));
        Batch::hashed(
            space,
            (index, tables),
            (self.order.clone(), self.band.clone()),
            output,
            self.job.clone(),
        )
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
        for urgency in [Urgency::Decode, Urgency::Prefill, Urgency::Hint] {
            let Some(request) = self.waiting.lane(urgency).front_mut() else { continue };
            // Decode has small workspaces, so that it never waits for a prefill's. A hint may hold its own
            // for as long as the disk is busy.
            let fits = |space: &Workspace| {
                request.next_positions() <= request.order.positions_in(space.tokens, tables)
            };
            let own = self.idle.lane(urgency).pop_front_if(|space| urgency != Urgency::Decode || fits(space));
            let large = || self.idle.lane(Urgency::Prefill).pop_front_if(|_| urgency == Urgency::Decode);
            if let Some(space) = own.or_else(large) {
                request.clock.start();
                let batch = request.cut(space, tables);
                request.clock.stop(Role::Hasher, &self.catalog.profiler);
                return Some(batch);
            }
        }
        None
    }
}

impl Actor for Hasher {
    type Input = HasherMessage;

    fn receive(&mut self, message: HasherMessage) {
        match message {
            HasherMessage::Submitted(request) => self.waiting.push(request.job.urgency, request),
            // The most recently used is the most likely to be in the processor's cache.
            HasherMessage::Returned(space) => self.idle.lane(space.class).push_front(space),
        }
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        if self.waiting.is_empty() {
            return Ok(false);
        }
        let is_live = |request: &mut RowJob| request.next_positions() > 0 && !request.job.is_abandoned();
        let dropped = self.waiting.retain(is_live);
        let Some(batch) = self.next_batch() else { return Ok(dropped) };
        // Letting go before the send keeps the completion off this thread.
        self.waiting.retain(is_live);
        outbox.send(Message::Deduper(DeduperMessage::Hashed(batch)));
        Ok(true)
    }
}
