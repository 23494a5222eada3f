//! Finds the rows that a batch has to read, and owns the row cache. All heads of one order follow from
//! one n-gram, so it compares and caches n-grams, and computes row ids only for those that are missing.
//!
//! A batch may join another's read of an n-gram, in place of reading it again. It comes back here after its
//! own reads, looks again for what it joined, and reads for itself whatever has not turned up. It waits only
//! while it has no reads of its own, so no two batches wait for each other.
//!
//! An n-gram that the disk cache has is read from there. If its record turns out to be bad, the batch goes to the
//! reader once more, for the table's rows.

use std::cmp::Ordering;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use nohash_hasher::IntMap;
use tracing::debug_span;

use super::workspace::{Key, Lookup, LookupState, Source};
use super::{
    Actor, Batch, CacheIndex, Message, Outbox, Output, PriorityQueue, ReaderMessage, SharedState,
    SharedUrgency, Urgency, Workspace,
};
use crate::checkpoint::Table;
use crate::config::Role;
use crate::device::BLANK_ROW;
use crate::error::Result;
use crate::io::plan::WantedRow;
use crate::memory::row_cache::{RowCache, RowKey, Tally};

/// The row cache is far larger than the processor's, so this many lookups wait for memory together.
const PREFETCHED_LOOKUPS: usize = 32;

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
    disk_cache: Option<CacheIndex>,
    decode_tokens: usize,
    pending: IntMap<RowKey, PendingRead>,
    waiting: PriorityQueue<DeduperMessage>,
    /// Batches that need nothing but other batches' reads.
    parked: Vec<Batch>,
}

impl Deduper {
    pub fn new(
        shared: Arc<SharedState>,
        cache: Option<RowCache>,
        disk_cache: Option<CacheIndex>,
        decode_tokens: usize,
    ) -> Self {
        Self {
            shared,
            cache,
            disk_cache,
            decode_tokens,
            pending: IntMap::default(),
            waiting: PriorityQueue::new(),
            parked: Vec::new(),
        }
    }

    /// Stages the unresolved lookups that are cached, and marks those that are to be read. It says whether the
    /// batch has joined any other's reads.
    fn resolve(&mut self, Batch { workspace, part }: &mut Batch) -> bool {
        let Workspace { lookups, staging, .. } = &mut **workspace;
        let tables = self.shared.checkpoint.tables();
        let table = &tables[part.table];
        let urgency = part.urgency.get();
        let is_small = part.positions <= part.request.positions_in(self.decode_tokens, tables);
        // A decode step would rather read again than wait for the whole of a large batch.
        let joins_only_small = is_small && urgency == Urgency::Decode;
        let mut has_joined = false;
        let mut cached_rows = 0;
        for number in 0..lookups.len() {
            if number % PREFETCHED_LOOKUPS == 0
                && let Some(cache) = &self.cache
            {
                let next = lookups[number..].iter().take(PREFETCHED_LOOKUPS);
                cache.prefetch(
                    next.filter_map(|lookup| part.request.cache_keys(part.table, lookup)).flatten(),
                );
            }
            let lookup = &mut lookups[number];
            if lookup.state != LookupState::Unresolved {
                continue;
            }
            let mut is_joinable = false;
            if let Some(cache) = &mut self.cache
                && let Some(keys) = part.request.cache_keys(part.table, lookup)
            {
                // A read goes by its first key.
                let key = keys.clone().next().expect("a lookup has rows");
                if let Output::Hint = part.output {
                    // A hint needs no rows. It is enough that they are in the cache or on their way there.
                    if keys.clone().all(|key| cache.contains(key)) || self.pending.contains_key(&key) {
                        lookup.state = LookupState::Staged;
                        continue;
                    }
                } else if copy_cached(
                    cache,
                    keys,
                    &mut staging.host_mut()[lookup.staged_bytes(table, &part.request)],
                ) {
                    cached_rows += part.request.columns_of(lookup.order).len() as u64;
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
        }
        self.shared.counters.rows_from_cache.add(cached_rows);
        self.publish_tally();
        has_joined
    }

    /// Lists the records and the rows that the batch is to read.
    fn list_reads(&self, Batch { workspace, part }: &mut Batch) {
        let Workspace { lookups, wanted, wanted_records, .. } = &mut **workspace;
        let table = &self.shared.checkpoint.tables()[part.table];
        let is_reading = |lookup: &Lookup| matches!(lookup.state, LookupState::Reading { .. });
        wanted.clear();
        if let Some((index, records)) = self.disk_cache.as_ref().zip(self.shared.disk_cache.as_ref()) {
            for (lookup, number) in lookups.iter_mut().zip(0..) {
                if is_reading(lookup)
                    && lookup.source == Source::Table
                    && let Some(place) =
                        records.group_of(part, table, lookup).and_then(|group| index.find(group))
                {
                    lookup.source = Source::Record;
                    wanted.push(WantedRow { row: place as u64, staged: number });
                }
            }
        }
        *wanted_records = wanted.len();
        for lookup in lookups.iter().filter(|lookup| is_reading(lookup) && lookup.source != Source::Record) {
            let rows = part.request.rows_of(table, lookup).zip(lookup.first_staged..);
            wanted.extend(rows.map(|(row, staged)| WantedRow { row, staged }));
        }
        // Sorted, so that neighbours, and n-grams that collide on a row, share a read.
        let (records, rows) = wanted.split_at_mut(*wanted_records);
        records.sort_unstable_by_key(|wanted| wanted.row);
        rows.sort_unstable_by_key(|wanted| wanted.row);
    }

    /// Takes the bad records that a batch has met out of the disk cache's index.
    fn forget_bad_records(&self, Batch { workspace, part }: &Batch) {
        let Some((index, records)) = self.disk_cache.as_ref().zip(self.shared.disk_cache.as_ref()) else {
            return;
        };
        let table = &self.shared.checkpoint.tables()[part.table];
        for wanted in workspace.records_to_read() {
            let lookup = &workspace.lookups[wanted.staged as usize];
            if lookup.source == Source::BadRecord
                && let Some(group) = records.group_of(part, table, lookup)
            {
                index.forget(group, wanted.row as usize);
            }
        }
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
            let has_missed = lookup.source == Source::BadRecord;
            if has_missed {
                lookup.source = Source::TableAfterBadRecord;
            }
            lookup.state = if has_missed { LookupState::Unresolved } else { LookupState::Staged };
            let Some(cache) = &mut self.cache else { continue };
            let Some(mut keys) = part.request.cache_keys(part.table, lookup) else { continue };
            if has_rows && !has_missed {
                let rows = &workspace.staging.host()[lookup.staged_bytes(table, &part.request)];
                for (key, rows) in keys.clone().zip(rows.chunks_exact(rows.len() / keys.len())) {
                    cache.insert(key, rows, matches!(part.output, Output::Hint));
                }
            }
            if is_joinable && let Some(key) = keys.next() {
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

/// Fills `out` with the entries that `keys` name, and says whether the cache had them all.
fn copy_cached(cache: &mut RowCache, keys: impl ExactSizeIterator<Item = RowKey>, out: &mut [u8]) -> bool {
    let entry_bytes = out.len() / keys.len();
    let mut entries = keys.zip(out.chunks_exact_mut(entry_bytes));
    entries.all(|(key, out)| cache.get(key).map(|rows| out.copy_from_slice(rows)).is_some())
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
    let compare = |a: &Key, b: &Key| {
        a.order.cmp(&b.order).then_with(|| match part.request.group(a.order, a.value) {
            None => a.value.cmp(&b.value),
            group => group.cmp(&part.request.group(b.order, b.value)),
        })
    };
    if !is_pinned {
        if keys.iter().any(|key| part.request.group(key.order, key.value).is_some()) {
            keys.sort_unstable_by(compare);
        } else {
            // The same order, by a quicker comparison.
            keys.sort_unstable_by_key(|key| u128::from(key.order) << 64 | u128::from(key.value));
        }
    }
    for repeats in keys.chunk_by(|a, b| compare(a, b) == Ordering::Equal) {
        let Key { value, order, .. } = repeats[0];
        let first_staged = *staged_rows as u32;
        let columns = part.request.columns_of(order);
        for (&(head, column), staged) in columns.iter().zip(first_staged..) {
            let source = if is_pinned { part.request.row(table, head, order, value) as u32 } else { staged };
            for key in repeats {
                index[key.position as usize * width + column] = source;
            }
        }
        if !is_pinned {
            lookups.push(Lookup {
                value,
                order,
                first_staged,
                state: LookupState::Unresolved,
                source: Source::Table,
            });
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
            self.forget_bad_records(&batch);
            self.complete_reads(&mut batch);
        }
        if batch.job().is_abandoned() {
            batch.end(outbox);
            return Ok(true);
        }
        let has_joined = self.resolve(&mut batch);
        self.list_reads(&mut batch);
        let is_staged = batch.workspace.wanted.is_empty() && !has_joined;
        // A hint is not a use, and has staged only what it read.
        if is_staged
            && !matches!(batch.part.output, Output::Hint)
            && let Some(index) = &self.disk_cache
        {
            index.learn_from(&batch, &self.shared);
        }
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
