//! Keeps the disk's queue full, the most urgent work first. Rows arrive in small sector buffers and are
//! packed into their batch; experts arrive straight in their staging.

mod keep_alive;
mod task;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use keep_alive::KeepAlive;
use slab::Slab;
pub(crate) use task::Reading;
use task::{Task, pack_rows};

use super::{Actor, Catalog, DeduperMessage, Message, Outbox, Urgency, Wait};
use crate::config::Role;
use crate::error::Result;
use crate::io::plan::MergeLimits;
use crate::io::{Disk, Read};
use crate::memory::Buffer;

/// After a decode step's rows, another's are likely to come, and the disk serves its queue in order. So
/// for this many other reads the queue is kept short.
const COURTEOUS_READS: usize = 4096;
/// A short queue, which hints always keep to, is one part in this many of a full one.
const SHORT_QUEUE: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct ReadLimits {
    /// Reads in flight.
    pub depth: usize,
    pub merge: MergeLimits,
    /// The longest read of an expert, a multiple of the files' staging unit.
    pub expert_read: usize,
    /// Bytes of experts in a short queue.
    pub expert_window: usize,
}

pub(crate) struct Reader {
    catalog: Arc<Catalog>,
    disk: Box<dyn Disk>,
    limits: ReadLimits,
    /// One for each read that the queue can hold, if rows are read.
    sector_buffers: Vec<Buffer>,
    keep_alive: Option<KeepAlive>,
    tasks: Slab<Task>,
    /// Tasks with reads still to start, the most urgent last.
    starting: Vec<usize>,
    arrivals: u64,
    courteous_reads: usize,
    /// `None` is the read that keeps the drive awake.
    flying: Slab<Option<Flight>>,
    expert_bytes_flying: usize,
    ended: Vec<(Read, Result<()>)>,
}

/// What a read in flight is for.
struct Flight {
    task: usize,
    offset: u64,
    part: usize,
    /// Rows or bytes of that part.
    range: Range<usize>,
}

enum Next {
    Read(Read),
    /// Its file must wait for a descriptor.
    Later,
    Done,
}

impl Reader {
    pub fn new(
        catalog: Arc<Catalog>,
        disk: Box<dyn Disk>,
        limits: ReadLimits,
        sector_buffers: Vec<Buffer>,
        keep_alive: Option<KeepAlive>,
    ) -> Self {
        Self {
            catalog,
            disk,
            limits,
            sector_buffers,
            keep_alive,
            tasks: Slab::new(),
            starting: Vec::new(),
            arrivals: 0,
            courteous_reads: 0,
            flying: Slab::with_capacity(limits.depth),
            expert_bytes_flying: 0,
            ended: Vec::with_capacity(limits.depth),
        }
    }

    fn next_read(&mut self, key: usize) -> Next {
        let (task, files) = (&mut self.tasks[key], &self.catalog.files);
        task.clock().start();
        let Some((run, covered)) = task.next_run(&self.catalog, &self.limits) else { return Next::Done };
        let file = match files.open_for_read(run.file, self.flying.is_empty()) {
            Ok(Some(file)) => file,
            Ok(None) => return Next::Later,
            Err(error) => {
                task.error = Some(error);
                return Next::Done;
            }
        };
        let buffer = match &mut task.work {
            Reading::Rows(_) => self.sector_buffers.pop().expect("every read in flight has a sector buffer"),
            Reading::Expert(load) => {
                self.expert_bytes_flying += run.needed;
                load.staging.split_to(run.needed.next_multiple_of(files.staging_unit()))
            }
        };
        self.courteous_reads = match task.urgency() {
            Urgency::Decode if !task.is_expert() => COURTEOUS_READS,
            _ => self.courteous_reads.saturating_sub(1),
        };
        let range = task.started..task.started + covered;
        (task.started, task.holds) = (range.end, task.holds + 1);
        let tag = self.flying.insert(Some(Flight { task: key, offset: run.offset, part: task.part, range }));
        Next::Read(Read::new(file, run.offset, run.needed, buffer, tag))
    }

    fn has_room_for(&self, task: &Task) -> bool {
        let ReadLimits { depth, expert_window, .. } = self.limits;
        let (depth, window) = match task.urgency() {
            Urgency::Withdrawn => return true,
            Urgency::Hint if self.tasks.iter().any(|(_, other)| other.urgency() < Urgency::Hint) => {
                return false;
            }
            // A demand may arrive at any time, and finds these in its way.
            Urgency::Hint => (depth.div_ceil(SHORT_QUEUE), expert_window.div_ceil(2)),
            Urgency::Prefill if self.courteous_reads > 0 => (depth.div_ceil(SHORT_QUEUE), expert_window),
            Urgency::Decode if self.courteous_reads > 0 => (depth, expert_window),
            Urgency::Decode | Urgency::Prefill => (depth, expert_window * SHORT_QUEUE),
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
            match self.next_read(key) {
                Next::Read(read) => {
                    (reads, bytes) = (reads + 1, bytes + read.len() as u64);
                    self.disk.start(read);
                }
                Next::Later => break,
                Next::Done => {
                    self.starting.pop();
                    self.release(key, outbox);
                }
            }
            progressed = true;
        }
        if reads > 0 {
            self.catalog.counters.reads.fetch_add(reads, Relaxed);
            self.catalog.counters.bytes_read.fetch_add(bytes, Relaxed);
            self.keep_alive.iter_mut().for_each(KeepAlive::note_demand);
        }
        // With nothing in flight, only an urgency that changed since the sort can have held work back.
        progressed || (self.flying.is_empty() && !self.starting.is_empty())
    }

    fn keep_drive_awake(&mut self) {
        if let Some(keep_alive) = self.keep_alive.as_mut().filter(|_| self.flying.is_empty())
            && let Some(read) = keep_alive.next_read(&self.catalog.files, self.flying.vacant_key())
        {
            self.flying.insert(None);
            self.catalog.counters.keep_alive_reads.fetch_add(1, Relaxed);
            self.disk.start(read);
        }
    }

    /// Returns the task that the read was for.
    fn land(&mut self, Read { buffer, tag, .. }: Read, outcome: Result<()>) -> Option<usize> {
        let Some(flight) = self.flying.remove(tag) else {
            self.keep_alive.as_mut()?.land(buffer);
            return None;
        };
        let task = &mut self.tasks[flight.task];
        match &mut task.work {
            Reading::Rows(batch) => {
                pack_rows(batch, &self.catalog, (flight.part, flight.range), (buffer.host(), flight.offset));
                self.sector_buffers.push(buffer);
            }
            Reading::Expert(_) => self.expert_bytes_flying -= flight.range.len(),
        }
        task.error = task.error.take().or(outcome.err());
        Some(flight.task)
    }

    /// Drops one hold on a task, and passes the task on after the last.
    fn release(&mut self, key: usize, outbox: &dyn Outbox) {
        self.tasks[key].holds -= 1;
        if self.tasks[key].holds > 0 {
            return;
        }
        self.tasks[key].clock().stop(Role::Reader, &self.catalog.profiler);
        let Task { work, error, .. } = self.tasks.remove(key);
        match work {
            Reading::Rows(batch) => {
                if let Some(error) = error {
                    batch.job().fail(error);
                }
                outbox.send(Message::Deduper(DeduperMessage::Read(batch)));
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
        self.arrivals += 1;
        self.starting.push(self.tasks.insert(Task::new(work, self.arrivals)));
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let mut progressed = !self.starting.is_empty() && self.start_reads(outbox);
        self.keep_drive_awake();
        if !self.flying.is_empty() {
            self.disk.advance(&mut self.ended)?;
        }
        while let Some((read, outcome)) = self.ended.pop() {
            if let Some(task) = self.land(read, outcome) {
                self.release(task, outbox);
            }
            progressed = true;
        }
        Ok(progressed)
    }

    fn waits_for(&self) -> Wait<'_> {
        if !self.flying.is_empty() {
            return Wait::Readable(self.disk.ready());
        }
        self.keep_alive.as_ref().and_then(KeepAlive::due).map_or(Wait::Messages, Wait::Until)
    }

    fn unwind(&mut self) -> Result<()> {
        self.disk.close()
    }
}
