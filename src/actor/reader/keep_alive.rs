//! Keeps drives from falling asleep between decode steps, with a small read now and then.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::hash::constants::split_mix;
use crate::io::plan::Run;
use crate::io::{Files, Read};
use crate::memory::Buffer;
use crate::time::Clock;

/// An engine that has read nothing for this long is idle, and lets the drives sleep.
const IDLE_AFTER: Duration = Duration::from_secs(30);

pub(crate) struct KeepAlive {
    /// The time between two reads. They go to the drives in turn.
    interval: Duration,
    /// A file on each drive.
    drives: Vec<usize>,
    /// `None` while a read has it.
    buffer: Option<Buffer>,
    reads: u64,
    /// The last read for a request or a hint.
    last_real_read: Option<Instant>,
    /// The last read of any kind.
    last_read: Instant,
    clock: Arc<dyn Clock>,
}

impl KeepAlive {
    /// Each drive gets a read every `interval`. `buffer` holds a sector of any of them.
    pub fn new(interval: Duration, drives: Vec<usize>, buffer: Buffer, clock: Arc<dyn Clock>) -> Self {
        Self {
            interval: interval / drives.len().max(1) as u32,
            drives,
            buffer: Some(buffer),
            reads: 0,
            last_real_read: None,
            last_read: clock.now(),
            clock,
        }
    }

    pub(super) fn note_real_read(&mut self) {
        self.last_read = self.clock.now();
        self.last_real_read = Some(self.last_read);
    }

    /// When the next read should start, if there is to be one.
    pub(super) fn due(&self) -> Option<Instant> {
        let idle_at = self.last_real_read? + IDLE_AFTER;
        let due = self.last_read + self.interval;
        (self.buffer.is_some() && due < idle_at).then_some(due)
    }

    /// The next read, if it is due. It is of a different sector each time, so that no cache can answer it.
    pub(super) fn next_read(&mut self, files: &Files, tag: usize) -> Option<Read> {
        let due = self.due()?;
        let now = self.clock.now();
        if now < due {
            return None;
        }
        self.last_read = now;
        self.reads += 1;
        let file = Some(self.drives[self.reads as usize % self.drives.len()])
            .filter(|&file| files.is_in_use(file))?;
        let size = files.source(file).size();
        let run = Run::covering(file, split_mix(0, self.reads) % size, 1, files);
        let file = files.open_now(file).ok()?;
        Some(Read::new(file, run.offset, run.needed, self.buffer.take()?, tag))
    }

    /// Takes the buffer back. Whether the read worked does not matter.
    pub(super) fn complete(&mut self, buffer: Buffer) {
        self.buffer = Some(buffer);
    }
}
