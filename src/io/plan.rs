//! Turns rows and experts into aligned reads.

use super::{Alignment, Files};
use crate::checkpoint::{ExpertBank, Extent, Plane, RowPlane};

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

/// Bytes of a file, from the start of a sector to the last one that is wanted.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Run {
    pub file: usize,
    pub offset: u64,
    pub needed: usize,
}

impl Run {
    /// The run that ends with the `len` bytes from `start`.
    pub fn covering(file: usize, start: u64, len: usize, files: &Files) -> Self {
        let lead = start % files.get(file).alignment as u64;
        Self { file, offset: start - lead, needed: lead as usize + len }
    }

    fn end(&self) -> u64 {
        self.offset + self.needed as u64
    }
}

/// Plans one read, for the first of `wanted` and as many of the next as are near enough. `wanted` is
/// ascending. It returns the read, and how many rows that covers.
pub(crate) fn next_row_read(
    plane: &RowPlane,
    wanted: &[WantedRow],
    files: &Files,
    limits: MergeLimits,
) -> (Run, usize) {
    let locate = |wanted: &WantedRow| {
        let (extent, offset) = plane.locate(wanted.row);
        (extent.file, offset)
    };
    next_read(wanted.iter().map(locate), plane.bytes, files, limits)
}

/// The same for any stretches of `len` bytes, each given as its file and its offset. There is at least one.
pub(crate) fn next_read(
    mut wanted: impl Iterator<Item = (usize, u64)>,
    len: usize,
    files: &Files,
    limits: MergeLimits,
) -> (Run, usize) {
    let (file, first) = wanted.next().expect("something is wanted");
    let mut run = Run::covering(file, first, len, files);
    let mut rows = 1;
    let alignment = files.get(run.file).alignment as u64;
    let sector_start = |offset: u64| offset - offset % alignment;
    for (file, start) in wanted {
        let end = start + len as u64;
        // The read fetches whole sectors, so bytes up to here cost nothing more.
        let covered = run.end().next_multiple_of(alignment);
        // Shards lie in a file in any order, so a later row may be at an earlier offset.
        let is_near =
            file == run.file && start >= run.offset && sector_start(start) <= covered + limits.max_gap as u64;
        let max_end = covered.max(run.offset + sector_start(limits.max_read as u64));
        if !is_near || end > max_end {
            break;
        }
        run.needed = run.needed.max((end - run.offset) as usize);
        rows += 1;
    }
    (run, rows)
}

/// The reads that fetch an expert.
pub(crate) struct ExpertLayout {
    pub runs: Vec<Run>,
    /// Each plane's offset in the one buffer that the runs fill. It is empty if each plane has a buffer.
    pub staged_at: Vec<usize>,
}

impl ExpertLayout {
    /// For one buffer, which is staging or a padded slot. The runs follow each other there, each padded to the
    /// staging unit. Planes that touch in their file share a run.
    pub fn new(bank: &ExpertBank, expert: u32, files: &Files) -> Self {
        let place = |(index, plane): (usize, &Plane)| {
            let (extent, start) = plane.locate(expert);
            (extent.file, start, plane.bytes(), index)
        };
        let mut planes: Vec<_> = bank.planes().iter().enumerate().map(place).collect();
        planes.sort_unstable();
        let mut layout = Self { runs: Vec::new(), staged_at: vec![0; planes.len()] };
        let mut run_at = 0;
        for (file, start, len, index) in planes {
            let own = Run::covering(file, start, len, files);
            match layout.runs.last_mut() {
                Some(run) if run.file == file && own.offset <= run.end() => {
                    run.needed = run.needed.max((own.end() - run.offset) as usize);
                }
                last => {
                    run_at += last.map_or(0, |run| run.needed.next_multiple_of(files.staging_unit()));
                    layout.runs.push(own);
                }
            }
            layout.staged_at[index] = run_at + (start - layout.runs[layout.runs.len() - 1].offset) as usize;
        }
        layout
    }

    /// For a buffer that holds exactly each plane. The bank must be [whole sectors](Self::is_whole_sectors).
    pub fn unpadded(bank: &ExpertBank, expert: u32) -> Self {
        let run = |plane: &Plane| {
            let (extent, offset) = plane.locate(expert);
            Run { file: extent.file, offset, needed: plane.bytes() }
        };
        Self { runs: bank.planes().iter().map(run).collect(), staged_at: Vec::new() }
    }

    /// Whether every plane of every expert starts and ends on a sector's boundary.
    pub fn is_whole_sectors(bank: &ExpertBank, Alignment(alignment): Alignment) -> bool {
        bank.planes().iter().all(|plane| {
            let is_aligned = |extent: &Extent| extent.offset.is_multiple_of(alignment as u64);
            plane.bytes().is_multiple_of(alignment) && plane.extents().iter().all(is_aligned)
        })
    }

    /// The length of one buffer that holds any expert of the bank.
    pub fn staging_bytes(bank: &ExpertBank, alignment: Alignment) -> usize {
        bank.planes().iter().map(|plane| alignment.room_for(plane.bytes())).fold(0, usize::saturating_add)
    }
}
