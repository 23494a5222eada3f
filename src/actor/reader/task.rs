//! One batch or expert in the reader's hands.

use std::ops::Range;

use tracing::{Span, debug_span};

use super::ReadLimits;
use crate::actor::{Batch, Catalog, Load, Urgency};
use crate::codec::Dtype;
use crate::error::{Error, error};
use crate::io::plan::{Run, next_row_read};
use crate::profile::Clock;

pub(crate) enum Reading {
    Rows(Batch),
    Expert(Load),
}

pub(super) struct Task {
    _stage: Span,
    pub work: Reading,
    pub arrival: u64,
    /// The plane of the rows, or the run of the expert, that is being asked for.
    pub part: usize,
    /// Rows or bytes of that part that have been asked for.
    pub started: usize,
    /// Reads in flight, and one more while the task has reads to start.
    pub holds: usize,
    pub error: Option<Error>,
}

impl Task {
    pub fn new(work: Reading, arrival: u64) -> Self {
        let parent = match &work {
            Reading::Rows(batch) => &batch.part.span,
            Reading::Expert(load) => &load.span,
        };
        Self {
            _stage: debug_span!(parent: parent, "read"),
            work,
            arrival,
            part: 0,
            started: 0,
            holds: 1,
            error: None,
        }
    }

    pub fn urgency(&self) -> Urgency {
        match &self.work {
            Reading::Rows(batch) => batch.part.demand.urgency(),
            Reading::Expert(load) => load.demand.urgency(),
        }
    }

    pub fn clock(&mut self) -> &mut Clock {
        match &mut self.work {
            Reading::Rows(batch) => &mut batch.part.clock,
            Reading::Expert(load) => &mut load.clock,
        }
    }

    pub fn is_expert(&self) -> bool {
        matches!(self.work, Reading::Expert(_))
    }

    /// The next read and the rows or bytes that it covers, or `None` if no more are needed.
    pub fn next_run(&mut self, catalog: &Catalog, limits: &ReadLimits) -> Option<(Run, usize)> {
        if self.error.is_some() {
            return None;
        }
        match &self.work {
            Reading::Rows(Batch { space, part }) => {
                let planes = &catalog.checkpoint.tables()[part.table].planes;
                while self.part < planes.len()
                    && (self.started == space.wanted.len()
                        || catalog.resident.plane(part.table, self.part).is_some())
                {
                    (self.part, self.started) = (self.part + 1, 0);
                }
                let plane = planes.get(self.part).filter(|_| !part.job.is_abandoned())?;
                Some(next_row_read(plane, &space.wanted[self.started..], &catalog.files, limits.merge))
            }
            Reading::Expert(load) => {
                if load.layout.runs[self.part].needed == self.started {
                    (self.part, self.started) = (self.part + 1, 0);
                }
                let run = load.layout.runs.get(self.part)?;
                if load.demand.urgency() == Urgency::Withdrawn {
                    self.error = Some(error!(Cancelled, "the read was withdrawn"));
                    return None;
                }
                let needed = limits.expert_read.min(run.needed - self.started);
                Some((Run { file: run.file, offset: run.offset + self.started as u64, needed }, needed))
            }
        }
    }
}

/// Copies some wanted rows' bytes of one plane from `sectors`, which start at `offset` in their file,
/// and those of the planes that are in memory.
pub(super) fn pack_rows(
    Batch { space, part }: &mut Batch,
    catalog: &Catalog,
    (landed_plane, rows): (usize, Range<usize>),
    (sectors, offset): (&[u8], u64),
) {
    let table = &catalog.checkpoint.tables()[part.table];
    let (row_bytes, staging) = (table.row_bytes(Dtype::Raw), space.staging.host_mut());
    for wanted in &space.wanted[rows] {
        let mut row = &mut staging[wanted.staged as usize * row_bytes..][..row_bytes];
        for (index, plane) in table.planes.iter().enumerate() {
            let out = row.split_off_mut(..plane.bytes).expect("a row is its planes");
            if index == landed_plane {
                out.copy_from_slice(
                    &sectors[(plane.locate(wanted.row).1 - offset) as usize..][..plane.bytes],
                );
            } else if let Some(resident) = catalog.resident.plane(part.table, index) {
                out.copy_from_slice(&resident[wanted.row as usize * plane.bytes..][..plane.bytes]);
            }
        }
    }
}
