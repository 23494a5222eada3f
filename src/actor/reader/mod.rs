//! Keeps each drive's queue full, the most urgent work first. Rows arrive in small sector buffers and are
//! packed into their batch; experts arrive straight in their slot or staging.
//!
//! A drive serves its queue first come, first served, so whatever is in flight delays a decode step's rows.
//! The reader therefore throttles other work, by keeping the queue short, when such rows are likely to come.
//!
//! A file that has mirrors is read from whichever copy is soonest. If a copy fails, or has changed by the check that
//! follows its reads, it is dropped and those reads are made again from the others.

mod drives;
mod keep_alive;
mod task;

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use drives::{Drive, Drives, Work};
pub(crate) use keep_alive::KeepAlive;
use slab::Slab;
pub(crate) use task::ReaderMessage;
use task::{Piece, RECORDS, Stretch, Task, pack_records, pack_rows};

use super::{Actor, DeduperMessage, Message, Outbox, SharedState, Urgency, Wait};
use crate::config::Role;
use crate::error::Result;
use crate::io::plan::MergeLimits;
use crate::io::{Disk, DriveSet, Read};
use crate::memory::Buffer;
use crate::time::Clock;

/// After a decode step's rows, another step's are likely to come. So this many other reads are throttled.
const THROTTLED_READS: usize = 4096;
/// A full queue is this many times as long as a throttled one.
const THROTTLE_FACTOR: usize = 4;

/// Each drive has these to itself.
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
    /// One for each read that the queues can hold, if rows are read.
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
    drives: Drives,
    ended: Vec<(Read, Result<()>)>,
}

/// What a read in flight is for.
enum Purpose {
    /// `copy` is the index of the file that is read.
    Task {
        key: usize,
        piece: Piece,
        copy: usize,
    },
    KeepAlive,
}

enum NextRead {
    /// It has been started, or its file could not be opened.
    Done,
    /// It is for this drive, which has no room.
    NeedsRoom(usize),
    /// Its file must wait for a descriptor.
    NeedsDescriptor,
}

/// How much a drive may have in flight for a task to start another read there.
#[derive(Clone, Copy)]
struct Room {
    reads: usize,
    expert_bytes: usize,
}

impl Room {
    fn is_left_on(self, drive: &Drive) -> bool {
        drive.reads < self.reads && drive.expert_bytes() < self.expert_bytes
    }
}

/// One pass over the tasks that have reads to start.
#[derive(Default)]
struct Pass {
    /// The drives that a task is waiting for. Less urgent tasks must not pass it there.
    awaited: DriveSet,
    reads: u64,
    bytes: u64,
    mirror_bytes: u64,
    progressed: bool,
}

impl Reader {
    pub fn new(
        shared: Arc<SharedState>,
        disk: Box<dyn Disk>,
        limits: ReadLimits,
        sector_buffers: Vec<Buffer>,
        keep_alive: Option<KeepAlive>,
        clock: Arc<dyn Clock>,
    ) -> Self {
        let most_reads = limits.depth * shared.files.drives();
        Self {
            drives: Drives::new(&shared.files, clock),
            shared,
            disk,
            limits,
            sector_buffers,
            keep_alive,
            tasks: Slab::new(),
            starting: Vec::new(),
            arrivals: 0,
            throttled_reads_left: 0,
            in_flight: Slab::with_capacity(most_reads),
            ended: Vec::with_capacity(most_reads),
        }
    }

    /// Tries to start the next read of one of a task's stretches, unless it is for a drive that is `closed` to it.
    fn next_read(&mut self, key: usize, stretch: usize, closed: DriveSet, pass: &mut Pass) -> NextRead {
        let task = &mut self.tasks[key];
        let files = &self.shared.files;
        let (run, piece) = task.plan_read(stretch, &self.shared, &self.limits);
        let work = task.work_of(&piece);
        let copy = self.drives.choose(files, run.file, work);
        let drive = files.get(copy).drive;
        if closed & 1 << drive != 0 {
            return NextRead::NeedsRoom(drive);
        }
        self.shared.profiler.start(task.timer());
        // With nothing in flight, no descriptor would ever become free.
        let opened = if self.in_flight.is_empty() {
            files.open_now(copy).map(Some)
        } else {
            files.open_within_budget(copy)
        };
        let file = match opened {
            Ok(Some(file)) => file,
            Ok(None) => return NextRead::NeedsDescriptor,
            Err(error) => {
                // A change to the checkpoint's own file is an error, whatever mirrors it has.
                let check = || self.shared.change_check.run(files, [run.file]);
                task.error = files.drop_copy(copy, error).and_then(|()| check()).err();
                return NextRead::Done;
            }
        };
        let memory = task.begin_read(stretch, &piece, copy);
        let buffer = memory.or_else(|| self.sector_buffers.pop()).expect("every read in flight has a buffer");
        self.throttled_reads_left = match task.urgency() {
            urgency if urgency.is_decode() && !task.is_expert() => THROTTLED_READS,
            _ => self.throttled_reads_left.saturating_sub(1),
        };
        if let Some(cache) = &self.shared.disk_cache
            && task.urgency().is_decode()
        {
            cache.counters.decode_reads.fetch_add(1, Relaxed);
        }
        self.drives.begin(drive, work, files.copies_in_use(run.file).map(|other| files.get(other).drive));
        let tag = self.in_flight.insert(Purpose::Task { key, piece, copy });
        let read = Read::new(file, run.offset, run.needed, buffer, tag);
        pass.reads += 1;
        pass.bytes += read.len() as u64;
        pass.mirror_bytes += if copy == run.file { 0 } else { read.len() as u64 };
        self.disk.start(read);
        NextRead::Done
    }

    /// `None` if the task must wait for others to end.
    fn room_for(&self, task: &Task) -> Option<Room> {
        let ReadLimits { depth, expert_window, .. } = self.limits;
        let is_throttled = self.throttled_reads_left > 0;
        let (reads, expert_bytes) = match task.urgency() {
            Urgency::Hint if self.tasks.iter().any(|(_, other)| other.urgency() < Urgency::Hint) => {
                return None;
            }
            // Hints are always throttled, because a request may arrive at any time.
            Urgency::Hint => (depth.div_ceil(THROTTLE_FACTOR), expert_window.div_ceil(2)),
            Urgency::Prefill if is_throttled => (depth.div_ceil(THROTTLE_FACTOR), expert_window),
            Urgency::Decode if is_throttled => (depth, expert_window),
            Urgency::Withdrawn | Urgency::Decode | Urgency::LargeDecode | Urgency::Prefill => {
                (depth, expert_window * THROTTLE_FACTOR)
            }
        };
        Some(Room { reads, expert_bytes: if task.is_expert() { expert_bytes } else { usize::MAX } })
    }

    /// Starts as many of a task's reads as there is room for. It says whether less urgent tasks may start theirs.
    fn start_task(&mut self, key: usize, pass: &mut Pass) -> bool {
        // So many of its first stretches wait for their drives.
        let mut waiting = 0;
        loop {
            let task = &mut self.tasks[key];
            task.stop_if_unwanted();
            let Some(stretch) = task.unread.len().checked_sub(waiting + 1) else { break };
            let drives = task.unread[stretch].drives;
            let Some(room) = self.room_for(&self.tasks[key]) else { return false };
            let all = self.drives.all().iter().enumerate();
            let full =
                all.fold(0, |full, (number, drive)| full | DriveSet::from(!room.is_left_on(drive)) << number);
            let closed = pass.awaited | full;
            if drives & !closed == 0 {
                pass.awaited |= drives;
                waiting += 1;
                continue;
            }
            match self.next_read(key, stretch, closed, pass) {
                NextRead::Done => pass.progressed = true,
                NextRead::NeedsDescriptor => return false,
                NextRead::NeedsRoom(drive) => {
                    pass.awaited |= 1 << drive;
                    waiting += 1;
                }
            }
        }
        (pass.awaited.count_ones() as usize) < self.drives.all().len()
    }

    /// Says whether it did anything.
    fn start_reads(&mut self, outbox: &dyn Outbox) -> bool {
        // The keys are cached because another thread may raise an urgency during the sort.
        self.starting.sort_by_cached_key(|&key| {
            let task = &self.tasks[key];
            Reverse((task.urgency(), task.is_expert(), task.arrival))
        });
        self.drives.note_time();
        let mut pass = Pass::default();
        for position in (0..self.starting.len()).rev() {
            let key = self.starting[position];
            let may_go_on = self.start_task(key, &mut pass);
            if self.tasks[key].unread.is_empty() {
                self.starting.remove(position);
                self.tasks[key].is_starting = false;
                self.pass_on_if_finished(key, outbox);
                pass.progressed = true;
            }
            if !may_go_on {
                break;
            }
        }
        let Pass { reads, bytes, mirror_bytes, progressed, .. } = pass;
        self.shared.counters.reads.add(reads);
        self.shared.counters.bytes_read.add(bytes);
        self.shared.counters.mirror_bytes_read.add(mirror_bytes);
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
            self.drives.note_time();
            self.drives.begin(read.drive(), Work::Sectors, std::iter::empty());
            self.shared.counters.keep_alive_reads.add(1);
            self.disk.start(read);
        }
    }

    /// Puts a read's bytes where they belong. It returns the key of the task that the read was for.
    fn complete(&mut self, read: Read, outcome: Result<()>) -> Option<usize> {
        let SharedState { files, counters, change_check, .. } = &*self.shared;
        let drive = read.drive();
        let Read { buffer, tag, retries, .. } = read;
        counters.read_retries.add(retries.into());
        counters.read_errors.add(outcome.is_err().into());
        let Purpose::Task { key, piece, copy } = self.in_flight.remove(tag) else {
            self.drives.end(drive, Work::Sectors);
            self.keep_alive.as_mut()?.complete(buffer);
            return None;
        };
        let task = &mut self.tasks[key];
        self.drives.end(drive, task.work_of(&piece));
        let memory = match &mut task.work {
            ReaderMessage::Rows(batch) if piece.segment == RECORDS => {
                pack_records(batch, &self.shared, piece, outcome.is_ok().then(|| buffer.host()));
                self.sector_buffers.push(buffer);
                task.end_read(copy, None);
                // The table has what the disk cache fails to give.
                return Some(key);
            }
            ReaderMessage::Rows(batch) => {
                pack_rows(batch, &self.shared, &piece, buffer.host());
                self.sector_buffers.push(buffer);
                None
            }
            ReaderMessage::Expert(_) => Some(buffer),
        };
        let mut arrived = files.has_mirrors(piece.file).then(|| Stretch::of_piece(piece, memory, files));
        if let Err(cause) = outcome {
            match files.drop_copy(copy, cause) {
                Ok(()) => task.unread.extend(arrived.take()),
                Err(error) => drop(task.error.get_or_insert(error)),
            }
        }
        // A write moves a file's times before it changes any byte, so this finds any that the reads have met.
        if let Some(unchecked) = task.end_read(copy, arrived) {
            match change_check.check(files, copy) {
                Ok(true) => {}
                Ok(false) => task.unread.extend(unchecked),
                Err(error) => drop(task.error.get_or_insert(error)),
            }
        }
        if !task.unread.is_empty() && !task.is_starting {
            task.is_starting = true;
            self.starting.push(key);
        }
        Some(key)
    }

    fn pass_on_if_finished(&mut self, key: usize, outbox: &dyn Outbox) {
        if !self.tasks[key].is_finished() {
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
        let key = self.tasks.insert(Task::new(work, self.arrivals, &self.shared));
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
        if !self.ended.is_empty() {
            self.drives.note_time();
        }
        while let Some((read, outcome)) = self.ended.pop() {
            if let Some(key) = self.complete(read, outcome) {
                self.pass_on_if_finished(key, outbox);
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
