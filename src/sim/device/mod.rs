//! The simulator's accelerator, and its memory. It has no graph gates.

mod copy_queue;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use copy_queue::SimulatedCopyQueue;
use fastrand::Rng;
pub(super) use streams::ApplicationStream;
use streams::Event;

use super::disk::RUBBISH;
use super::world::{Operation, World, random_max_delay, try_world, world};
use crate::checkpoint::Table;
use crate::config::Device;
use crate::device::{Accelerator, CopyQueue, DeviceGate, DeviceOptions, Fence, GateSpec, Stream, StreamSync};
use crate::error::{Result, ensure, error};
use crate::memory::{Buffer, DeviceMemory, Registration};

/// The accelerator that the simulated machine has.
pub(super) const GPU: Device = Device::Cuda(0);

/// Work on one of the application's streams, which reads these addresses until it ends.
struct StreamWork {
    addresses: Range<usize>,
    end: Instant,
    /// Whether it reads a slot. Freeing a destination waits for the device, so that is always safe.
    reads_slot: bool,
}

pub(super) struct DeviceState {
    /// The longest that a transfer takes.
    pub max_latency: Duration,
    /// By address.
    memory: BTreeMap<usize, Vec<u8>>,
    next_address: usize,
    /// When each stream will have finished the work that it holds.
    busy_until: BTreeMap<usize, Instant>,
    work: Vec<StreamWork>,
    /// The streams that are being captured.
    captured: BTreeSet<usize>,
    pub open_queues: usize,
    /// The fences and stream syncs that exist.
    pub events: usize,
}

impl DeviceState {
    pub fn new(random: &mut Rng) -> Self {
        Self {
            max_latency: random_max_delay(random),
            memory: BTreeMap::new(),
            next_address: 1 << 60,
            busy_until: BTreeMap::new(),
            work: Vec::new(),
            captured: BTreeSet::new(),
            open_queues: 0,
            events: 0,
        }
    }

    pub fn allocated_bytes(&self) -> usize {
        self.memory.values().map(Vec::len).sum()
    }

    /// `None` unless they lie in one live allocation.
    pub fn bytes(&mut self, address: usize, len: usize) -> Option<&mut [u8]> {
        let (start, bytes) = self.memory.range_mut(..=address).next_back()?;
        bytes.get_mut(address - start..address - start + len)
    }
}

impl World {
    fn stream_end(&self, stream: Stream) -> Instant {
        self.device.busy_until.get(&stream.0).map_or(self.now, |&end| end.max(self.now))
    }

    /// The unfinished work that reads any of these bytes.
    fn readers_of(&self, address: usize, len: usize) -> impl Iterator<Item = &StreamWork> {
        let overlaps =
            move |work: &&StreamWork| work.addresses.start < address + len && address < work.addresses.end;
        self.device.work.iter().filter(|work| work.end > self.now).filter(overlaps)
    }

    /// Writes these bytes to the device, or else rubbish.
    fn write(&mut self, address: usize, len: usize, bytes: Option<&[u8]>) {
        let is_being_read = self.readers_of(address, len).next().is_some();
        self.require(!is_being_read, "nothing is written while a stream reads it");
        match (self.device.bytes(address, len), bytes) {
            (Some(out), Some(bytes)) => out.copy_from_slice(bytes),
            (Some(out), None) => out.fill(RUBBISH),
            (None, _) => self.require(false, "the device writes only to live memory"),
        }
    }
}

pub(super) fn open(options: DeviceOptions) -> Result<Option<Arc<dyn Accelerator>>> {
    if options.device == Device::Host {
        return Ok(None);
    }
    Ok(Some(Arc::new(SimulatedAccelerator { timeout: options.timeout })))
}

pub(super) fn allocate(len: usize) -> Result<Buffer> {
    world(|world| {
        let fails = !world.is_open && world.fails(Operation::Allocation);
        ensure!(!fails, Device, "cannot allocate {len} bytes of simulated device memory");
        let address = world.device.next_address;
        world.device.next_address += (len + 1).next_multiple_of(256);
        world.device.memory.insert(address, vec![0; len]);
        Ok(Buffer::from_device(Box::new(Allocation { address, len })))
    })
}

struct SimulatedAccelerator {
    timeout: Duration,
}

impl Accelerator for SimulatedAccelerator {
    fn pci_address(&self) -> Result<String> {
        Err(error!(Device, "the simulated device is on no bus"))
    }

    fn is_integrated(&self) -> Result<bool> {
        Ok(false)
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn allocate(&self, len: usize) -> Result<Buffer> {
        allocate(len)
    }

    fn register(&self, memory: &mut [u8]) -> Result<Box<dyn Registration>> {
        Ok(Box::new(Registered(memory.as_ptr().addr())))
    }

    fn registering_locks(&self) -> Result<bool> {
        Ok(true)
    }

    fn copy_queue(
        &self,
        capacity: usize,
        tables: &[Table],
        _: &mut Vec<String>,
    ) -> Result<Box<dyn CopyQueue>> {
        Ok(Box::new(SimulatedCopyQueue::new(capacity, tables, self.timeout)))
    }

    fn fence(&self, stream: Stream) -> Result<Option<Box<dyn Fence>>> {
        let is_captured = world(|world| world.device.captured.contains(&stream.0));
        ensure!(!is_captured, Request, "the simulated stream is being captured");
        Ok(Some(Box::new(Event::record(stream, self.timeout))))
    }

    fn fence_all_streams(&self) -> Box<dyn Fence> {
        let last_to_end = world(|world| {
            world.device.busy_until.iter().max_by_key(|&(_, end)| end).map_or(0, |(&stream, _)| stream)
        });
        Box::new(Event::record(Stream(last_to_end), self.timeout))
    }

    fn sync_with(&self, stream: Stream) -> Result<Option<Box<dyn StreamSync>>> {
        Ok(Some(Box::new(Event::record(stream, self.timeout))))
    }

    fn write_on(&self, _: Stream, bytes: Vec<u8>, to: &mut Buffer) -> Result<()> {
        world(|world| world.write(to.address(), bytes.len(), Some(&bytes)));
        Ok(())
    }

    fn gate(&self, _: GateSpec<'_>) -> Result<Arc<dyn DeviceGate>> {
        Err(error!(Device, "the simulated device has no graphs"))
    }
}

struct Registered(usize);

impl Registration for Registered {
    fn mapped_address(&self) -> usize {
        self.0
    }

    fn must_leak(&self) -> bool {
        false
    }
}

struct Allocation {
    address: usize,
    len: usize,
}

impl DeviceMemory for Allocation {
    fn device(&self) -> Device {
        GPU
    }

    fn address(&self) -> usize {
        self.address
    }

    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        world(|world| out.copy_from_slice(&world.device.memory[&self.address][offset..][..out.len()]));
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        try_world(|world| {
            let has_slot_reader = world.readers_of(self.address, self.len).any(|work| work.reads_slot);
            world.require(!has_slot_reader, "no slot is freed while a stream reads it");
            world.device.memory.remove(&self.address);
        });
    }
}
