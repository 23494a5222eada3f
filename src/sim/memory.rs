//! The simulator's host memory. It counts every byte, and checks when it is allocated and freed.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::world::{Operation, try_world, world};
use crate::error::{Result, ensure};
use crate::memory::{HostMemory, Pages};
use crate::sys::available::Available;

const PAGE_BYTES: usize = 4096;

pub(super) struct SimulatedMemory;

impl HostMemory for SimulatedMemory {
    fn allocate(&self, len: usize) -> Result<Box<dyn Pages>> {
        let total = world(|world| {
            world.require(!world.is_open, "an open engine allocates no host memory");
            ensure!(!world.fails(Operation::Allocation), Capacity, "cannot allocate {len} simulated bytes");
            Ok(world.host_bytes.clone())
        })?;
        total.fetch_add(len, Relaxed);
        let bytes = vec![0; len + PAGE_BYTES];
        let start = bytes.as_ptr().align_offset(PAGE_BYTES);
        Ok(Box::new(SimulatedPages { bytes, aligned: start..start + len, total }))
    }

    unsafe fn discard(&self, addresses: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe {
            std::ptr::with_exposed_provenance_mut::<u8>(addresses.start).write_bytes(0xdd, addresses.len())
        };
    }

    fn available(&self) -> Option<Available> {
        None
    }
}

struct SimulatedPages {
    bytes: Vec<u8>,
    aligned: Range<usize>,
    total: Arc<AtomicUsize>,
}

impl Pages for SimulatedPages {
    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.aligned.clone()]
    }

    fn prefer_node(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn exclude_from_forks(&self) {}

    fn lock(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for SimulatedPages {
    fn drop(&mut self) {
        self.total.fetch_sub(self.aligned.len(), Relaxed);
        try_world(|world| {
            let is_all_closed = world.disk.open_queues == 0 && world.device.open_queues == 0;
            world.require(
                !world.is_open || is_all_closed,
                "memory is freed after the disk and the device close",
            );
        });
    }
}
