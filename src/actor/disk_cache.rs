//! The disk cache as the actors see it, in terms of batches and their lookups.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::batch::Part;
use super::workspace::Lookup;
use super::{Batch, SharedState};
use crate::checkpoint::Table;
use crate::disk_cache::{CacheCounters, Fingerprint, GroupId, Intake, Layout, Store};
use crate::lock::lock;

/// What it takes to name a group, and to find and check its record.
pub(crate) struct CacheRecords {
    pub layout: Layout,
    pub fingerprint: Fingerprint,
    /// For each table, the rows of one n-gram. It is 1 if the cache leaves that table alone.
    pub group_rows: Vec<usize>,
    pub counters: Arc<CacheCounters>,
}

impl CacheRecords {
    /// `None` if the cache does not hold such a lookup.
    pub(super) fn group_of(&self, part: &Part, table: &Table, lookup: &Lookup) -> Option<GroupId> {
        let rows = part.request.columns_of(lookup.order).len();
        let is_held = (2..=self.group_rows[part.table]).contains(&rows);
        is_held.then(|| GroupId::new(&self.fingerprint, part.table, part.request.rows_of(table, lookup)))
    }

    /// How many of a request's row ids, from `first` on, belong to one n-gram.
    pub(super) fn group_len(&self, index: usize, table: &Table, ids: &[u64], first: usize) -> usize {
        let rows = self.group_rows[index];
        let ids = &ids[first..];
        if !table.is_hashed() {
            return if first.is_multiple_of(rows) && ids.len() >= rows { rows } else { 1 };
        }
        // A caller may have left some of the n-gram's heads out. Those that it has follow each other.
        let hash = &table.hash;
        let Some(head) = hash.head_of(ids[0]) else { return 1 };
        let heads = head..hash.heads_of(hash.order_of(head)).end;
        ids.iter().zip(heads).take(rows).take_while(|&(id, head)| hash.rows_of(head).contains(id)).count()
    }
}

/// The deduper's way to the store.
pub(crate) struct CacheIndex {
    store: Arc<Mutex<Store>>,
    wake_writer: Box<dyn Fn() + Send>,
}

impl CacheIndex {
    pub fn new(store: Arc<Mutex<Store>>, wake_writer: Box<dyn Fn() + Send>) -> Self {
        Self { store, wake_writer }
    }

    /// The place at which the group's record should be.
    pub(super) fn find(&self, group: GroupId) -> Option<usize> {
        lock(&self.store).find(group)
    }

    pub(super) fn forget(&self, group: GroupId, place: usize) {
        lock(&self.store).forget(group, place);
    }

    /// Counts a use of each group of a batch whose rows are all staged, and queues those that are worth keeping.
    pub(super) fn learn_from(&self, Batch { workspace, part }: &Batch, shared: &SharedState) {
        let Some(records) = &shared.disk_cache else { return };
        let table = &shared.checkpoint.tables()[part.table];
        let mut needs_writer = false;
        for lookup in &workspace.lookups {
            let Some(group) = records.group_of(part, table, lookup) else { continue };
            let rows = &workspace.staging.host()[lookup.staged_bytes(table, &part.request)];
            let mut store = lock(&self.store);
            match store.note_use(group, rows) {
                Intake::None => {}
                Intake::Queued => needs_writer |= store.needs_writer(),
                Intake::Dropped => _ = records.counters.dropped.fetch_add(1, Relaxed),
            }
        }
        if needs_writer {
            (self.wake_writer)();
        }
    }
}
