//! Finds the rows that a batch has to read, and owns the row cache. All heads of one order follow from
//! one n-gram, so it compares and caches n-grams, and computes row ids only for those that are missing.
//!
//! A batch comes back here after its reads. If it was waiting for another batch's too, it then looks
//! again, and reads for itself whatever has not turned up. It waits only while it has no reads of its
//! own, so no two batches wait for each other.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tracing::debug_span;

use super::batch::{Lookup, Progress};
use super::{Actor, Backlog, Batch, Catalog, Demand, Message, Outbox, Output, Reading, Urgency, Workspace};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::Role;
use crate::device::BLANK_ROW;
use crate::error::Result;
use crate::io::plan::WantedRow;
use crate::memory::row_cache::{RowCache, RowKey};

pub(crate) enum DeduperMessage {
    Hashed(Batch),
    /// Its wanted rows have landed, unless its job is abandoned.
    Read(Batch),
}

/// A read that others may wait for.
struct Pending {
    demand: Demand,
    /// Its batch is no larger than a decode step's. Decode would rather read again than wait for more.
    is_brief: bool,
}

pub(crate) struct Deduper {
    catalog: Arc<Catalog>,
    cache: Option<RowCache>,
    decode_tokens: usize,
    pending: HashMap<RowKey, Pending, BuildHasherDefault<Digest>>,
    waiting: Backlog<DeduperMessage>,
    /// Batches that need nothing but other batches' reads.
    parked: Vec<Batch>,
}

impl Deduper {
    pub fn new(catalog: Arc<Catalog>, cache: Option<RowCache>, decode_tokens: usize) -> Self {
        Self {
            catalog,
            cache,
            decode_tokens,
            pending: HashMap::default(),
            waiting: Backlog::new(),
            parked: Vec::new(),
        }
    }

    /// Stages the open lookups that are cached and lists the rows to read. It says whether any are
    /// left to other batches.
    fn resolve(&mut self, Batch { space, part }: &mut Batch) -> bool {
        let Workspace { lookups, wanted, staging, .. } = &mut **space;
        let tables = self.catalog.checkpoint.tables();
        let (table, urgency) = (&tables[part.table], part.demand.urgency());
        let is_brief = part.lines <= part.order.positions_in(self.decode_tokens, tables);
        let (mut joined, mut hits) = (false, 0);
        wanted.clear();
        for lookup in lookups.iter_mut().filter(|lookup| lookup.progress == Progress::Open) {
            let (columns, mut shared) = (part.order.columns_of(lookup.order), false);
            if let Some((cache, scope)) = self.cache.as_mut().zip(part.order.scope(part.table, lookup.order))
            {
                let key = RowKey { value: lookup.value, scope };
                let cached = match part.output {
                    Output::Hint => cache.contains(key) || self.pending.contains_key(&key),
                    _ => cache.get(key).is_some_and(|rows| {
                        staging.host_mut()[lookup.staged_bytes(table, columns.len())].copy_from_slice(rows);
                        hits += columns.len() as u64;
                        true
                    }),
                };
                if cached {
                    lookup.progress = Progress::Staged;
                    continue;
                }
                match self.pending.get(&key) {
                    Some(read) if read.is_brief || !is_brief || urgency != Urgency::Decode => {
                        read.demand.raise(urgency);
                        joined = true;
                        continue;
                    }
                    Some(_) => {}
                    None => {
                        shared = self
                            .pending
                            .insert(key, Pending { demand: part.demand.clone(), is_brief })
                            .is_none()
                    }
                }
            }
            lookup.progress = Progress::Reading { shared };
            let row =
                |(&(head, _), staged)| WantedRow { row: part.order.row(table, head, lookup.value), staged };
            wanted.extend(columns.iter().zip(lookup.first_staged..).map(row));
        }
        // Neighbours, and n-grams that collide on a row, then share a read.
        wanted.sort_unstable_by_key(|wanted| wanted.row);
        if hits > 0 {
            self.catalog.counters.rows_from_cache.fetch_add(hits, Relaxed);
        }
        joined
    }

    /// Caches what a batch has read, and lets those that waited for it look again.
    fn land(&mut self, Batch { space, part }: &mut Batch) {
        let (table, landed) = (&self.catalog.checkpoint.tables()[part.table], !part.job.is_abandoned());
        let mut was_shared = false;
        for lookup in &mut space.lookups {
            let Progress::Reading { shared } = lookup.progress else { continue };
            lookup.progress = Progress::Staged;
            let Some((cache, scope)) = self.cache.as_mut().zip(part.order.scope(part.table, lookup.order))
            else {
                continue;
            };
            let key = RowKey { value: lookup.value, scope };
            if landed {
                let rows = &space.staging.host()
                    [lookup.staged_bytes(table, part.order.columns_of(lookup.order).len())];
                cache.insert(key, rows, matches!(part.output, Output::Hint));
            }
            if shared {
                was_shared |= self.pending.remove(&key).is_some();
            }
        }
        if was_shared {
            // They go first, before later reads can push what they wait for out of the cache.
            for batch in self.parked.drain(..).rev() {
                self.waiting.lane(batch.job().urgency).push_front(DeduperMessage::Read(batch));
            }
        }
    }
}

/// Fills in the index, and a lookup for each distinct key. A pinned table's rows cost nothing to fetch
/// again, so its index holds row ids, and it has no lookups.
fn dedupe(Batch { space, part }: &mut Batch, table: &Table, pinned: bool) {
    let Workspace { keys, lookups, index, staged_rows, .. } = &mut **space;
    let width = part.order.columns();
    lookups.clear();
    index.clear();
    index.resize(part.lines * width, BLANK_ROW);
    *staged_rows = 0;
    if !pinned {
        keys.sort_unstable_by_key(|key| (key.order, key.value));
    }
    for repeats in keys.chunk_by(|a, b| (a.order, a.value) == (b.order, b.value)) {
        let (value, order, first_staged) = (repeats[0].value, repeats[0].order, *staged_rows as u32);
        let columns = part.order.columns_of(order);
        for (&(head, column), staged) in columns.iter().zip(first_staged..) {
            let source = if pinned { part.order.row(table, head, value) as u32 } else { staged };
            repeats.iter().for_each(|key| index[key.position as usize * width + column] = source);
        }
        if !pinned {
            lookups.push(Lookup { value, order, first_staged, progress: Progress::Open });
            *staged_rows += columns.len();
        }
    }
}

impl Lookup {
    fn staged_bytes(&self, table: &Table, rows: usize) -> std::ops::Range<usize> {
        let (first, row_bytes) = (self.first_staged as usize, table.row_bytes(Dtype::Raw));
        first * row_bytes..(first + rows) * row_bytes
    }
}

impl Actor for Deduper {
    type Input = DeduperMessage;

    fn receive(&mut self, message: DeduperMessage) {
        let (DeduperMessage::Hashed(batch) | DeduperMessage::Read(batch)) = &message;
        self.waiting.push(batch.part.demand.urgency(), message);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let Some(message) = self.waiting.pop() else { return Ok(false) };
        let is_new = matches!(message, DeduperMessage::Hashed(_));
        let (DeduperMessage::Hashed(mut batch) | DeduperMessage::Read(mut batch)) = message;
        let _stage = debug_span!(parent: &batch.part.span, "dedupe").entered();
        batch.part.clock.start();
        if is_new {
            let (Catalog { checkpoint, resident, .. }, table) = (&*self.catalog, batch.part.table);
            dedupe(&mut batch, &checkpoint.tables()[table], resident.rows(table).is_some());
        } else {
            self.land(&mut batch);
        }
        if batch.job().is_abandoned() {
            batch.retire(outbox);
            return Ok(true);
        }
        let joined = self.resolve(&mut batch);
        batch.part.clock.stop(Role::Deduper, &self.catalog.profiler);
        if !batch.space.wanted.is_empty() {
            outbox.send(Message::Reader(Reading::Rows(batch)));
        } else if joined {
            self.parked.push(batch);
        } else if let Output::Hint = batch.part.output {
            batch.finish(outbox);
        } else {
            outbox.send(Message::Decoder(batch));
        }
        Ok(true)
    }
}

impl Hash for RowKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.digest());
    }
}

/// Passes on a key's digest, which is well mixed already.
#[derive(Default)]
struct Digest(u64);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |digest, &byte| digest.rotate_left(8) ^ u64::from(byte));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
