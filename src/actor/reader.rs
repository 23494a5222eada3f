//! Keeps the disk's queue full, the most urgent work first. Rows arrive in small sector buffers and are
//! packed into their batch; experts arrive straight in their staging.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;
use tracing::{Span, debug_span};

use super::{Actor, Batch, Catalog, Load, Message, Outbox, Urgency, Wait};
use crate::codec::Dtype;
use crate::error::{Error, Result, error};
use crate::io::plan::{MergeLimits, Run, next_row_read};
use crate::io::{Disk, Read};
use crate::memory::Buffer;

pub(crate) enum Reading {
    Rows(Batch),
    Expert(Load),
}

#[derive(Clone, Copy)]
pub(crate) struct ReadLimits {
    /// Reads in flight.
    pub depth: usize,
    pub merge: MergeLimits,
    /// The longest read of an expert, a multiple of the files' staging unit.
    pub expert_read: usize,
    /// Bytes of experts in flight. The disk serves a row only after these.
    pub expert_window: usize,
}

pub(crate) struct Reader {
    catalog: Arc<Catalog>,
    disk: Box<dyn Disk>,
    limits: ReadLimits,
    /// One for each read that the queue can hold, if rows are read.
    sector_buffers: Vec<Buffer>,
    tasks: Slab<Task>,
    /// Tasks with reads still to start.
    starting: Vec<usize>,
    arrivals: u64,
    flying: Slab<Flight>,
    expert_bytes_flying: usize,
    ended: Vec<(Read, Result<()>)>,
}

struct Task {
    _stage: Span,
    work: Reading,
    arrival: u64,
    /// The plane of the rows, or the run of the expert, that is being asked for.
    part: usize,
    /// Rows or bytes of that part that have been asked for.
    started: usize,
    /// Reads in flight, and one more while the task is in `starting`.
    holds: usize,
    error: Option<Error>,
}

/// What a read in flight is for.
struct Flight {
    task: usize,
    offset: u64,
    part: usize,
    /// Rows or bytes of that part.
    range: Range<usize>,
}

impl Task {
    fn urgency(&self) -> Urgency {
        match &self.work {
            Reading::Rows(batch) => batch.job().priority.into(),
            Reading::Expert(load) => load.demand.urgency(),
        }
    }

    fn is_expert(&self) -> bool {
        matches!(self.work, Reading::Expert(_))
    }

    /// The next read and the rows or bytes that it covers, or `None` if no more are needed.
    fn next_run(&mut self, catalog: &Catalog, limits: &ReadLimits) -> Option<(Run, usize)> {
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

impl Reader {
    pub fn new(
        catalog: Arc<Catalog>,
        disk: Box<dyn Disk>,
        limits: ReadLimits,
        sector_buffers: Vec<Buffer>,
    ) -> Self {
        Self {
            catalog,
            disk,
            limits,
            sector_buffers,
            tasks: Slab::new(),
            starting: Vec::new(),
            arrivals: 0,
            flying: Slab::with_capacity(limits.depth),
            expert_bytes_flying: 0,
            ended: Vec::with_capacity(limits.depth),
        }
    }

    /// The task's next read, or `None` if it needs no more.
    fn next_read(&mut self, key: usize) -> Option<Read> {
        let (task, files) = (&mut self.tasks[key], &self.catalog.files);
        let (Run { file, offset, needed }, covered) = task.next_run(&self.catalog, &self.limits)?;
        let file = files.get(file);
        if let Err(change) = file.check_before_first_read() {
            task.error = Some(change);
            return None;
        }
        let buffer = match &mut task.work {
            Reading::Rows(_) => self.sector_buffers.pop().expect("every read in flight has a sector buffer"),
            Reading::Expert(load) => {
                self.expert_bytes_flying += needed;
                load.staging.split_to(needed.next_multiple_of(files.staging_unit()))
            }
        };
        let range = task.started..task.started + covered;
        (task.started, task.holds) = (range.end, task.holds + 1);
        let tag = self.flying.insert(Flight { task: key, offset, part: task.part, range });
        Some(Read::new(file.clone(), offset, needed, buffer, tag))
    }

    fn has_room_for(&self, task: &Task) -> bool {
        let ReadLimits { depth, expert_window, .. } = self.limits;
        let window = match task.urgency() {
            Urgency::Withdrawn => return true,
            Urgency::Hint if self.tasks.iter().any(|(_, other)| other.urgency() < Urgency::Hint) => {
                return false;
            }
            // A demand may arrive at any time, and finds these in its way.
            Urgency::Hint => expert_window.div_ceil(2),
            Urgency::Decode | Urgency::Prefill => expert_window,
        };
        self.flying.len() < depth && !(task.is_expert() && self.expert_bytes_flying >= window)
    }

    fn start_reads(&mut self, outbox: &dyn Outbox) -> bool {
        let (mut progressed, mut reads, mut bytes) = (false, 0, 0);
        // Another thread may change an urgency meanwhile, so each is looked at once.
        self.starting.sort_by_cached_key(|&key| {
            let task = &self.tasks[key];
            std::cmp::Reverse((task.urgency(), task.is_expert(), task.arrival))
        });
        while let Some(&key) = self.starting.last().filter(|&&key| self.has_room_for(&self.tasks[key])) {
            progressed = true;
            if let Some(read) = self.next_read(key) {
                (reads, bytes) = (reads + 1, bytes + read.len() as u64);
                self.disk.start(read);
            } else {
                self.starting.pop();
                self.release(key, outbox);
            }
        }
        if reads > 0 {
            self.catalog.counters.reads.fetch_add(reads, Relaxed);
            self.catalog.counters.bytes_read.fetch_add(bytes, Relaxed);
        }
        // With nothing in flight, only an urgency that changed since the sort can have held work back.
        progressed || (self.flying.is_empty() && !self.starting.is_empty())
    }

    fn land(&mut self, Read { buffer, tag, .. }: Read, outcome: Result<()>) -> usize {
        let flight = self.flying.remove(tag);
        let task = &mut self.tasks[flight.task];
        match &mut task.work {
            Reading::Rows(Batch { space, part }) => {
                let table = &self.catalog.checkpoint.tables()[part.table];
                let (row_bytes, staging) = (table.row_bytes(Dtype::Raw), space.staging.host_mut());
                for wanted in &space.wanted[flight.range] {
                    let mut row = &mut staging[wanted.staged as usize * row_bytes..][..row_bytes];
                    for (index, plane) in table.planes.iter().enumerate() {
                        let out = row.split_off_mut(..plane.bytes).expect("a row is its planes");
                        if index == flight.part {
                            let start = (plane.locate(wanted.row).1 - flight.offset) as usize;
                            out.copy_from_slice(&buffer.host()[start..][..plane.bytes]);
                        } else if let Some(resident) = self.catalog.resident.plane(part.table, index) {
                            out.copy_from_slice(
                                &resident[wanted.row as usize * plane.bytes..][..plane.bytes],
                            );
                        }
                    }
                }
                self.sector_buffers.push(buffer);
            }
            Reading::Expert(_) => self.expert_bytes_flying -= flight.range.len(),
        }
        task.error = task.error.take().or(outcome.err());
        flight.task
    }

    /// Drops one hold on a task, and passes the task on after the last.
    fn release(&mut self, key: usize, outbox: &dyn Outbox) {
        self.tasks[key].holds -= 1;
        if self.tasks[key].holds > 0 {
            return;
        }
        let Task { work, error, .. } = self.tasks.remove(key);
        match work {
            Reading::Rows(batch) => {
                if let Some(error) = error {
                    batch.job().fail(error);
                }
                if batch.job().is_abandoned() {
                    batch.retire(outbox)
                } else {
                    outbox.send(Message::Decoder(batch))
                }
            }
            Reading::Expert(mut load) => {
                assert!(load.staging.reclaim(), "every piece of the staging has come back");
                load.end(error.map_or(Ok(()), Err), outbox);
            }
        }
    }
}

impl Actor for Reader {
    type Input = Reading;

    fn receive(&mut self, work: Reading) {
        let parent = match &work {
            Reading::Rows(batch) => &batch.part.span,
            Reading::Expert(load) => &load.span,
        };
        let _stage = debug_span!(parent: parent, "read");
        self.arrivals += 1;
        let task = Task { _stage, work, arrival: self.arrivals, part: 0, started: 0, holds: 1, error: None };
        self.starting.push(self.tasks.insert(task));
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let mut progressed = self.start_reads(outbox);
        if !self.flying.is_empty() {
            self.disk.advance(&mut self.ended)?;
        }
        while let Some((read, outcome)) = self.ended.pop() {
            let task = self.land(read, outcome);
            self.release(task, outbox);
            progressed = true;
        }
        Ok(progressed)
    }

    fn waits_for(&self) -> Wait<'_> {
        if self.flying.is_empty() { Wait::Messages } else { Wait::Readable(self.disk.ready()) }
    }

    fn unwind(&mut self) -> Result<()> {
        self.disk.close()
    }
}
