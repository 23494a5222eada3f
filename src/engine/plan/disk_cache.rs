//! Sizes the disk cache, and says which tables it holds.

use std::path::PathBuf;

use bytesize::{ByteSize, GIB};

use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::{MAX_DISK_CACHE_BYTES, RowConfig};
use crate::disk_cache::{CHECKSUM_BYTES, GroupId, Layout, Store, stored_size};
use crate::error::{Result, error};

const DEFAULT_SIZE: u64 = 4 * GIB;
/// Rows that are longer than this together are not limited by the disk's reads a second.
const MAX_GROUP_BYTES: usize = 32 << 10;

pub(in crate::engine) struct DiskCachePlan {
    pub path: PathBuf,
    pub size: u64,
    pub layout: Layout,
    /// For each table, the rows of one n-gram. It is 1 if the cache leaves that table alone.
    pub group_rows: Vec<usize>,
}

impl DiskCachePlan {
    /// `None` if there is to be no cache, or no table would gain from one.
    pub fn new(tables: &[Table], config: &RowConfig) -> Result<Option<Self>> {
        let Some(path) = &config.disk_cache else { return Ok(None) };
        let stored_size = stored_size(path)?;
        let group_rows: Vec<usize> = tables.iter().map(|table| group_rows(table, config)).collect();
        let cached = tables.iter().zip(&group_rows).filter(|(_, rows)| **rows > 1);
        let Some(group_bytes) = cached.map(|(table, rows)| rows * table.row_bytes(Dtype::Raw)).max() else {
            return Ok(None);
        };
        let record_bytes = CHECKSUM_BYTES + group_bytes;
        let min_size = Layout::min_size(record_bytes);
        let stored_size = stored_size.filter(|size| (min_size..=MAX_DISK_CACHE_BYTES).contains(size));
        let size = config.disk_cache_size.or(stored_size).unwrap_or(DEFAULT_SIZE);
        let layout = Layout::within(size, record_bytes).ok_or_else(|| {
            let min_kib = min_size.div_ceil(1024);
            error!(
                Config,
                "rows.disk_cache_size is {}, expected at least {min_kib} KiB for this model",
                ByteSize(size)
            )
        })?;
        Ok(Some(Self { path: path.clone(), size, layout, group_rows }))
    }

    /// The index, the queue of new records, and the writer's segment.
    pub fn host_bytes(&self) -> usize {
        Store::bytes(self.layout) + self.layout.segment_bytes()
    }
}

fn group_rows(table: &Table, config: &RowConfig) -> usize {
    let rows =
        if table.is_hashed() { table.hash.heads_of(0).len() } else { config.disk_cache_group.unwrap_or(1) };
    if rows <= GroupId::MAX_ROWS && rows * table.row_bytes(Dtype::Raw) <= MAX_GROUP_BYTES { rows } else { 1 }
}
