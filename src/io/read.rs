//! One read, through all the attempts that it takes.

use std::fs::File;
use std::io;
use std::time::Duration;

use super::file::OpenFile;
use crate::error::{Result, error};
use crate::memory::Buffer;
use crate::sys::errno::{is_interrupted, is_retryable};
use crate::sys::file::read_at;

/// How often a read is issued again after an error that may pass.
const MAX_RETRIES: u32 = 32;
/// How long a thread that runs a read waits before it does that.
const RETRY_DELAY: Duration = Duration::from_millis(1);

/// One aligned read into the start of a buffer.
pub(crate) struct Read {
    file: OpenFile,
    offset: u64,
    /// The bytes that must arrive. The padding after them may lie past the end of the file.
    needed: usize,
    arrived: usize,
    /// A direct read that is refused is tried through the page cache, but only once.
    has_fallen_back: bool,
    /// How often it has been issued again after an error that may pass.
    pub retries: u32,
    pub buffer: Buffer,
    /// The caller's name for this read.
    pub tag: usize,
}

/// What to ask of the kernel next.
pub(crate) struct Attempt<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub out: &'a mut [u8],
    pub is_retry: bool,
}

impl Read {
    pub fn new(file: OpenFile, offset: u64, needed: usize, buffer: Buffer, tag: usize) -> Self {
        Self { file, offset, needed, arrived: 0, has_fallen_back: false, retries: 0, buffer, tag }
    }

    pub fn drive(&self) -> usize {
        self.file.data.drive
    }

    /// The bytes asked of the kernel, with their padding.
    pub fn len(&self) -> usize {
        self.needed.next_multiple_of(self.file.data.alignment)
    }

    /// After a short read, direct I/O can only go on from a sector's start.
    fn resume_at(&self) -> usize {
        self.arrived - self.arrived % self.file.data.alignment
    }

    pub fn next_attempt(&mut self) -> Attempt<'_> {
        let rest = self.resume_at()..self.len();
        Attempt {
            file: &self.file.descriptor.file,
            offset: self.offset + rest.start as u64,
            out: &mut self.buffer.host_mut()[rest],
            is_retry: self.retries > 0,
        }
    }

    /// Takes an attempt's result. It returns the read's outcome, or `None` if another attempt is needed.
    pub fn record(&mut self, result: io::Result<usize>) -> Option<Result<()>> {
        let path = &self.file.data.path;
        let reached = match result {
            Ok(count) => self.resume_at() + count,
            Err(cause) if is_interrupted(&cause) => return None,
            Err(cause) if is_retryable(&cause) && self.retries < MAX_RETRIES => {
                self.retries += 1;
                return None;
            }
            Err(cause) => {
                if !self.has_fallen_back && self.file.fall_back(&cause) {
                    self.has_fallen_back = true;
                    return None;
                }
                let error = error!(Io, "cannot read {} at byte {}: {cause}", path.display(), self.offset);
                return Some(Err(error.at(path).caused_by(&cause)));
            }
        };
        if reached <= self.arrived {
            let found = self.offset + reached as u64;
            let wanted = self.offset + self.needed as u64;
            let error = error!(
                Io,
                "{} has no data at byte {found}, expected data up to {wanted}; was it truncated?",
                path.display()
            );
            return Some(Err(error.at(path)));
        }
        self.arrived = reached;
        (reached >= self.needed).then_some(Ok(()))
    }

    /// Runs the read on this thread.
    pub(super) fn run(&mut self) -> Result<()> {
        loop {
            let Attempt { file, offset, out, is_retry } = self.next_attempt();
            if is_retry {
                std::thread::sleep(RETRY_DELAY);
            }
            let result = read_at(file, out, offset);
            if let Some(outcome) = self.record(result) {
                return outcome;
            }
        }
    }
}
