//! Cuts requests into batches and turns their tokens into keys. It owns the idle workspaces, so a
//! request waits here while the pipeline is full.

use std::ops::Range;
use std::sync::Arc;

use super::{
    Actor, Batch, DeduperMessage, Job, Message, Outbox, Output, PriorityQueue, RowRequest, Share,
    SharedState, Urgency, Workspace,
};
use crate::config::Role;
use crate::error::Result;
use crate::memory::Tiler;
use crate::profile::StageTimer;

pub(crate) enum HasherMessage {
    Submitted(RowJob),
    Returned(Box<Workspace>),
}

/// A request with positions that are not yet in batches. It is cut into bands, which are runs of positions,
/// and each band becomes one batch for each table.
pub(crate) struct RowJob {
    /// `None` for a hint.
    tiler: Option<Tiler>,
    request: Arc<RowRequest>,
    band: Range<usize>,
    /// An index into the request's tables. At 0, the next batch starts a new band.
    next_table: usize,
    timer: StageTimer,
    /// Last, so that the tiler is gone when this completes the request.
    job: Arc<Job>,
}

impl RowJob {
    pub fn new(tiler: Option<Tiler>, request: RowRequest, timer: StageTimer, job: Job) -> Self {
        Self { tiler, request: Arc::new(request), band: 0..0, next_table: 0, timer, job: Arc::new(job) }
    }

    /// The positions that the next batch would like to take: the current band's, or else all that are left.
    fn next_positions(&self) -> usize {
        if self.next_table == 0 { self.request.positions - self.band.end } else { self.band.len() }
    }

    fn needs_more_batches(&self) -> bool {
        self.next_positions() > 0 && !self.job.is_abandoned()
    }

    fn cut(&mut self, workspace: Box<Workspace>, shared: &SharedState) -> Batch {
        let tables = shared.checkpoint.tables();
        if self.next_table == 0 {
            let len = self.next_positions().min(self.request.positions_in(workspace.max_tokens, tables));
            self.band = self.band.end..self.band.end + len;
            if let Some(tiler) = &mut self.tiler {
                tiler.start_band(len);
            }
        }
        let table = self.request.tables[self.next_table];
        self.next_table = (self.next_table + 1) % self.request.tables.len();
        let output = match &mut self.tiler {
            Some(tiler) => Output::Tile(tiler.cut(self.request.tile_width(&tables[table]))),
            None => Output::Hint,
        };
        let share = Share {
            request: self.request.clone(),
            table,
            positions: self.band.clone(),
            output,
            job: self.job.clone(),
        };
        Batch::hashed(workspace, share, shared)
    }
}

/// The idle workspaces. Each urgency has a pool of its own, so that a decode step does not wait for a
/// prefill's memory, nor a prefill for a hint's. A hint may keep its own for as long as the disk is busy.
#[derive(Default)]
#[allow(clippy::vec_box, reason = "a workspace travels in its box")]
struct IdleWorkspaces([Vec<Box<Workspace>>; Urgency::COUNT]);

impl IdleWorkspaces {
    fn put(&mut self, workspace: Box<Workspace>) {
        self.0[workspace.pool as usize].push(workspace);
    }

    /// The most recently used, which is the likeliest to be in the processor's cache.
    fn take(&mut self, urgency: Urgency, fits: impl Fn(&Workspace) -> bool) -> Option<Box<Workspace>> {
        if !urgency.is_decode() {
            return self.0[urgency as usize].pop();
        }
        // Decode's own are small. If they are too small or all in use, it borrows a prefill's.
        let own = self.0[Urgency::Decode as usize].pop_if(|workspace| fits(workspace));
        own.or_else(|| self.0[Urgency::Prefill as usize].pop())
    }
}

pub(crate) struct Hasher {
    shared: Arc<SharedState>,
    waiting: PriorityQueue<RowJob>,
    idle: IdleWorkspaces,
}

impl Hasher {
    pub fn new(shared: Arc<SharedState>, workspaces: impl IntoIterator<Item = Box<Workspace>>) -> Self {
        let mut idle = IdleWorkspaces::default();
        for workspace in workspaces {
            idle.put(workspace);
        }
        Self { shared, waiting: PriorityQueue::new(), idle }
    }

    fn next_batch(&mut self) -> Option<Batch> {
        let tables = self.shared.checkpoint.tables();
        for urgency in [Urgency::Decode, Urgency::LargeDecode, Urgency::Prefill, Urgency::Hint] {
            let Some(row_job) = self.waiting.front_mut(urgency) else { continue };
            let fits = |workspace: &Workspace| {
                row_job.next_positions() <= row_job.request.positions_in(workspace.max_tokens, tables)
            };
            if let Some(workspace) = self.idle.take(urgency, fits) {
                self.shared.profiler.start(&mut row_job.timer);
                let batch = row_job.cut(workspace, &self.shared);
                self.shared.profiler.stop(&mut row_job.timer, Role::Hasher);
                // A pinned table was read whole when the engine opened, so later changes do not reach it.
                let is_pinned = self.shared.resident.rows(batch.part.table).is_some();
                if !is_pinned && let Err(change) = self.shared.check_files(&row_job.timer) {
                    row_job.job.fail(change);
                }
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
            HasherMessage::Submitted(row_job) => self.waiting.push(row_job.job.urgency, row_job),
            HasherMessage::Returned(workspace) => self.idle.put(workspace),
        }
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        if self.waiting.is_empty() {
            return Ok(false);
        }
        let has_dropped_any = self.waiting.retain(|row_job| row_job.needs_more_batches());
        let Some(batch) = self.next_batch() else { return Ok(has_dropped_any) };
        // If that was the request's last batch, let go of its job before sending. The batch then holds the
        // job last, so the completion does not have to wait for this thread.
        self.waiting.retain(|row_job| row_job.needs_more_batches());
        outbox.send(Message::Deduper(DeduperMessage::Hashed(batch)));
        Ok(true)
    }
}
