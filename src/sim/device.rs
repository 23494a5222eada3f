//! The simulator's accelerator. Each transfer takes a random time, and may fail. Its destination holds rubbish
//! until it succeeds, and its staging is read only at that moment. It has no graph gates.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::without_provenance_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::disk::RUBBISH;
use super::scheduler::sleep_until;
use super::world::{Operation, World, random_max_delay, try_world, world};
use crate::checkpoint::Table;
use crate::codec::{Codec, DecoderKind, Dtype, Isa};
use crate::config::Device;
use crate::device::{
    Accelerator, BLANK_ROW, CopyQueue, CudaStream, DeviceGate, DeviceOptions, EndedTransfer, Fence, GateSpec,
    RowTransfer, Stream, StreamSync, Transfer, TransferOwner,
};
use crate::error::{Result, ensure, error};
use crate::memory::{Buffer, DeviceMemory, Registration};

/// The accelerator that the simulated machine has.
pub(super) const GPU: Device = Device::Cuda(0);
/// The stream of the copy queue. The application's have lower numbers.
const COPY_STREAM: Stream = Stream(usize::MAX);

/// Work on one of the application's streams, which reads these addresses until it ends.
struct StreamWork {
    addresses: Range<usize>,
    end: Instant,
    /// Whether it reads a slot. Freeing a destination waits for the device, so that is always safe.
    reads_slot: bool,
}

pub(super) struct DeviceState {
    max_latency: Duration,
    /// By address.
    memory: BTreeMap<usize, Vec<u8>>,
    next_address: usize,
    /// When each stream will have finished the work that it holds.
    busy_until: BTreeMap<usize, Instant>,
    work: Vec<StreamWork>,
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

/// One of the application's streams.
#[derive(Clone, Copy)]
pub(super) struct ApplicationStream(pub usize);

impl ApplicationStream {
    pub fn raw(self) -> CudaStream {
        // SAFETY: the simulated accelerator takes any number for a stream.
        unsafe { CudaStream::from_raw(without_provenance_mut(self.0)) }
    }

    /// Enqueues a kernel that reads these slots' planes for a random time.
    pub fn read_slots<'a>(self, planes: impl IntoIterator<Item = &'a Buffer>) {
        self.enqueue(random_duration(), planes, true);
    }

    pub fn read_slots_for<'a>(self, duration: Duration, planes: impl IntoIterator<Item = &'a Buffer>) {
        self.enqueue(duration, planes, true);
    }

    /// Enqueues a kernel that reads what a destination holds before its request.
    pub fn read_destination(self, destination: &Buffer) {
        self.enqueue(random_duration(), [destination], false);
    }

    fn enqueue<'a>(
        self,
        duration: Duration,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        reads_slot: bool,
    ) {
        world(|world| {
            let now = world.now;
            let end = world.stream_end(Stream(self.0)) + duration;
            world.device.busy_until.insert(self.0, end);
            world.device.work.retain(|work| work.end > now);
            for buffer in buffers {
                let addresses = buffer.address()..buffer.address() + buffer.len();
                world.device.work.push(StreamWork { addresses, end, reads_slot });
            }
        });
    }
}

/// Up to a few requests' time, so that later ones find the kernel still running.
fn random_duration() -> Duration {
    world(|world| Duration::from_micros(1 << world.random.u8(..12)))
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

    fn copy_queue(
        &self,
        capacity: usize,
        tables: &[Table],
        _: &mut Vec<String>,
    ) -> Result<Box<dyn CopyQueue>> {
        let form = |table: &Table| TableForm {
            codec: table.codec.clone(),
            stored_bytes: table.row_bytes(Dtype::Raw),
            width: table.width(),
        };
        world(|world| world.device.open_queues += 1);
        Ok(Box::new(SimulatedCopyQueue {
            capacity,
            in_flight: Vec::new(),
            tables: tables.iter().map(form).collect(),
        }))
    }

    fn fence(&self, stream: Stream) -> Result<Option<Box<dyn Fence>>> {
        Ok(Some(Box::new(Event::record(stream, self.timeout))))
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

/// A point in one of the application's streams.
struct Event {
    reached_at: Instant,
    timeout: Duration,
}

impl Event {
    fn record(stream: Stream, timeout: Duration) -> Self {
        world(|world| {
            world.device.events += 1;
            Self { reached_at: world.stream_end(stream), timeout }
        })
    }
}

impl Fence for Event {
    fn is_reached(&self) -> bool {
        world(|world| world.now >= self.reached_at)
    }

    fn wait(&self) -> Result<()> {
        sleep_until(self.reached_at.min(world(|world| world.now) + self.timeout));
        ensure!(self.is_reached(), Device, "the simulated stream is stuck; the slots' memory is leaked");
        Ok(())
    }
}

/// Requests never complete early here, so the application's stream has nothing to wait for afterwards.
impl StreamSync for Event {
    fn before_write(&self, ours: Stream) -> Result<()> {
        world(|world| world.device.busy_until.insert(ours.0, self.reached_at));
        Ok(())
    }

    fn after_write(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn hand_over(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        try_world(|world| world.device.events -= 1);
    }
}

/// What the device needs to know of a table.
struct TableForm {
    codec: Codec,
    stored_bytes: usize,
    width: usize,
}

struct InFlight {
    end: Instant,
    owner: Box<dyn TransferOwner>,
}

struct SimulatedCopyQueue {
    capacity: usize,
    in_flight: Vec<InFlight>,
    tables: Vec<TableForm>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Right,
    Rubbish,
}

impl SimulatedCopyQueue {
    fn write(&self, owner: &mut dyn TransferOwner, content: Content) {
        match owner.transfer() {
            Transfer::Planes { staging, staged_at, slot } => {
                for (&at, plane) in staged_at.iter().zip(slot) {
                    let bytes = (content == Content::Right).then(|| &staging.host()[at..][..plane.len()]);
                    world(|world| world.write(plane.address(), plane.len(), bytes));
                }
            }
            Transfer::Rows(rows) => self.write_rows(&rows, content),
        }
    }

    fn write_rows(&self, rows: &RowTransfer<'_>, content: Content) {
        let TableForm { codec, stored_bytes, width } = &self.tables[rows.table];
        let isa = Isa::select(DecoderKind::Auto).unwrap();
        let len = if rows.dtype == Dtype::Raw { *stored_bytes } else { width * rows.dtype.value_bytes() };
        let stored = rows.pinned_rows.unwrap_or(rows.staging).host();
        let index = &rows.staging.host()[rows.index_at..].as_chunks().0[..rows.tile.lines() * rows.heads];
        let mut out = vec![0; len];
        for (output, source) in index.iter().copied().map(u32::from_le_bytes).enumerate() {
            out.fill(0);
            if content == Content::Right && source != BLANK_ROW {
                let row = &stored[source as usize * stored_bytes..][..*stored_bytes];
                codec.decode(isa, row, rows.dtype, &mut out).unwrap();
            }
            let line = rows.tile.address() + output / rows.heads * rows.tile.stride();
            let address = line + output % rows.heads * len;
            world(|world| world.write(address, len, (content == Content::Right).then_some(&out)));
        }
    }
}

impl CopyQueue for SimulatedCopyQueue {
    fn has_room(&self) -> bool {
        self.in_flight.len() < self.capacity
    }

    fn start(&mut self, mut owner: Box<dyn TransferOwner>) {
        // Transfers overtake each other, so one's wait for a stream does not hold up the next.
        world(|world| world.device.busy_until.remove(&COPY_STREAM.0));
        if let Transfer::Rows(RowTransfer { stream_sync: Some(sync), .. }) = owner.transfer() {
            sync.before_write(COPY_STREAM).unwrap();
        } else {
            self.write(&mut *owner, Content::Rubbish);
        }
        let end = world(|world| world.soon(world.device.max_latency).max(world.stream_end(COPY_STREAM)));
        self.in_flight.push(InFlight { end, owner });
    }

    fn advance(&mut self, ended: &mut Vec<EndedTransfer>) -> bool {
        let now = world(|world| world.now);
        let due: Vec<_> = self.in_flight.extract_if(.., |transfer| transfer.end <= now).collect();
        let has_ended_any = !due.is_empty();
        for InFlight { mut owner, .. } in due {
            let fails = world(|world| world.fails(Operation::Upload));
            self.write(&mut *owner, if fails { Content::Rubbish } else { Content::Right });
            let outcome = if fails { Err(error!(Device, "a simulated upload failed")) } else { Ok(()) };
            ended.push(EndedTransfer { owner, outcome });
        }
        has_ended_any
    }

    fn close(&mut self) -> Result<()> {
        let mut in_flight = std::mem::take(&mut self.in_flight);
        for InFlight { end, owner } in &mut in_flight {
            sleep_until(*end);
            self.write(&mut **owner, Content::Rubbish);
        }
        self.in_flight = in_flight;
        world(|world| {
            world.require(world.disk.open_queues == 0, "the disk closes before the device");
            world.device.open_queues -= 1;
        });
        Ok(())
    }
}
