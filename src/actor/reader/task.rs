//! One batch or expert while the reader has it.
//!
//! A task is read one segment after another. For a batch, segment 0 is its records of the disk cache, each later
//! one is a plane of its wanted rows, and they are measured in records or rows. For an expert, a segment is a run of
//! its layout, and is measured in bytes.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{Span, debug_span};

use super::ReadLimits;
use crate::actor::workspace::Source;
use crate::actor::{Batch, Load, SharedState, Urgency};
use crate::codec::Dtype;
use crate::error::{Error, error};
use crate::io::Files;
use crate::io::plan::{Run, next_read, next_row_read};
use crate::profile::StageTimer;

/// A batch's segment of records.
pub(super) const RECORDS: usize = 0;

pub(crate) enum ReaderMessage {
    Rows(Batch),
    Expert(Load),
}

/// The part of a task that one read fetches.
pub(super) struct Piece {
    pub segment: usize,
    /// The rows or bytes of that segment.
    pub range: Range<usize>,
    pub file: usize,
    /// Where the read starts in its file.
    file_offset: u64,
}

pub(super) struct Task {
    _span: Span,
    pub work: ReaderMessage,
    /// Its number among the reader's tasks.
    pub arrival: u64,
    /// The segment whose reads are being started.
    segment: usize,
    /// The rows or bytes of that segment whose reads have been started.
    pub started: usize,
    /// One for each read in flight, and one more while the task has reads to start.
    pub references: usize,
    /// Each file that it has reads in flight from, and how many.
    reads_by_file: Vec<(usize, usize)>,
    pub error: Option<Error>,
}

impl Task {
    pub fn new(work: ReaderMessage, arrival: u64) -> Self {
        let parent = match &work {
            ReaderMessage::Rows(batch) => &batch.part.span,
            ReaderMessage::Expert(load) => &load.span,
        };
        Self {
            _span: debug_span!(parent: parent, "read"),
            work,
            arrival,
            segment: 0,
            started: 0,
            references: 1,
            reads_by_file: Vec::new(),
            error: None,
        }
    }

    pub fn urgency(&self) -> Urgency {
        match &self.work {
            ReaderMessage::Rows(batch) => batch.part.urgency.get(),
            ReaderMessage::Expert(load) => load.urgency.get(),
        }
    }

    pub fn timer(&mut self) -> &mut StageTimer {
        match &mut self.work {
            ReaderMessage::Rows(batch) => &mut batch.part.timer,
            ReaderMessage::Expert(load) => &mut load.timer,
        }
    }

    pub fn begin_read(&mut self, piece: &Piece) {
        self.started = piece.range.end;
        self.references += 1;
        match self.reads_by_file.iter_mut().rfind(|(file, _)| *file == piece.file) {
            Some((_, reads)) => *reads += 1,
            None => self.reads_by_file.push((piece.file, 1)),
        }
    }

    /// Says whether it was the last of its reads in flight from that file.
    pub fn end_read(&mut self, piece: &Piece) -> bool {
        let index =
            self.reads_by_file.iter().position(|&(file, _)| file == piece.file).expect("it has begun");
        self.reads_by_file[index].1 -= 1;
        let is_last = self.reads_by_file[index].1 == 0;
        if is_last {
            self.reads_by_file.swap_remove(index);
        }
        is_last
    }

    pub fn is_expert(&self) -> bool {
        matches!(self.work, ReaderMessage::Expert(_))
    }

    /// The bytes of rows or of an expert that its reads have fetched. It is 0 if they were not all made.
    pub fn useful_bytes(&self, shared: &SharedState) -> u64 {
        match &self.work {
            _ if self.error.is_some() => 0,
            ReaderMessage::Rows(batch) if batch.job().is_abandoned() => 0,
            ReaderMessage::Rows(Batch { workspace, part }) => {
                let table = &shared.checkpoint.tables()[part.table];
                let planes = table.planes.iter().enumerate();
                let on_disk = planes.filter(|&(index, _)| shared.resident.plane(part.table, index).is_none());
                let row_bytes: usize = on_disk.map(|(_, plane)| plane.bytes).sum();
                let distinct_rows = workspace.rows_to_read().chunk_by(|a, b| a.row == b.row).count();
                let lookups = workspace
                    .records_to_read()
                    .iter()
                    .map(|wanted| &workspace.lookups[wanted.staged as usize]);
                let found = lookups.filter(|lookup| lookup.source == Source::Record);
                let record_bytes: usize =
                    found.map(|lookup| lookup.staged_bytes(table, &part.request).len()).sum();
                (distinct_rows * row_bytes + record_bytes) as u64
            }
            ReaderMessage::Expert(load) => shared.checkpoint.banks()[load.expert.bank].expert_bytes() as u64,
        }
    }

    /// Closes its span, and returns its work and the first error.
    pub fn end(self) -> (ReaderMessage, Option<Error>) {
        (self.work, self.error)
    }

    /// The next read and what it fetches, or `None` if no more are needed.
    pub fn plan_read(&mut self, shared: &SharedState, limits: &ReadLimits) -> Option<(Run, Piece)> {
        if self.error.is_some() {
            return None;
        }
        let (run, len) = match &self.work {
            ReaderMessage::Rows(Batch { workspace, part }) => {
                if part.job.is_abandoned() {
                    return None;
                }
                let planes = &shared.checkpoint.tables()[part.table].planes;
                let wanted_in = |segment| match segment {
                    RECORDS => workspace.records_to_read(),
                    _ if shared.resident.plane(part.table, segment - 1).is_some() => &[],
                    _ => workspace.rows_to_read(),
                };
                while self.started == wanted_in(self.segment).len() {
                    if self.segment == planes.len() {
                        return None;
                    }
                    self.segment += 1;
                    self.started = 0;
                }
                let wanted = &wanted_in(self.segment)[self.started..];
                if self.segment == RECORDS {
                    let layout = shared.disk_cache.as_ref()?.layout;
                    let places = wanted
                        .iter()
                        .map(|wanted| (Files::DISK_CACHE, layout.record_offset(wanted.row as usize)));
                    next_read(places, layout.record_bytes, &shared.files, limits.merge)
                } else {
                    next_row_read(&planes[self.segment - 1], wanted, &shared.files, limits.merge)
                }
            }
            ReaderMessage::Expert(load) => {
                if self.started == load.layout.runs[self.segment].needed {
                    self.segment += 1;
                    self.started = 0;
                }
                let run = load.layout.runs.get(self.segment)?;
                if load.urgency.get() == Urgency::Withdrawn {
                    self.error = Some(error!(Cancelled, "the read was withdrawn"));
                    return None;
                }
                let needed = limits.expert_read.min(run.needed - self.started);
                (Run { file: run.file, offset: run.offset + self.started as u64, needed }, needed)
            }
        };
        let range = self.started..self.started + len;
        Some((run, Piece { segment: self.segment, range, file: run.file, file_offset: run.offset }))
    }
}

/// Copies a piece's rows from the sectors that were read for it into the batch's staging. The planes of
/// those rows that are held in memory are copied too.
pub(super) fn pack_rows(
    Batch { workspace, part }: &mut Batch,
    shared: &SharedState,
    piece: Piece,
    sectors: &[u8],
) {
    let table = &shared.checkpoint.tables()[part.table];
    let row_bytes = table.row_bytes(Dtype::Raw);
    let staging = workspace.staging.host_mut();
    for wanted in &workspace.wanted[workspace.wanted_records..][piece.range] {
        let mut row = &mut staging[wanted.staged as usize * row_bytes..][..row_bytes];
        for (index, plane) in table.planes.iter().enumerate() {
            let out = row.split_off_mut(..plane.bytes).expect("a row is its planes");
            if index == piece.segment - 1 {
                let (_, offset) = plane.locate(wanted.row);
                out.copy_from_slice(&sectors[(offset - piece.file_offset) as usize..][..plane.bytes]);
            } else if let Some(resident) = shared.resident.plane(part.table, index) {
                out.copy_from_slice(&resident[wanted.row as usize * plane.bytes..][..plane.bytes]);
            }
        }
    }
}

/// Checks a piece's records, and copies the rows of the right ones into the batch's staging. `sectors` is `None` if
/// the read failed.
pub(super) fn pack_records(
    Batch { workspace, part }: &mut Batch,
    shared: &SharedState,
    piece: Piece,
    sectors: Option<&[u8]>,
) {
    let cache = shared.disk_cache.as_ref().expect("only a disk cache has records");
    let table = &shared.checkpoint.tables()[part.table];
    for wanted in &workspace.wanted[piece.range] {
        let lookup = &mut workspace.lookups[wanted.staged as usize];
        let staged = lookup.staged_bytes(table, &part.request);
        let start = (cache.layout.record_offset(wanted.row as usize) - piece.file_offset) as usize;
        let record = sectors.zip(cache.group_of(part, table, lookup));
        if let Some(rows) = record.and_then(|(sectors, group)| group.rows_in(&sectors[start..], staged.len()))
        {
            workspace.staging.host_mut()[staged].copy_from_slice(rows);
            cache.counters.rows_found.fetch_add(part.request.columns_of(lookup.order).len() as u64, Relaxed);
        } else {
            lookup.source = Source::BadRecord;
            cache.counters.bad_records.fetch_add(1, Relaxed);
        }
    }
}
