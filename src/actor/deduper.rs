//! Finds the rows that a batch has to read, and owns the row cache. All heads of one order follow from
//! one n-gram, so it compares and caches n-grams, and computes row ids only for those that are missing.
//!
//! A batch may join another's read of an n-gram, in place of reading it again. It comes back here after its
//! own reads, looks again for what it joined, and reads for itself whatever has not turned up. It waits only
//! while it has no reads of its own, so no two batches wait for each other.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use nohash_hasher::IntMap;
use tracing::debug_span;

use super::workspace::{Key, Lookup, LookupState};
use super::{
    Actor, Batch, Message, Outbox, Output, PriorityQueue, ReaderMessage, SharedState, SharedUrgency, Urgency,
    Workspace,
};
use crate::checkpoint::Table;
use crate::config::Role;
use crate::device::BLANK_ROW;
use crate::error::Result;
use crate::io::plan::WantedRow;
use crate::memory::row_cache::{RowCache, RowKey, Tally};

pub(crate) enum DeduperMessage {
    Hashed(Batch),
    /// Its wanted rows are in staging, unless its job is abandoned.
    Read(Batch),
}

/// A read in flight that other batches may join.
struct PendingRead {
    urgency: SharedUrgency,
    /// Whether its batch is no larger than a decode step's.
    is_small: bool,
}

pub(crate) struct Deduper {
    shared: Arc<SharedState>,
    cache: Option<RowCache>,
    decode_tokens: usize,
    pending: IntMap<RowKey, PendingRead>,
    waiting: PriorityQueue<DeduperMessage>,
    /// Batches that need nothing but other batches' reads.
    parked: Vec<Batch>,
}

impl Deduper {
    pub fn new(shared: Arc<SharedState>, cache: Option<RowCache>, decode_tokens: usize) -> Self {
        Self {
            shared,
            cache,
            decode_tokens,
            pending: IntMap::default(),
            waiting: PriorityQueue::new(),
            parked: Vec::new(),
        }
    }

    /// Stages the unresolved lookups that are cached, and lists the rows to read. It says whether the batch
    /// has joined any other's reads.
    fn resolve(&mut self, Batch { workspace, part }: &mut Batch) -> bool {
        let Workspace { lookups, wanted, staging, .. } = &mut **workspace;
        let tables = self.shared.checkpoint.tables();
        let table = &tables[part.table];
        let urgency = part.urgency.get();
        let is_small = part.positions <= part.request.positions_in(self.decode_tokens, tables);
        // A decode step would rather read again than wait for the whole of a large batch.
        let joins_only_small = is_small && urgency == Urgency::Decode;
        let mut has_joined = false;
        let mut cached_rows = 0;
        wanted.clear();
        for lookup in lookups.iter_mut().filter(|lookup| lookup.state == LookupState::Unresolved) {
            let columns = part.request.columns_of(lookup.order);
            let mut is_joinable = false;
            if let Some(cache) = &mut self.cache
                && let Some(key) = part.request.cache_key(part.table, lookup)
            {
                if let Output::Hint = part.output {
                    // A hint needs no rows. It is enough that they are in the cache or on their way there.
                    if cache.contains(key) || self.pending.contains_key(&key) {
                        lookup.state = LookupState::Staged;
                        continue;
                    }
                } else if let Some(rows) = cache.get(key) {
                    staging.host_mut()[lookup.staged_bytes(table, columns.len())].copy_from_slice(rows);
                    cached_rows += columns.len() as u64;
                    lookup.state = LookupState::Staged;
                    continue;
                }
                match self.pending.entry(key) {
                    Entry::Occupied(read) if joins_only_small && !read.get().is_small => {}
                    Entry::Occupied(read) => {
                        read.get().urgency.raise(urgency);
                        has_joined = true;
                        continue;
                    }
                    Entry::Vacant(entry) => {
                        entry.insert(PendingRead { urgency: part.urgency.clone(), is_small });
                        is_joinable = true;
                    }
                }
            }
            lookup.state = LookupState::Reading { is_joinable };
            for (&(head, _), staged) in columns.iter().zip(lookup.first_staged..) {
                wanted.push(WantedRow { row: part.request.row(table, head, lookup.value), staged });
            }
        }
        // Sorted, so that neighbours, and n-grams that collide on a row, share a read.
        wanted.sort_unstable_by_key(|wanted| wanted.row);
        self.shared.counters.rows_from_cache.add(cached_rows);
        self.publish_tally();
        has_joined
    }

    fn publish_tally(&mut self) {
        let Some(cache) = &mut self.cache else { return };
        let Tally { evictions, hints_used, hints_wasted } = cache.take_tally();
        let counters = &self.shared.counters;
        counters.row_evictions.add(evictions);
        counters.row_hints_used.add(hints_used);
        counters.row_hints_wasted.add(hints_wasted);
    }

    /// Caches what a batch has read, and lets the batches that joined its reads look again.
    fn complete_reads(&mut self, Batch { workspace, part }: &mut Batch) {
        let table = &self.shared.checkpoint.tables()[part.table];
        // The reads of an abandoned job may have failed, or never have been made.
        let has_rows = !part.job.is_abandoned();
        let mut was_joinable = false;
        for lookup in &mut workspace.lookups {
            let LookupState::Reading { is_joinable } = lookup.state else { continue };
            lookup.state = LookupState::Staged;
            let Some(cache) = &mut self.cache else { continue };
            let Some(key) = part.request.cache_key(part.table, lookup) else { continue };
            if has_rows {
                let bytes = lookup.staged_bytes(table, part.request.columns_of(lookup.order).len());
                cache.insert(key, &workspace.staging.host()[bytes], matches!(part.output, Output::Hint));
            }
            if is_joinable {
                self.pending.remove(&key);
                was_joinable = true;
            }
        }
        if was_joinable {
            // They go first, before later reads can push what they wait for out of the cache.
            for batch in self.parked.drain(..).rev() {
                self.waiting.push_front(batch.job().urgency, DeduperMessage::Read(batch));
            }
        }
    }
}

/// Fills in the index, and makes a lookup for each distinct key. A pinned table's rows cost nothing to fetch
/// again, so its index holds row ids, and it has no lookups.
fn dedupe(Batch { workspace, part }: &mut Batch, table: &Table, is_pinned: bool) {
    let Workspace { keys, lookups, index, staged_rows, .. } = &mut **workspace;
    let width = part.request.columns();
    lookups.clear();
    index.clear();
    index.resize(part.positions * width, BLANK_ROW);
    *staged_rows = 0;
    if !is_pinned {
        keys.sort_unstable_by_key(|key| (key.order, key.value));
    }
    for repeats in keys.chunk_by(|a, b| a.order == b.order && a.value == b.value) {
        let Key { value, order, .. } = repeats[0];
        let first_staged = *staged_rows as u32;
        let columns = part.request.columns_of(order);
        for (&(head, column), staged) in columns.iter().zip(first_staged..) {
            let source = if is_pinned { part.request.row(table, head, value) as u32 } else { staged };
            for key in repeats {
                index[key.position as usize * width + column] = source;
            }
        }
        if !is_pinned {
            lookups.push(Lookup { value, order, first_staged, state: LookupState::Unresolved });
            *staged_rows += columns.len();
        }
    }
}

impl Actor for Deduper {
    type Input = DeduperMessage;

    fn receive(&mut self, message: DeduperMessage) {
        let (DeduperMessage::Hashed(batch) | DeduperMessage::Read(batch)) = &message;
        self.waiting.push(batch.part.urgency.get(), message);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let Some(message) = self.waiting.pop() else { return Ok(false) };
        let is_new = matches!(message, DeduperMessage::Hashed(_));
        let (DeduperMessage::Hashed(mut batch) | DeduperMessage::Read(mut batch)) = message;
        let _stage = debug_span!(parent: &batch.part.span, "dedupe").entered();
        self.shared.profiler.start(&mut batch.part.timer);
        if is_new {
            let table = batch.part.table;
            let is_pinned = self.shared.resident.rows(table).is_some();
            dedupe(&mut batch, &self.shared.checkpoint.tables()[table], is_pinned);
        } else {
            self.complete_reads(&mut batch);
        }
        if batch.job().is_abandoned() {
            batch.end(outbox);
            return Ok(true);
        }
        let has_joined = self.resolve(&mut batch);
        self.shared.profiler.stop(&mut batch.part.timer, Role::Deduper);
        if !batch.workspace.wanted.is_empty() {
            outbox.send(Message::Reader(ReaderMessage::Rows(batch)));
        } else if has_joined {
            self.parked.push(batch);
        } else if let Output::Hint = batch.part.output {
            batch.finish(outbox);
        } else {
            outbox.send(Message::Decoder(batch));
        }
        Ok(true)
    }
}
