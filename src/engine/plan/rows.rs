//! Sizes the batches, and chooses what is held in memory of each table.

use super::DiskCachePlan;
use crate::actor::{Urgency, Workspace};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::{Backend, Config};
use crate::device::BLANK_ROW;
use crate::disk_cache::BLOCK;
use crate::error::{Result, ensure};
use crate::io::{Alignment, BulkRead};
use crate::memory::resident::Held;

/// One may hold the next chunk of a prefill while the other takes drafts.
const HINT_BATCHES: usize = 2;

pub(in crate::engine) struct BatchPlan {
    /// The kind of work that it is set aside for.
    pub pool: Urgency,
    pub tokens: usize,
    pub rows: usize,
    pub staging_bytes: usize,
}

pub(in crate::engine) struct RowPlan {
    pub batches: Vec<BatchPlan>,
    /// The buffer of one row read, or 0 if no rows are read.
    pub sector_buffer_bytes: usize,
    pub cache_bytes: usize,
    pub disk_cache: Option<DiskCachePlan>,
    /// The bytes that are held of each table.
    pub held: Vec<Held<usize>>,
}

impl RowPlan {
    pub fn new(tables: &[Table], config: &Config, alignment: Alignment) -> Result<Self> {
        let is_pinned = config.backend == Backend::Pinned;
        let disk_cache = DiskCachePlan::new(tables, &config.rows)?;
        let sector_buffer_bytes = match tables.iter().map(|table| table.row_bytes(Dtype::Raw)).max() {
            Some(widest_row) if !is_pinned => {
                let merged_read =
                    (config.io.max_row_read as usize).next_multiple_of(alignment.staging_unit());
                let record_read = disk_cache
                    .as_ref()
                    .map_or(0, |cache| Alignment(alignment.0.max(BLOCK)).room_for(cache.layout.record_bytes));
                alignment.room_for(widest_row).max(merged_read).max(record_read)
            }
            _ => 0,
        };
        let queues = config.pipeline.queues();
        let batch_tokens = config.rows.batch_tokens;
        let has_cache = !is_pinned && config.rows.cache_mib != Some(0);
        let pools = [
            (Urgency::Decode, config.rows.decode_tokens.min(batch_tokens), queues.decode_batches),
            (Urgency::Prefill, batch_tokens, queues.prefill_batches),
            (Urgency::Hint, batch_tokens, if has_cache { HINT_BATCHES } else { 0 }),
        ];
        // A batch must suit any of the tables. Without tables there are no batches.
        let batch = |pool, tokens: usize| {
            let rows = tokens * tables.iter().map(Table::heads).max()?;
            let staging_bytes =
                tables.iter().map(|table| Workspace::staging_bytes(table, tokens, is_pinned)).max()?;
            Some(BatchPlan { pool, tokens, rows, staging_bytes })
        };
        let mut batches = Vec::new();
        for (pool, tokens, count) in pools {
            batches.extend((0..count).filter_map(|_| batch(pool, tokens)));
        }
        let held = |table: &Table| {
            if !is_pinned {
                return Ok(Held::Planes(vec![None; table.planes.len()]));
            }
            ensure!(
                // The last two indices mean a blank row, and a gate's failed one.
                table.rows() < BLANK_ROW.into(),
                Capacity,
                "the table of layer {} has {} rows, but backend \"pinned\" holds fewer than {BLANK_ROW}",
                table.layer(),
                table.rows()
            );
            Ok(Held::Rows(table.rows() as usize * table.row_bytes(Dtype::Raw)))
        };
        let cache_bytes =
            if tables.is_empty() { 0 } else { (config.rows.cache_mib.unwrap_or(0) as usize) << 20 };
        Ok(Self {
            batches,
            sector_buffer_bytes,
            cache_bytes,
            disk_cache,
            held: tables.iter().map(held).collect::<Result<_>>()?,
        })
    }

    /// Holds the planes other than a table's widest, as far as `room` goes, so that a row costs one read.
    pub fn hold_small_planes(&mut self, tables: &[Table], mut room: usize, alignment: Alignment) {
        // The fills run one at a time, so only the largest of their bounce buffers needs room.
        let mut scratch = 0;
        for (table, held) in tables.iter().zip(&mut self.held) {
            let Held::Planes(held) = held else { continue };
            let widest = (0..held.len()).max_by_key(|&index| table.planes[index].bytes);
            for (index, plane) in table.planes.iter().enumerate().filter(|(index, _)| Some(*index) != widest)
            {
                let bytes = table.rows() as usize * plane.bytes;
                let needed =
                    BulkRead::new(std::slice::from_ref(plane)).scratch_bytes(bytes, alignment).max(scratch);
                if bytes + needed <= room {
                    held[index] = Some(bytes);
                    room -= bytes;
                    scratch = needed;
                }
            }
        }
    }

    /// Each read that fills held memory, with its bytes: table after table, and plane after plane.
    pub fn fills<'a>(&'a self, tables: &'a [Table]) -> impl Iterator<Item = (BulkRead<'a>, usize)> {
        tables.iter().zip(&self.held).flat_map(|(table, held)| match held {
            Held::Rows(bytes) => vec![(BulkRead::new(&table.planes), *bytes)],
            Held::Planes(held) => {
                let planes = table.planes.chunks(1).zip(held);
                planes.filter_map(|(plane, bytes)| Some((BulkRead::new(plane), (*bytes)?))).collect()
            }
        })
    }
}
