//! Where an engine gets its host memory from.

use std::io;
use std::ops::Range;

use crate::error::Result;
use crate::sys::Mapping;
use crate::sys::available::{Available, available_host_memory};
use crate::sys::pages::discard;

/// The source of all of an engine's large allocations in host memory.
pub(crate) trait HostMemory: Send + Sync {
    fn allocate(&self, len: usize) -> Result<Box<dyn Pages>>;

    /// Gives back the whole pages among these addresses. They stay allocated, with any contents.
    ///
    /// # Safety
    /// The addresses are in memory from [`Self::allocate`], and nothing else is using them.
    unsafe fn discard(&self, addresses: Range<usize>);

    /// How much more this process could take, if that is known.
    fn available(&self) -> Option<Available>;
}

/// Zeroed memory that starts on a page boundary and never moves. Dropping it frees it.
pub(crate) trait Pages: Send + Sync {
    fn bytes_mut(&mut self) -> &mut [u8];

    /// Takes pages from this NUMA node while it has any.
    fn prefer_node(&self, node: usize) -> io::Result<()>;

    /// Leaves the pages out of a forked child, which must then never use them.
    fn exclude_from_forks(&self);

    /// Keeps each page out of swap from its first touch on.
    fn lock(&self) -> Result<()>;

    /// Makes every page resident now. On a virtual machine a first touch can take milliseconds.
    fn populate(&mut self) {
        const MIN_PAGE_BYTES: usize = 4096;
        for byte in self.bytes_mut().iter_mut().step_by(MIN_PAGE_BYTES) {
            *std::hint::black_box(byte) = 0;
        }
    }
}

/// Anonymous mappings.
pub(crate) struct SystemMemory;

impl HostMemory for SystemMemory {
    fn allocate(&self, len: usize) -> Result<Box<dyn Pages>> {
        Ok(Box::new(Mapping::new(len)?))
    }

    unsafe fn discard(&self, addresses: Range<usize>) {
        // SAFETY: the caller's promise. Pages that the application has locked stay.
        let _ = unsafe { discard(addresses) };
    }

    fn available(&self) -> Option<Available> {
        available_host_memory()
    }
}

impl Pages for Mapping {
    fn bytes_mut(&mut self) -> &mut [u8] {
        Mapping::bytes_mut(self)
    }

    fn prefer_node(&self, node: usize) -> io::Result<()> {
        Mapping::prefer_node(self, node)
    }

    fn exclude_from_forks(&self) {
        Mapping::exclude_from_forks(self);
    }

    fn lock(&self) -> Result<()> {
        Mapping::lock(self)
    }
}
