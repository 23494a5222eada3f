//! Sizes the batches, and chooses what is held in memory of each table.

use crate::actor::Workspace;
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::{Backend, Config};
use crate::device::BLANK_ROW;
use crate::error::{Result, ensure};
use crate::io::{Alignment, BulkRead};
use crate::memory::resident::Held;
use crate::request::Priority;

pub(in crate::engine) struct BatchPlan {
    pub class: Priority,
    pub tokens: usize,
    pub rows: usize,
    pub staging_bytes: usize,
}

pub(in crate::engine) struct RowPlan {
    pub batches: Vec<BatchPlan>,
    /// The buffer of one row read, or 0 if no rows are read.
    pub sector_buffer_bytes: usize,
    /// For each table, in bytes.
    pub held: Vec<Held<usize>>,
}

impl RowPlan {
    pub fn new(tables: &[Table], config: &Config, alignment: Alignment) -> Result<Self> {
        let (queues, pinned) = (config.pipeline.queues(), config.backend == Backend::Pinned);
        let widest_row = tables.iter().map(|table| table.row_bytes(Dtype::Raw)).max().filter(|_| !pinned);
        let sector_buffer_bytes = widest_row.map_or(0, |row| {
            alignment
                .room_for(row)
                .max((config.io.max_row_read as usize).next_multiple_of(alignment.staging_unit()))
        });
        let classes = [
            (
                Priority::Decode,
                config.rows.decode_tokens.min(config.rows.batch_tokens),
                queues.decode_batches,
            ),
            (Priority::Prefill, config.rows.batch_tokens, queues.prefill_batches),
        ];
        let batch = |class, tokens: usize| {
            let rows = tokens * tables.iter().map(Table::heads).max()?;
            let staging_bytes =
                tables.iter().map(|table| Workspace::staging_bytes(table, tokens, pinned)).max()?;
            Some(BatchPlan { class, tokens, rows, staging_bytes })
        };
        let batches = classes
            .into_iter()
            .flat_map(|(class, tokens, count)| (0..count).filter_map(move |_| batch(class, tokens)))
            .collect();
        let held = |table: &Table| {
            if !pinned {
                return Ok(Held::Planes(vec![None; table.planes.len()]));
            }
            ensure!(
                table.rows() <= BLANK_ROW.into(),
                Capacity,
                "the table of layer {} has {} rows, but backend \"pinned\" holds at most {BLANK_ROW}",
                table.layer(),
                table.rows()
            );
            Ok(Held::Rows(table.rows() as usize * table.row_bytes(Dtype::Raw)))
        };
        Ok(Self { batches, sector_buffer_bytes, held: tables.iter().map(held).collect::<Result<_>>()? })
    }

    /// Holds the planes other than a table's widest, as far as `room` goes, so that a row costs one read.
    pub fn hold_small_planes(&mut self, tables: &[Table], mut room: usize, alignment: Alignment) {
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
                    (held[index], room, scratch) = (Some(bytes), room - bytes, needed);
                }
            }
        }
    }

    /// Every fill, in the order of the tables and their planes, with its bytes.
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
