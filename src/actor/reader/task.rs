//! One batch or expert while the reader has it.
//!
//! A task has segments. For a batch, segment 0 is its records of the disk cache, each later one is a plane of its
//! wanted rows, and they are measured in records or rows. For an expert, a segment is a run of its layout, and is
//! measured in bytes. What is still to be read is kept as stretches of those, so that each drive can go at its own pace.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{Span, debug_span};

use super::ReadLimits;
use super::drives::Work;
use crate::actor::workspace::Source;
use crate::actor::{Batch, Load, SharedState, Urgency};
use crate::codec::Dtype;
use crate::error::{Error, error};
use crate::io::plan::{Run, WantedRow, next_read, next_row_read};
use crate::io::{DriveSet, Files};
use crate::memory::Buffer;
use crate::profile::StageTimer;

/// A batch's segment of records.
pub(super) const RECORDS: usize = 0;
/// The longest read of an expert that has a mirror, so that even a single miss is shared evenly.
const MAX_MIRRORED_READ: usize = 256 << 10;

pub(crate) enum ReaderMessage {
    Rows(Batch),
    Expert(Load),
}

/// A part of a segment that is still to be read, and lies on the same drives throughout.
pub(super) struct Stretch {
    segment: usize,
    range: Range<usize>,
    /// The drives that have a copy of it.
    pub drives: DriveSet,
    /// Where it goes, if it is an expert's.
    memory: Option<Buffer>,
}

/// The part of a task that one read fetches.
pub(super) struct Piece {
    pub segment: usize,
    /// The rows or bytes of that segment.
    pub range: Range<usize>,
    /// The checkpoint's file, whichever copy of it is read.
    pub file: usize,
    /// Where the read starts in its file.
    file_offset: u64,
}

/// A task's use of one copy of a file.
struct Reading {
    copy: usize,
    in_flight: usize,
    /// What has arrived since the copy was last checked, if there are others to read it from again.
    unchecked: Vec<Stretch>,
}

pub(super) struct Task {
    _span: Span,
    pub work: ReaderMessage,
    /// Its number among the reader's tasks.
    pub arrival: u64,
    /// The one to read first is last.
    pub unread: Vec<Stretch>,
    /// Whether the reader lists it among those with reads to start.
    pub is_starting: bool,
    /// Each copy that it has reads in flight from.
    readings: Vec<Reading>,
    pub error: Option<Error>,
}

impl Task {
    pub fn new(mut work: ReaderMessage, arrival: u64, shared: &SharedState) -> Self {
        let (span, mut unread) = match &mut work {
            ReaderMessage::Rows(batch) => {
                (debug_span!(parent: &batch.part.span, "read"), stretches_of_rows(batch, shared))
            }
            ReaderMessage::Expert(load) => {
                (debug_span!(parent: &load.span, "read"), stretches_of_expert(load, &shared.files))
            }
        };
        unread.reverse();
        Self { _span: span, work, arrival, unread, is_starting: true, readings: Vec::new(), error: None }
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

    /// Takes a piece off the front of its stretch, and returns its memory if it is an expert's.
    pub fn begin_read(&mut self, stretch: usize, piece: &Piece, copy: usize) -> Option<Buffer> {
        match self.readings.iter_mut().rfind(|reading| reading.copy == copy) {
            Some(reading) => reading.in_flight += 1,
            None => self.readings.push(Reading { copy, in_flight: 1, unchecked: Vec::new() }),
        }
        let own = &mut self.unread[stretch];
        own.range.start = piece.range.end;
        if own.range.is_empty() {
            return self.unread.remove(stretch).memory;
        }
        own.memory.as_mut().map(|memory| memory.split_to(piece.range.len()))
    }

    /// After the last of its reads in flight from that copy, it returns what must be read again if the copy fails
    /// its check now. `arrived` is added to that.
    pub fn end_read(&mut self, copy: usize, arrived: Option<Stretch>) -> Option<Vec<Stretch>> {
        let index = self.readings.iter().position(|reading| reading.copy == copy).expect("it has begun");
        let reading = &mut self.readings[index];
        reading.in_flight -= 1;
        reading.unchecked.extend(arrived);
        (reading.in_flight == 0).then(|| self.readings.swap_remove(index).unchecked)
    }

    pub fn is_finished(&self) -> bool {
        !self.is_starting && self.readings.is_empty()
    }

    pub fn is_expert(&self) -> bool {
        matches!(self.work, ReaderMessage::Expert(_))
    }

    pub fn work_of(&self, piece: &Piece) -> Work {
        if self.is_expert() { Work::Bulk(piece.range.len()) } else { Work::Sectors }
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

    /// Forgets what is still to be read, if the task has failed or nobody wants it any more.
    pub fn stop_if_unwanted(&mut self) {
        let is_abandoned = matches!(&self.work, ReaderMessage::Rows(batch) if batch.job().is_abandoned());
        if self.is_expert() && self.urgency() == Urgency::Withdrawn && !self.unread.is_empty() {
            self.error.get_or_insert_with(|| error!(Cancelled, "the read was withdrawn"));
        }
        if is_abandoned || self.error.is_some() {
            self.unread.clear();
        }
    }

    /// The next read of one of its stretches, and what that fetches.
    pub fn plan_read(&self, stretch: usize, shared: &SharedState, limits: &ReadLimits) -> (Run, Piece) {
        let Stretch { segment, ref range, .. } = self.unread[stretch];
        let files = &shared.files;
        let (run, len) = match &self.work {
            ReaderMessage::Rows(Batch { workspace, .. }) if segment == RECORDS => {
                let layout = shared.disk_cache.as_ref().expect("only a disk cache has records").layout;
                let wanted = workspace.records_to_read()[range.clone()].iter();
                let places =
                    wanted.map(|wanted| (Files::DISK_CACHE, layout.record_offset(wanted.row as usize)));
                next_read(places, layout.record_bytes, files, limits.merge)
            }
            ReaderMessage::Rows(Batch { workspace, part }) => {
                let plane = &shared.checkpoint.tables()[part.table].planes[segment - 1];
                next_row_read(plane, &workspace.rows_to_read()[range.clone()], files, limits.merge)
            }
            ReaderMessage::Expert(load) => {
                let Run { file, offset, .. } = load.layout.runs[segment];
                let most = if files.has_mirror_in_use(file) { MAX_MIRRORED_READ } else { usize::MAX };
                let needed = range.len().min(limits.expert_read).min(most);
                (Run { file, offset: offset + range.start as u64, needed }, needed)
            }
        };
        (
            run,
            Piece { segment, range: range.start..range.start + len, file: run.file, file_offset: run.offset },
        )
    }
}

impl Stretch {
    /// For reading a piece again.
    pub fn of_piece(
        Piece { segment, range, file, .. }: Piece,
        memory: Option<Buffer>,
        files: &Files,
    ) -> Self {
        Self { segment, range, drives: files.drives_of(file), memory }
    }
}

fn stretches_of_rows(Batch { workspace, part }: &Batch, shared: &SharedState) -> Vec<Stretch> {
    let files = &shared.files;
    let mut stretches = Vec::new();
    let mut add = |segment, range: Range<usize>, drives| {
        stretches.push(Stretch { segment, range, drives, memory: None })
    };
    if !workspace.records_to_read().is_empty() {
        add(RECORDS, 0..workspace.records_to_read().len(), files.drives_of(Files::DISK_CACHE));
    }
    let rows = workspace.rows_to_read();
    for (index, plane) in shared.checkpoint.tables()[part.table].planes.iter().enumerate() {
        if rows.is_empty() || shared.resident.plane(part.table, index).is_some() {
            continue;
        }
        let drives_of = |wanted: &WantedRow| files.drives_of(plane.locate(wanted.row).0.file);
        if files.drives() == 1 {
            add(index + 1, 0..rows.len(), drives_of(&rows[0]));
            continue;
        }
        let mut start = 0;
        for chunk in rows.chunk_by(|a, b| drives_of(a) == drives_of(b)) {
            add(index + 1, start..start + chunk.len(), drives_of(&chunk[0]));
            start += chunk.len();
        }
    }
    stretches
}

fn stretches_of_expert(load: &mut Load, files: &Files) -> Vec<Stretch> {
    let runs = load.layout.runs.len();
    let of_run = |segment: usize| {
        let Run { file, needed, .. } = load.layout.runs[segment];
        let memory = Some(load.split_for_read(segment, needed, files.staging_unit()));
        Stretch { segment, range: 0..needed, drives: files.drives_of(file), memory }
    };
    (0..runs).map(of_run).collect()
}

/// Copies a piece's rows from the sectors that were read for it into the batch's staging. The planes of
/// those rows that are held in memory are copied too.
pub(super) fn pack_rows(
    Batch { workspace, part }: &mut Batch,
    shared: &SharedState,
    piece: &Piece,
    sectors: &[u8],
) {
    let table = &shared.checkpoint.tables()[part.table];
    let row_bytes = table.row_bytes(Dtype::Raw);
    let staging = workspace.staging.host_mut();
    for wanted in &workspace.wanted[workspace.wanted_records..][piece.range.clone()] {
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
