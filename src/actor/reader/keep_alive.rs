//! Keeps drives from falling asleep between decode steps, with a small read now and then.

use std::time::{Duration, Instant};

use crate::hash::constants::split_mix;
use crate::io::plan::Run;
use crate::io::{Files, Read};
use crate::memory::Buffer;

/// An engine that has read nothing for this long is idle, and lets the drives sleep.
const IN_USE_FOR: Duration = Duration::from_secs(30);

pub(crate) struct KeepAlive {
    /// Between two reads, which go to the drives in turn.
    interval: Duration,
    /// A file on each drive, with its size.
    drives: Vec<(usize, u64)>,
    /// `None` while a read has it.
    buffer: Option<Buffer>,
    reads: u64,
    last_demand: Option<Instant>,
    last_read: Instant,
}

impl KeepAlive {
    /// `buffer` holds a sector of any of the drives.
    pub fn new(interval: Duration, drives: Vec<(usize, u64)>, buffer: Buffer) -> Self {
        let interval = interval / drives.len().max(1) as u32;
        Self {
            interval,
            drives,
            buffer: Some(buffer),
            reads: 0,
            last_demand: None,
            last_read: Instant::now(),
        }
    }

    pub(super) fn note_demand(&mut self) {
        self.last_read = Instant::now();
        self.last_demand = Some(self.last_read);
    }

    pub(super) fn due(&self) -> Option<Instant> {
        let due = self.last_read + self.interval;
        (self.buffer.is_some() && due < self.last_demand? + IN_USE_FOR).then_some(due)
    }

    /// A read of a different sector each time, which no cache on the way can answer.
    pub(super) fn next_read(&mut self, files: &Files, tag: usize) -> Option<Read> {
        self.last_read = Some(Instant::now()).filter(|&now| self.due().is_some_and(|due| due <= now))?;
        self.reads += 1;
        let (file, size) = self.drives[self.reads as usize % self.drives.len()];
        let run = Run::covering(file, split_mix(0, self.reads) % size, 1, files);
        let file = files.open_for_read(file, true).ok()??;
        Some(Read::new(file, run.offset, run.needed, self.buffer.take()?, tag))
    }

    /// Whether the read worked does not matter.
    pub(super) fn land(&mut self, buffer: Buffer) {
        self.buffer = Some(buffer);
    }
}
