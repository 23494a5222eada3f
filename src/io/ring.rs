//! Reads through io_uring.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Instant;

use io_uring::{IoUring, Probe, opcode, types};
use slab::Slab;

use super::{Disk, PATIENCE, Read, wait_readable};
use crate::error::{Result, error};

const ENTER_GETEVENTS: u32 = 1;
/// The kernel hands a submission to the drive only when it has prepared all of it. An idle drive gets
/// this many reads first, to work on meanwhile.
const HEAD_START: usize = 4;

pub(crate) struct Ring {
    ring: IoUring,
    /// The kernel writes to a buffer even after a cancel or the ring's drop, so only a completion
    /// takes a read out of here.
    reads: Slab<Read>,
}

impl Ring {
    /// Fails if io_uring is missing, denied, or too old to read.
    pub fn new(depth: usize) -> io::Result<Self> {
        // Since Linux 5.19, a completion need not interrupt the thread that submitted its read.
        let quiet =
            IoUring::builder().dontfork().setup_coop_taskrun().setup_taskrun_flag().build(depth as u32);
        let mut ring: IoUring = quiet.or_else(|_| IoUring::builder().dontfork().build(depth as u32))?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::Error::other("this kernel has no IORING_OP_READ"));
        }
        // A seccomp filter may allow the set-up and still deny the use.
        // SAFETY: a no-op refers to no memory.
        unsafe { ring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
        ring.submit_and_wait(1)?;
        ring.completion().for_each(drop);
        Ok(Self { ring, reads: Slab::with_capacity(depth) })
    }

    fn queue(&mut self, key: usize) {
        let read = &mut self.reads[key];
        let fd = types::Fd(read.file.descriptor.file.as_raw_fd());
        let (offset, memory) = read.remainder();
        let entry = opcode::Read::new(fd, memory.as_mut_ptr(), memory.len() as u32).offset(offset).build();
        // SAFETY: the read keeps its file and memory alive, and stays in `reads` until it completes.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(key as u64)) };
        pushed.expect("the ring has an entry for every read in flight");
    }

    /// Submits up to `count` reads, and lets the kernel post the completions that it has held back.
    fn enter(&self, count: usize) {
        // SAFETY: no argument is passed. After an error, `submit` and the next call try again.
        let _ =
            unsafe { self.ring.submitter().enter::<libc::sigset_t>(count as u32, 0, ENTER_GETEVENTS, None) };
    }

    fn submit(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !self.ring.submission().is_empty() {
            let Err(cause) = self.ring.submit() else { continue };
            let passing = matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY));
            if !passing || Instant::now() > deadline {
                return Err(error!(Io, "io_uring refused to take reads: {cause}"));
            }
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Disk for Ring {
    fn start(&mut self, read: Read) {
        let key = self.reads.insert(read);
        self.queue(key);
    }

    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()> {
        let queued = self.ring.submission().len();
        if queued > HEAD_START && queued == self.reads.len() {
            self.enter(HEAD_START);
        }
        self.submit()?;
        if self.ring.submission().taskrun() {
            self.enter(0);
        }
        loop {
            let Some(completion) = self.ring.completion().next() else { break };
            let (key, code) = (completion.user_data() as usize, completion.result());
            let attempt = usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code));
            match self.reads[key].record(attempt) {
                Some(outcome) => ended.push((self.reads.remove(key), outcome)),
                None => self.queue(key),
            }
        }
        self.submit()
    }

    fn ready(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }

    fn close(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        // The kernel has never seen the entries that are still queued.
        let unsubmitted = self.ring.submission().len();
        while self.reads.len() > unsubmitted {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                let stuck = self.reads.len();
                std::mem::forget(std::mem::take(&mut self.reads));
                return Err(error!(
                    Io,
                    "{stuck} reads did not end within {PATIENCE:?}; their buffers are leaked"
                ));
            };
            wait_readable(self.ready(), None, Some(left));
            for completion in self.ring.completion() {
                self.reads.remove(completion.user_data() as usize);
            }
        }
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // An explicit `close` has already reported any failure.
        let _ = self.close();
    }
}
