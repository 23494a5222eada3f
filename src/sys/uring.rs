//! An io_uring that only reads. Whoever uses it keeps the files and buffers alive.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use io_uring::{IoUring, Probe, opcode, squeue, types};

use crate::time::{Countdown, SystemClock};

const ENTER_GETEVENTS: u32 = 1;

pub(crate) struct Uring(IoUring);

impl Uring {
    /// A ring for `depth` reads at once. It fails if io_uring is missing, denied, or too old to read.
    pub fn new(depth: usize) -> io::Result<Self> {
        // Since Linux 5.19, a completion need not interrupt the thread that submitted its read.
        let cooperative =
            IoUring::builder().dontfork().setup_coop_taskrun().setup_taskrun_flag().build(depth as u32);
        let mut ring: IoUring = cooperative.or_else(|_| IoUring::builder().dontfork().build(depth as u32))?;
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
        Ok(Self(ring))
    }

    /// Queues a read, whose completion will carry `key`. The ring must have room for it.
    ///
    /// With `may_block`, one of the kernel's own threads issues it. That thread can wait for room in the drive's
    /// queue, where ours would get `EAGAIN`.
    ///
    /// # Safety
    /// `file` and `out` must stay alive, and `out` unused, until that completion has been taken. The kernel
    /// writes to `out` even after the ring is dropped.
    pub unsafe fn queue_read(
        &mut self,
        file: &File,
        offset: u64,
        out: &mut [u8],
        may_block: bool,
        key: usize,
    ) {
        let read = opcode::Read::new(types::Fd(file.as_raw_fd()), out.as_mut_ptr(), out.len() as u32);
        let flags = if may_block { squeue::Flags::ASYNC } else { squeue::Flags::empty() };
        let entry = read.offset(offset).build().flags(flags).user_data(key as u64);
        // SAFETY: the caller keeps the file and the memory.
        let pushed = unsafe { self.0.submission().push(&entry) };
        pushed.expect("the ring has an entry for every read in flight");
    }

    /// The reads that the kernel has not seen yet.
    pub fn queued(&mut self) -> usize {
        self.0.submission().len()
    }

    /// Submits up to `count` reads. An error is left for [`Self::submit_all`] to report.
    pub fn submit_some(&self, count: usize) {
        // SAFETY: no argument is passed.
        let _ = unsafe { self.0.submitter().enter::<libc::sigset_t>(count as u32, 0, ENTER_GETEVENTS, None) };
    }

    /// Submits every queued read. While the kernel is busy, it tries again for up to `timeout`.
    pub fn submit_all(&mut self, timeout: Duration) -> io::Result<()> {
        let mut countdown = None;
        while self.queued() > 0 {
            let Err(cause) = self.0.submit() else { continue };
            let is_retryable = matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY));
            let countdown = countdown.get_or_insert_with(|| Countdown::new(&SystemClock, timeout));
            if !is_retryable || countdown.next_wait().is_none() {
                return Err(cause);
            }
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Lets the kernel post the completions that it held back so as not to interrupt this thread.
    pub fn flush_completions(&mut self) {
        if self.0.submission().taskrun() {
            self.submit_some(0);
        }
    }

    /// The key and the result of a read that has ended.
    pub fn next_completion(&mut self) -> Option<(usize, io::Result<usize>)> {
        let completion = self.0.completion().next()?;
        let code = completion.result();
        let result = usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code));
        Some((completion.user_data() as usize, result))
    }

    /// Readable while there are completions.
    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}
