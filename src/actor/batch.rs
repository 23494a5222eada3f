//! A bounded run of one request's positions in one table, on its way through the actors.

use std::ops::Range;
use std::sync::Arc;

use crossbeam::channel::Sender;
use tracing::{Span, debug_span};

use super::workspace::Key;
use super::{HasherMessage, Input, Job, Message, Outbox, RowRequest, SharedState, SharedUrgency, Workspace};
use crate::checkpoint::Table;
use crate::hash::{CheckedSequence, NgramHash};
use crate::memory::Tile;
use crate::profile::StageTimer;

/// Where a batch's rows go.
pub(crate) enum Output {
    /// Into this part of the request's destination.
    Tile(Tile),
    /// They stay in staging, and the workspace is sent back to the gate that owns it.
    Gate(Sender<Box<Workspace>>),
    /// Into the cache alone.
    Hint,
}

/// The share of a request that a new batch is to serve.
pub(crate) struct Share {
    pub request: Arc<RowRequest>,
    pub table: usize,
    pub positions: Range<usize>,
    pub output: Output,
    /// Last, so that the output is gone when this completes the request.
    pub job: Arc<Job>,
}

/// Both halves are boxed, because a batch is moved many times at every hop.
pub(crate) struct Batch {
    pub(super) workspace: Box<Workspace>,
    pub(super) part: Box<Part>,
}

/// What ties a batch to its request.
pub(super) struct Part {
    pub output: Output,
    /// How many positions the batch has.
    pub positions: usize,
    pub request: Arc<RowRequest>,
    pub table: usize,
    /// Another batch that waits for this one's reads may raise it.
    pub urgency: SharedUrgency,
    pub timer: StageTimer,
    pub span: Span,
    /// Last, so that the output is gone when this completes the request.
    pub job: Arc<Job>,
}

impl Batch {
    /// Starts a batch by turning its positions into keys.
    pub fn hashed(mut workspace: Box<Workspace>, share: Share, shared: &SharedState) -> Self {
        let positions = share.positions.len();
        let span =
            debug_span!(parent: None, "batch", ticket = share.job.ticket, table = share.table, positions);
        let _stage = debug_span!(parent: &span, "hash").entered();
        workspace.keys.clear();
        match &share.request.input {
            Input::Tokens { sequences, .. } => {
                let hash = &shared.checkpoint.tables()[share.table].hash;
                add_ngram_keys(hash, sequences, &share, &mut workspace.keys);
            }
            Input::RowIds(ids) => add_row_keys(ids, &share, shared, &mut workspace.keys),
        }
        let Share { request, table, output, job, .. } = share;
        let urgency = SharedUrgency::new(job.urgency);
        let timer = shared.profiler.timer();
        Self {
            workspace,
            part: Box::new(Part { output, positions, request, table, urgency, timer, span, job }),
        }
    }

    pub(super) fn job(&self) -> &Job {
        &self.part.job
    }

    /// Where the index goes in staging, for an accelerator.
    pub(super) fn index_offset(&self, table: &Table) -> usize {
        match self.part.output {
            Output::Gate(_) => self.workspace.fixed_index_offset(table),
            Output::Tile(_) | Output::Hint => Workspace::offset_after(table, self.workspace.staged_rows),
        }
    }

    /// Counts the batch's positions as served, and ends it.
    pub(super) fn finish(self, outbox: &dyn Outbox) {
        self.job().finish(self.part.positions);
        self.end(outbox);
    }

    /// Returns the workspace, and then lets go of the job. That way a request which follows the completion
    /// finds the workspace free.
    pub(super) fn end(self, outbox: &dyn Outbox) {
        match &self.part.output {
            Output::Gate(gate) => {
                // This fails only if the gate is gone.
                let _ = gate.try_send(self.workspace);
            }
            Output::Tile(_) | Output::Hint => {
                outbox.send(Message::Hasher(HasherMessage::Returned(self.workspace)))
            }
        }
    }
}

/// Adds a key for each of the share's positions and each order of n-gram that is asked for.
fn add_ngram_keys(hash: &NgramHash, sequences: &[CheckedSequence], share: &Share, keys: &mut Vec<Key>) {
    let Range { start, end } = share.positions;
    let earlier = sequences.partition_point(|sequence| sequence.positions().end <= start);
    for sequence in sequences[earlier..].iter().take_while(|sequence| sequence.positions().start < end) {
        let first = sequence.positions().start;
        for position in start.max(first)..end.min(first + sequence.len()) {
            if hash.is_blank(sequence, position - first) {
                continue;
            }
            let mixes = hash.mixes(sequence, position - first);
            let position = (position - start) as u32;
            let orders =
                (0..hash.orders() as u32).filter(|&order| !share.request.columns_of(order).is_empty());
            keys.extend(orders.map(|order| Key { value: mixes[order as usize], order, position }));
        }
    }
}

/// Adds a key for each of the share's row ids. With a disk cache, the ids of one n-gram share a key.
fn add_row_keys(ids: &[u64], share: &Share, shared: &SharedState, keys: &mut Vec<Key>) {
    let Range { start, end } = share.positions;
    let table = &shared.checkpoint.tables()[share.table];
    let mut first = start;
    while first < end {
        let len = shared
            .disk_cache
            .as_ref()
            .map_or(1, |cache| cache.group_len(share.table, table, &ids[..end], first));
        let value = if len == 1 { ids[first] } else { first as u64 };
        keys.push(Key { value, order: len as u32 - 1, position: (first - start) as u32 });
        first += len;
    }
}
