//! The application's streams on the simulated accelerator, and events in them.

use std::ptr::without_provenance_mut;
use std::time::{Duration, Instant};

use super::StreamWork;
use crate::device::{CudaStream, Fence, Stream, StreamSync};
use crate::error::{Result, error};
use crate::memory::Buffer;
use crate::sim::scheduler::sleep_until;
use crate::sim::world::{try_world, world};

/// One of the application's streams.
#[derive(Clone, Copy)]
pub(in crate::sim) struct ApplicationStream(pub usize);

impl ApplicationStream {
    pub fn raw(self) -> CudaStream {
        // SAFETY: the simulated accelerator takes any number for a stream.
        unsafe { CudaStream::from_raw(without_provenance_mut(self.0)) }
    }

    /// Enqueues a kernel that reads these slots' planes for a random time.
    pub fn read_slots<'a>(self, planes: impl IntoIterator<Item = &'a Buffer>) {
        self.read_slots_for(random_duration(), planes);
    }

    pub fn read_slots_for<'a>(self, duration: Duration, planes: impl IntoIterator<Item = &'a Buffer>) {
        self.enqueue(duration, planes, true);
    }

    /// Enqueues a kernel that reads what a destination holds before its request.
    pub fn read_destination(self, destination: &Buffer) {
        self.enqueue(random_duration(), [destination], false);
    }

    /// Runs `during` while the stream is being captured, so that it takes no fence.
    pub fn capture<T>(self, during: impl FnOnce() -> T) -> T {
        world(|world| world.device.captured.insert(self.0));
        let outcome = during();
        world(|world| world.device.captured.remove(&self.0));
        outcome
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

/// A point in one of the application's streams.
pub(super) struct Event {
    reached_at: Instant,
    timeout: Duration,
}

impl Event {
    pub fn record(stream: Stream, timeout: Duration) -> Self {
        world(|world| {
            world.device.events += 1;
            Self { reached_at: world.stream_end(stream), timeout }
        })
    }
}

impl Fence for Event {
    fn outcome(&mut self) -> Option<Result<()>> {
        world(|world| world.now >= self.reached_at).then_some(Ok(()))
    }

    fn wait(&mut self) -> Result<()> {
        sleep_until(self.reached_at.min(world(|world| world.now) + self.timeout));
        self.outcome().unwrap_or_else(|| Err(error!(Device, "the simulated stream is stuck")))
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
