//! Turns rows and experts into aligned reads.

use super::Files;
use crate::checkpoint::{ExpertBank, Table};
use crate::codec::Dtype;

/// A row to fetch, and its place among a batch's staged rows.
#[derive(Debug, Clone, Copy)]
pub(crate) struct WantedRow {
    pub row: u64,
    pub staged: u32,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct MergeLimits {
    pub max_read: usize,
    pub max_gap: usize,
}

/// One read, which covers the first `rows` of the rows that it was planned for.
pub(crate) struct RowRead {
    pub file: usize,
    pub offset: u64,
    pub needed: usize,
    pub rows: usize,
}

/// The read for the first of `wanted`, which is ascending, and as many neighbours as fit.
pub(crate) fn next_row_read(
    table: &Table,
    wanted: &[WantedRow],
    files: &Files,
    limits: MergeLimits,
) -> RowRead {
    let row_bytes = table.row_bytes(Dtype::Raw) as u64;
    let (extent, first) = table.planes[0].locate(wanted[0].row);
    let alignment = files.get(extent.file).alignment as u64;
    let sector_start = |offset: u64| offset - offset % alignment;
    let offset = sector_start(first);
    let (mut end, mut rows) = (first + row_bytes, 1);
    for next in &wanted[1..] {
        let (next_extent, start) = table.planes[0].locate(next.row);
        let covered = end.next_multiple_of(alignment);
        // Shards lie in a file in any order, so a later row may be at an earlier offset.
        let near = next_extent.file == extent.file
            && start >= offset
            && sector_start(start) <= covered + limits.max_gap as u64;
        if !near || start + row_bytes > covered.max(offset + sector_start(limits.max_read as u64)) {
            break;
        }
        end = end.max(start + row_bytes);
        rows += 1;
    }
    RowRead { file: extent.file, offset, needed: (end - offset) as usize, rows }
}

/// One plane of one expert, widened to its file's alignment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PlaneRead {
    pub file: usize,
    pub offset: u64,
    /// From `offset` to the plane's end.
    pub needed: usize,
    /// Where the plane's own first byte lands in staging.
    pub staged_at: usize,
}

/// An expert's reads, which follow each other in staging, each padded to the staging unit.
pub(crate) fn plane_reads(bank: &ExpertBank, expert: u32, files: &Files) -> Vec<PlaneRead> {
    let (unit, mut used) = (files.staging_unit(), 0);
    let reads = bank.planes().iter().map(|plane| {
        let (&crate::checkpoint::Extent { file, .. }, start) = plane.locate(expert);
        let lead = (start % files.get(file).alignment as u64) as usize;
        let read = PlaneRead {
            file,
            offset: start - lead as u64,
            needed: lead + plane.bytes(),
            staged_at: used + lead,
        };
        used += read.needed.next_multiple_of(unit);
        read
    });
    reads.collect()
}

/// Staging that holds the [`plane_reads`] of any expert in the bank.
pub(crate) fn expert_staging_bytes(bank: &ExpertBank, files: &Files) -> usize {
    let padded = |bytes: usize| (bytes + files.alignment() - 1).next_multiple_of(files.staging_unit());
    bank.planes().iter().map(|plane| padded(plane.bytes())).sum()
}
