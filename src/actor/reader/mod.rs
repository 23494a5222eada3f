//! Keeps the disk's queue full, the most urgent work first. Rows arrive in small sector buffers and are
//! packed into their batch; experts arrive straight in their slot or staging.
//!
//! The disk serves its queue first come, first served, so whatever is in flight delays a decode step's rows.
//! The reader therefore throttles other work, by keeping the queue short, when such rows are likely to come.

mod keep_alive;
mod task;

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use keep_alive::KeepAlive;
use slab::Slab;
pub(crate) use task::ReaderMessage;
use task::{Piece, RECORDS, Task, pack_records, pack_rows};

use super::{Actor, DeduperMessage, Message, Outbox, SharedState, Urgency, Wait};
use crate::config::Role;
use crate::error::Result;
use crate::io::plan::MergeLimits;
use crate::io::{Disk, Files, Read};
use crate::memory::Buffer;

/// After a decode step's rows, another step's are likely to come. So this many other reads are throttled.
const THROTTLED_READS: usize = 4096;
/// A full queue is this many times as long as a throttled one.
const THROTTLE_FACTOR: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct ReadLimits {
    /// The most reads in flight.
    pub depth: usize,
    pub merge: MergeLimits,
    /// The longest read of an expert, a multiple of the files' staging unit.
    pub expert_read: usize,
    /// The bytes of experts in flight, while they are throttled.
    pub expert_window: usize,
}

pub(crate) struct Reader {
    shared: Arc<SharedState>,
    disk: Box<dyn Disk>,
    limits: ReadLimits,
    /// One for each read that the queue can hold, if rows are read.
    sector_buffers: Vec<Buffer>,
    keep_alive: Option<KeepAlive>,
    tasks: Slab<Task>,
    /// The keys of the tasks with reads still to start, the most urgent last.
    starting: Vec<usize>,
    /// How many tasks have arrived.
    arrivals: u64,
    throttled_reads_left: usize,
    /// A read's tag is its key here.
    in_flight: Slab<Purpose>,
    expert_bytes_in_flight: usize,
    ended: Vec<(Read, Result<()>)>,
}

/// What a read in flight is for.
enum Purpose {
    Task { key: usize, piece: Piece },
    KeepAlive,
}

enum NextRead {
    Ready(Read),
    /// Its file must wait for a descriptor.
    Later,
    /// The task needs no more.
    None,
}

impl Reader {
    pub fn new(
        shared: Arc<SharedState>,
        disk: Box<dyn Disk>,
        limits: ReadLimits,
        sector_buffers: Vec<Buffer>,
        keep_alive: Option<KeepAlive>,
    ) -> Self {
        Self {
            shared,
            disk,
            limits,
            sector_buffers,
            keep_alive,
            tasks: Slab::new(),
            starting: Vec::new(),
            arrivals: 0,
            throttled_reads_left: 0,
            in_flight: Slab::with_capacity(limits.depth),
            expert_bytes_in_flight: 0,
            ended: Vec::with_capacity(limits.depth),
        }
    }

    fn next_read(&mut self, key: usize) -> NextRead {
        let task = &mut self.tasks[key];
        let files = &self.shared.files;
        self.shared.profiler.start(task.timer());
        let Some((run, piece)) = task.plan_read(&self.shared, &self.limits) else { return NextRead::None };
        // With nothing in flight, no descriptor would ever become free.
        let opened = if self.in_flight.is_empty() {
            files.open_now(run.file).map(Some)
        } else {
            files.open_within_budget(run.file)
        };
        let file = match opened {
            Ok(Some(file)) => file,
            Ok(None) => return NextRead::Later,
            Err(error) => {
                task.error = Some(error);
                return NextRead::None;
            }
        };
        let buffer = match &mut task.work {
            ReaderMessage::Rows(_) => {
                self.sector_buffers.pop().expect("every read in flight has a sector buffer")
            }
            ReaderMessage::Expert(load) => {
                self.expert_bytes_in_flight += run.needed;
                load.split_for_read(piece.segment, run.needed, files.staging_unit())
            }
        };
        self.throttled_reads_left = match task.urgency() {
            urgency if urgency.is_decode() && !task.is_expert() => THROTTLED_READS,
            _ => self.throttled_reads_left.saturating_sub(1),
        };
        if let Some(cache) = &self.shared.disk_cache
            && task.urgency().is_decode()
        {
            cache.counters.decode_reads.fetch_add(1, Relaxed);
        }
        task.begin_read(&piece);
        let tag = self.in_flight.insert(Purpose::Task { key, piece });
        NextRead::Ready(Read::new(file, run.offset, run.needed, buffer, tag))
    }

    fn has_room_for(&self, task: &Task) -> bool {
        let ReadLimits { depth, expert_window, .. } = self.limits;
        let is_throttled = self.throttled_reads_left > 0;
        let (max_reads, max_expert_bytes) = match task.urgency() {
            Urgency::Withdrawn => return true,
            Urgency::Hint if self.tasks.iter().any(|(_, other)| other.urgency() < Urgency::Hint) => {
                return false;
            }
            // Hints are always throttled, because a request may arrive at any time.
            Urgency::Hint => (depth.div_ceil(THROTTLE_FACTOR), expert_window.div_ceil(2)),
            Urgency::Prefill if is_throttled => (depth.div_ceil(THROTTLE_FACTOR), expert_window),
            Urgency::Decode if is_throttled => (depth, expert_window),
            Urgency::Decode | Urgency::LargeDecode | Urgency::Prefill => {
                (depth, expert_window * THROTTLE_FACTOR)
            }
        };
        self.in_flight.len() < max_reads
            && (!task.is_expert() || self.expert_bytes_in_flight < max_expert_bytes)
    }

    /// Says whether it did anything.
    fn start_reads(&mut self, outbox: &dyn Outbox) -> bool {
        // The keys are cached because another thread may raise an urgency during the sort.
        self.starting.sort_by_cached_key(|&key| {
            let task = &self.tasks[key];
            Reverse((task.urgency(), task.is_expert(), task.arrival))
        });
        let mut progressed = false;
        let mut reads = 0;
        let mut bytes = 0;
        while let Some(&key) = self.starting.last()
            && self.has_room_for(&self.tasks[key])
        {
            match self.next_read(key) {
                NextRead::Ready(read) => {
                    reads += 1;
                    bytes += read.len() as u64;
                    self.disk.start(read);
                }
                NextRead::Later => break,
                NextRead::None => {
                    self.starting.pop();
                    self.release(key, outbox);
                }
            }
            progressed = true;
        }
        self.shared.counters.reads.add(reads);
        self.shared.counters.bytes_read.add(bytes);
        if reads > 0
            && let Some(keep_alive) = &mut self.keep_alive
        {
            keep_alive.note_real_read();
        }
        // An urgency that rose after the sort can hold work back although nothing is in flight. No read's end
        // would wake this thread then, so it asks for another step.
        let is_stalled = self.in_flight.is_empty() && !self.starting.is_empty();
        progressed || is_stalled
    }

    fn keep_drives_awake(&mut self) {
        if self.in_flight.is_empty()
            && let Some(keep_alive) = &mut self.keep_alive
            && let Some(read) = keep_alive.next_read(&self.shared.files, self.in_flight.vacant_key())
        {
            self.in_flight.insert(Purpose::KeepAlive);
            self.shared.counters.keep_alive_reads.add(1);
            self.disk.start(read);
        }
    }

    /// Puts a read's bytes where they belong. It returns the key of the task that the read was for.
    fn complete(
        &mut self,
        Read { buffer, tag, retries, .. }: Read,
        mut outcome: Result<()>,
    ) -> Option<usize> {
        self.shared.counters.read_retries.add(retries.into());
        self.shared.counters.read_errors.add(outcome.is_err().into());
        let Purpose::Task { key, piece } = self.in_flight.remove(tag) else {
            self.keep_alive.as_mut()?.complete(buffer);
            return None;
        };
        let task = &mut self.tasks[key];
        // A write moves a file's times before it changes any byte, so this finds any that the reads have met.
        if task.end_read(&piece) && piece.file != Files::DISK_CACHE {
            outcome = outcome.and(self.shared.change_check.run(&self.shared.files, [piece.file]));
        }
        match &mut task.work {
            ReaderMessage::Rows(batch) if piece.segment == RECORDS => {
                pack_records(batch, &self.shared, piece, outcome.is_ok().then(|| buffer.host()));
                self.sector_buffers.push(buffer);
                // The table has what the disk cache fails to give.
                return Some(key);
            }
            ReaderMessage::Rows(batch) => {
                pack_rows(batch, &self.shared, piece, buffer.host());
                self.sector_buffers.push(buffer);
            }
            ReaderMessage::Expert(_) => self.expert_bytes_in_flight -= piece.range.len(),
        }
        if let Err(error) = outcome {
            task.error.get_or_insert(error);
        }
        Some(key)
    }

    /// Drops one reference to a task, and passes the task on after the last.
    fn release(&mut self, key: usize, outbox: &dyn Outbox) {
        self.tasks[key].references -= 1;
        if self.tasks[key].references > 0 {
            return;
        }
        let mut task = self.tasks.remove(key);
        self.shared.profiler.stop(task.timer(), Role::Reader);
        self.shared.counters.useful_bytes.add(task.useful_bytes(&self.shared));
        let (work, error) = task.end();
        match work {
            ReaderMessage::Rows(batch) => {
                if let Some(error) = error {
                    batch.job().fail(error);
                }
                outbox.send(Message::Deduper(DeduperMessage::Read(batch)));
            }
            ReaderMessage::Expert(mut load) => {
                let is_whole = load.buffers.iter_mut().all(Buffer::reclaim);
                assert!(is_whole, "every piece of the load's memory has come back");
                load.end(error.map_or(Ok(()), Err), outbox);
            }
        }
    }
}

impl Actor for Reader {
    type Input = ReaderMessage;

    fn receive(&mut self, work: ReaderMessage) {
        self.arrivals += 1;
        let key = self.tasks.insert(Task::new(work, self.arrivals));
        self.starting.push(key);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let mut progressed = false;
        if !self.starting.is_empty() {
            progressed = self.start_reads(outbox);
        }
        self.keep_drives_awake();
        if !self.in_flight.is_empty() {
            self.disk.advance(&mut self.ended)?;
        }
        while let Some((read, outcome)) = self.ended.pop() {
            if let Some(key) = self.complete(read, outcome) {
                self.release(key, outbox);
            }
            progressed = true;
        }
        Ok(progressed)
    }

    fn waits_for(&self) -> Wait<'_> {
        if !self.in_flight.is_empty() {
            return Wait::Disk(self.disk.ready());
        }
        self.keep_alive.as_ref().and_then(KeepAlive::due).map_or(Wait::Messages, Wait::Until)
    }

    fn unwind(&mut self) -> Result<()> {
        self.disk.close()
    }
}
