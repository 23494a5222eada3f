//! Keeps the disk's queue full, decode first. Rows arrive in small sector buffers and are packed
//! into their batch; experts arrive straight in their staging.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;
use tracing::{Span, debug_span};

use super::{Actor, Backlog, Batch, Catalog, Message, Outbox, Wait, Work};
use crate::codec::Dtype;
use crate::error::{Error, Result};
use crate::io::plan::{MergeLimits, next_row_read};
use crate::io::{Disk, Read};
use crate::memory::Buffer;

pub(crate) struct Reader {
    catalog: Arc<Catalog>,
    disk: Box<dyn Disk>,
    depth: usize,
    limits: MergeLimits,
    expert_read: usize,
    /// One for each read that the queue can hold, if rows are served.
    sector_buffers: Vec<Buffer>,
    tasks: Slab<Task>,
    /// Tasks with reads still to start.
    starting: Backlog<usize>,
    flying: Slab<Flight>,
    ended: Vec<(Read, Result<()>)>,
}

struct Task {
    _stage: Span,
    work: Work,
    /// The next wanted row, or the next plane.
    cursor: usize,
    /// Bytes of that plane that have been asked for.
    started_bytes: usize,
    /// Reads in flight, and one more while the task is in `starting`.
    holds: usize,
    error: Option<Error>,
}

/// What a read in flight is for.
struct Flight {
    task: usize,
    offset: u64,
    rows: Range<usize>,
}

impl Reader {
    /// `expert_read` is a multiple of the files' staging unit.
    pub fn new(
        catalog: Arc<Catalog>,
        disk: Box<dyn Disk>,
        depth: usize,
        limits: MergeLimits,
        expert_read: usize,
        sector_buffers: Vec<Buffer>,
    ) -> Self {
        Self {
            catalog,
            disk,
            depth,
            limits,
            expert_read,
            sector_buffers,
            tasks: Slab::new(),
            starting: Backlog::new(),
            flying: Slab::with_capacity(depth),
            ended: Vec::with_capacity(depth),
        }
    }

    /// The task's next read, or `None` if it needs no more.
    fn next_read(&mut self, key: usize) -> Option<Read> {
        let Catalog { checkpoint, files, .. } = &*self.catalog;
        let task = self.tasks.get_mut(key).filter(|task| task.error.is_none())?;
        let first = task.cursor;
        let (file, offset, needed, buffer) = match &mut task.work {
            Work::Rows(Batch { space, part }) => {
                let wanted = Some(&space.wanted[first..])
                    .filter(|rest| !rest.is_empty() && !part.job.is_abandoned())?;
                let read = next_row_read(&checkpoint.tables()[part.table], wanted, files, self.limits);
                task.cursor += read.rows;
                let buffer = self.sector_buffers.pop().expect("every read in flight has a sector buffer");
                (read.file, read.offset, read.needed, buffer)
            }
            Work::Expert(load) => {
                let plane = load.reads.get(first)?;
                let offset = plane.offset + task.started_bytes as u64;
                let needed = self.expert_read.min(plane.needed - task.started_bytes);
                task.started_bytes += needed;
                if task.started_bytes == plane.needed {
                    (task.cursor, task.started_bytes) = (first + 1, 0);
                }
                (
                    plane.file,
                    offset,
                    needed,
                    load.staging.split_to(needed.next_multiple_of(files.staging_unit())),
                )
            }
        };
        task.holds += 1;
        let tag = self.flying.insert(Flight { task: key, offset, rows: first..task.cursor });
        Some(Read::new(files.get(file).clone(), offset, needed, buffer, tag))
    }

    fn start_reads(&mut self, outbox: &dyn Outbox) -> bool {
        let (mut progressed, mut reads, mut bytes) = (false, 0, 0);
        while self.flying.len() < self.depth {
            let Some(&mut key) = self.starting.front_mut() else { break };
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
        progressed
    }

    fn land(&mut self, Read { buffer, tag, .. }: Read, outcome: Result<()>) -> usize {
        let flight = self.flying.remove(tag);
        let task = &mut self.tasks[flight.task];
        if let Work::Rows(Batch { space, part }) = &mut task.work {
            let table = &self.catalog.checkpoint.tables()[part.table];
            let row_bytes = table.row_bytes(Dtype::Raw);
            for wanted in &space.wanted[flight.rows] {
                let start = (table.planes[0].locate(wanted.row).1 - flight.offset) as usize;
                let staged = &mut space.staging.host_mut()[wanted.staged as usize * row_bytes..][..row_bytes];
                staged.copy_from_slice(&buffer.host()[start..][..row_bytes]);
            }
            self.sector_buffers.push(buffer);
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
            Work::Rows(batch) => {
                if let Some(error) = error {
                    batch.job().fail(error);
                }
                if batch.job().is_abandoned() {
                    batch.retire(outbox)
                } else {
                    outbox.send(Message::Decoder(batch))
                }
            }
            Work::Expert(mut load) => {
                assert!(load.staging.reclaim(), "every piece of the staging has come back");
                match error {
                    Some(error) => load.end(Err(error), outbox),
                    None => outbox.send(Message::Uploader(Work::Expert(load))),
                }
            }
        }
    }
}

impl Actor for Reader {
    type Input = Work;

    fn receive(&mut self, work: Work) {
        let stage = debug_span!(parent: work.span(), "read");
        let priority = work.priority();
        let key = self.tasks.insert(Task {
            _stage: stage,
            work,
            cursor: 0,
            started_bytes: 0,
            holds: 1,
            error: None,
        });
        self.starting.push(priority, key);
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
