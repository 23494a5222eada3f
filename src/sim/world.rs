//! The state of one simulated machine. Each test thread has its own.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::device::DeviceState;
use super::disk::DiskState;
use super::scheduler::Threads;

thread_local!(static WORLD: RefCell<Option<World>> = const { RefCell::new(None) });

/// Something that can be made to fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Allocation,
    Read,
    Upload,
}

/// Which operations fail.
#[derive(Clone, Copy)]
pub(super) enum Faults {
    None,
    /// Only this one, counted from 1.
    Nth(u64),
    /// About one read or upload in this many.
    OneIn(u32),
}

pub(super) struct World {
    pub random: Rng,
    /// Only the time since the world began means anything, so a seed replays alike on any machine.
    pub now: Instant,
    pub threads: Threads,
    pub disk: DiskState,
    pub device: DeviceState,
    /// The host memory that is allocated. A table's fill frees some on real threads, which have no world.
    pub host_bytes: Arc<AtomicUsize>,
    /// Whether an engine has finished opening.
    pub is_open: bool,
    pub faults: Faults,
    operations: u64,
    /// What has been made to fail.
    pub failed: Vec<Operation>,
    pub violations: Vec<String>,
}

/// Runs `action` on this thread's world, if it has one.
pub(super) fn try_world<T>(action: impl FnOnce(&mut World) -> T) -> Option<T> {
    WORLD.with_borrow_mut(|world| world.as_mut().map(action))
}

pub(super) fn world<T>(action: impl FnOnce(&mut World) -> T) -> T {
    try_world(action).expect("this thread is simulating")
}

/// The longest that some part of the machine takes over one piece of work. These differ so much that any part
/// may be the one that the others wait for.
pub(super) fn random_max_delay(random: &mut Rng) -> Duration {
    Duration::from_micros([2, 2, 20, 200][random.usize(..4)])
}

impl World {
    pub fn begin(seed: u64, faults: Faults) {
        let mut random = Rng::with_seed(!seed);
        WORLD.set(Some(Self {
            now: Instant::now(),
            threads: Threads::new(&mut random),
            disk: DiskState::new(&mut random),
            device: DeviceState::new(&mut random),
            random,
            host_bytes: Arc::default(),
            is_open: false,
            faults,
            operations: 0,
            failed: Vec::new(),
            violations: Vec::new(),
        }));
    }

    pub fn end() {
        drop(WORLD.take());
    }

    /// A random moment after now, and at most `max_delay` after it.
    pub fn soon(&mut self, max_delay: Duration) -> Instant {
        self.now + Duration::from_nanos(self.random.u64(1..=max_delay.as_nanos() as u64))
    }

    /// Decides whether the next operation fails.
    pub fn fails(&mut self, operation: Operation) -> bool {
        self.operations += 1;
        let fails = match self.faults {
            Faults::None => false,
            Faults::Nth(nth) => nth == self.operations,
            Faults::OneIn(count) => operation != Operation::Allocation && self.random.u32(..count) == 0,
        };
        if fails {
            self.failed.push(operation);
        }
        fails
    }

    /// Notes a broken rule, for the next check to report. A panic here would be caught as an actor's own.
    pub fn require(&mut self, holds: bool, rule: &str) {
        if !holds {
            self.violations.push(format!("broken rule: {rule}"));
        }
    }

    pub fn require_nothing_left(&mut self) {
        self.require(self.host_bytes.load(Relaxed) == 0, "all host memory is freed");
        self.require(self.device.allocated_bytes() == 0, "all device memory is freed");
        self.require(self.device.events == 0, "all events are destroyed");
        self.require(self.threads.have_all_ended(), "all threads end");
    }
}
