//! A tight io_uring loop on the caller's thread. The engine's reader is compared with it, so the two
//! share no code.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use io_uring::{IoUring, opcode, types};

use crate::error::{Result, error};
use crate::sys::Mapping;

/// Why io_uring cannot be used here, if it cannot.
pub fn io_uring_refusal() -> Option<String> {
    let tried = IoUring::new(1).and_then(|mut ring| {
        // SAFETY: a no-op refers to no memory.
        unsafe { ring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
        ring.submit_and_wait(1)
    });
    tried.err().map(|cause| cause.to_string())
}

/// A range of bytes in the file whose index is `file`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
}

impl Span {
    /// The whole blocks that hold it.
    pub fn widened(self, block: usize) -> Self {
        let lead = (self.offset % block as u64) as usize;
        Self { offset: self.offset - lead as u64, len: (lead + self.len).next_multiple_of(block), ..self }
    }
}

pub(crate) struct Queue {
    ring: IoUring,
    /// `None` once the ring has failed with reads in flight. The kernel may still write to the memory
    /// then, so it has been leaked.
    memory: Option<Mapping>,
    depth: usize,
    slot_bytes: usize,
    is_registered: bool,
}

impl Queue {
    /// Uses registered files, and registered buffers and deferred task work where the kernel has them.
    /// The ring has a single issuer, so the queue must stay on this thread.
    pub fn new(files: &[File], depth: usize, max_read_bytes: usize) -> Result<Self> {
        let refused = |cause| error!(Io, "io_uring is not available: {cause}");
        let deferred = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(depth as u32);
        let ring = deferred.or_else(|_| IoUring::new(depth as u32)).map_err(refused)?;
        let descriptors: Vec<RawFd> = files.iter().map(File::as_raw_fd).collect();
        ring.submitter().register_files(&descriptors).map_err(refused)?;
        let slot_bytes = max_read_bytes.next_multiple_of(4096);
        let mut memory = Mapping::new(depth * slot_bytes)?;
        let whole = libc::iovec { iov_base: memory.bytes_mut().as_mut_ptr().cast(), iov_len: memory.len() };
        // SAFETY: the memory is dropped after the ring, or leaked.
        let is_registered = unsafe { ring.submitter().register_buffers(&[whole]) }.is_ok();
        Ok(Self { ring, memory: Some(memory), depth, slot_bytes, is_registered })
    }

    /// Keeps the queue full until `reads` ends, and passes each read's tag and bytes to `on_complete`.
    /// A short read is passed on as it is.
    pub fn run<T>(
        &mut self,
        reads: impl Iterator<Item = (Span, T)>,
        mut on_complete: impl FnMut(T, io::Result<&[u8]>) -> Result<()>,
    ) -> Result<()> {
        // The memory is put back only once no read is in flight. Any other way out, a panic too, leaks it.
        let memory = self.memory.take().ok_or_else(|| error!(Io, "io_uring has failed"))?;
        let memory = std::mem::ManuallyDrop::new(memory);
        let base = memory.address();
        let slot_bytes = self.slot_bytes;
        let address = |slot: usize| std::ptr::with_exposed_provenance_mut::<u8>(base + slot * slot_bytes);
        let mut reads = reads.fuse();
        let mut outcome = Ok(());
        let mut in_flight = slab::Slab::with_capacity(self.depth);
        loop {
            let mut submission = self.ring.submission();
            while in_flight.len() < self.depth && outcome.is_ok() {
                let Some((span, tag)) = reads.next() else { break };
                assert!(span.len <= slot_bytes, "a read fits its slot");
                let slot = in_flight.insert(tag);
                let file = types::Fixed(span.file as u32);
                let len = span.len as u32;
                let entry = if self.is_registered {
                    opcode::ReadFixed::new(file, address(slot), len, 0).offset(span.offset).build()
                } else {
                    opcode::Read::new(file, address(slot), len).offset(span.offset).build()
                };
                // SAFETY: the slot is this read's alone until its completion, and the ring holds the file.
                let pushed = unsafe { submission.push(&entry.user_data(slot as u64)) };
                pushed.expect("the ring has an entry for every slot");
            }
            drop(submission);
            if in_flight.is_empty() {
                self.memory = Some(std::mem::ManuallyDrop::into_inner(memory));
                return outcome;
            }
            match self.ring.submit_and_wait(1) {
                Err(cause) if !matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN)) => {
                    return Err(error!(Io, "io_uring refused to take reads: {cause}"));
                }
                _ => {}
            }
            for completion in self.ring.completion() {
                let slot = completion.user_data() as usize;
                let code = completion.result();
                let len = usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code));
                // SAFETY: the kernel has finished with the slot, and wrote no more than was asked.
                let bytes = len.map(|len| unsafe { std::slice::from_raw_parts(address(slot), len) });
                outcome = outcome.and(on_complete(in_flight.remove(slot), bytes));
            }
        }
    }
}
