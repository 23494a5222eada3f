//! A seeded simulator. It drives the real actors, on one thread, over a disk and a device that delay,
//! reorder, shorten and fail work. Time is the number of turns that actors have had.
//!
//! `UNDERSTAGE_SIM_SEEDS=a..b` chooses the seeds. The engine calls into here, in tests only, where it
//! would otherwise reach the system; on a thread that simulates nothing those calls do nothing.

mod client;
pub(crate) mod device;
mod each_fault;
mod fixture;
mod scheduling;

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::config::Role;
use crate::error::{Result, error};

/// Far more turns than any call needs.
const MOST_TURNS: u64 = 3_000_000;

thread_local!(static WORLD: RefCell<Option<World>> = const { RefCell::new(None) });

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Allocation,
    Read,
    Upload,
}

/// Which operations fail.
#[derive(Clone, Copy)]
enum Faults {
    None,
    /// Only this one, counted from 1.
    Nth(u64),
    /// About one read or upload in this many.
    OneIn(u32),
}

/// How far unwinding has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Opening,
    Running,
    ReadsReaped,
    TransfersAwaited,
}

pub(crate) struct World {
    pub random: fastrand::Rng,
    /// Of the files.
    pub alignment: usize,
    /// Each read's length, and how many were in flight before it.
    pub reads: Vec<(usize, usize)>,
    pub reads_in_flight: usize,
    /// How many turns in 16 each actor lets pass, and then the disk and the device.
    laziness: [u8; Role::ALL.len() + 2],
    turns: u64,
    faults: Faults,
    operations: u64,
    /// What has been made to fail.
    failed: Vec<Operation>,
    phase: Phase,
    host_bytes: usize,
    /// By address.
    device_memory: BTreeMap<usize, Vec<u8>>,
    next_address: usize,
    violations: Vec<String>,
}

/// Runs `action` on this thread's world, if it has one.
pub(crate) fn with<T>(action: impl FnOnce(&mut World) -> T) -> Option<T> {
    WORLD.try_with(|world| world.borrow_mut().as_mut().map(action)).ok()?
}

pub(crate) fn world<T>(action: impl FnOnce(&mut World) -> T) -> T {
    with(action).expect("this thread is simulating")
}

pub(crate) fn is_active() -> bool {
    with(|_| ()).is_some()
}

/// Runs `scenario` in a fresh world, and checks that it leaves nothing behind.
fn simulate<T>(seed: u64, faults: Faults, scenario: impl FnOnce() -> T) -> T {
    struct Replay(u64);
    impl Drop for Replay {
        fn drop(&mut self) {
            WORLD.set(None);
            if std::thread::panicking() {
                eprintln!(
                    "to replay: UNDERSTAGE_SIM_SEEDS={}..{} cargo test --lib sim::",
                    self.0,
                    self.0 + 1
                );
            }
        }
    }
    let mut random = fastrand::Rng::with_seed(!seed);
    WORLD.set(Some(World {
        alignment: [1, 512, 4096][random.usize(..3)],
        laziness: std::array::from_fn(|_| [0, 0, 8, 14][random.usize(..4)]),
        random,
        reads: Vec::new(),
        reads_in_flight: 0,
        turns: 0,
        faults,
        operations: 0,
        failed: Vec::new(),
        phase: Phase::Opening,
        host_bytes: 0,
        device_memory: BTreeMap::new(),
        next_address: 1 << 60,
        violations: Vec::new(),
    }));
    let _replay = Replay(seed);
    let outcome = scenario();
    check();
    assert_eq!(world(|world| (world.host_bytes, world.device_memory.len())), (0, 0), "memory is leaked");
    outcome
}

/// Fails the test if the engine has broken a rule. It also restarts the count of turns.
fn check() {
    let violations = world(|world| {
        world.turns = 0;
        std::mem::take(&mut world.violations)
    });
    assert!(violations.is_empty(), "{violations:?}");
}

fn seeds(default: u64) -> std::ops::Range<u64> {
    let Ok(chosen) = std::env::var("UNDERSTAGE_SIM_SEEDS") else { return 0..default };
    let (first, end) = chosen.split_once("..").expect("UNDERSTAGE_SIM_SEEDS is a range such as 0..2000");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Whether an actor lets its turn pass.
pub(crate) fn dawdles(role: Role) -> bool {
    let Some((turns, dawdles)) = with(|world| {
        world.turns += 1;
        (world.turns, world.is_late(role as usize))
    }) else {
        return false;
    };
    assert!(turns < MOST_TURNS || std::thread::panicking(), "the engine makes no progress");
    dawdles
}

impl World {
    fn is_late(&mut self, who: usize) -> bool {
        self.random.u8(..16) < self.laziness[who]
    }

    pub fn disk_is_late(&mut self) -> bool {
        self.is_late(Role::ALL.len())
    }

    fn device_is_late(&mut self) -> bool {
        self.is_late(Role::ALL.len() + 1)
    }

    pub fn fails(&mut self, operation: Operation) -> bool {
        self.operations += 1;
        let fails = match self.faults {
            Faults::None => false,
            Faults::Nth(nth) => nth == self.operations,
            Faults::OneIn(count) => operation != Operation::Allocation && self.random.u32(..count) == 0,
        };
        self.failed.extend(fails.then_some(operation));
        fails
    }

    /// Whether the disk as a whole breaks now, which stops the engine.
    pub fn disk_breaks(&mut self) -> bool {
        let breaks = matches!(self.faults, Faults::OneIn(_)) && self.random.u32(..4000) == 0;
        self.failed.extend(breaks.then_some(Operation::Read));
        breaks
    }

    /// A panic would be caught as an actor's own, so this is reported at the next check.
    fn require(&mut self, holds: bool, rule: &str) {
        if !holds {
            self.violations.push(format!("{rule} (in phase {:?})", self.phase));
        }
    }

    pub fn reach(&mut self, phase: Phase) {
        if self.phase != Phase::Opening && self.phase < phase {
            self.require(
                self.phase as u8 + 1 == phase as u8,
                "reads are reaped before transfers are awaited",
            );
            self.phase = phase;
        }
    }

    pub fn map(&mut self, len: usize) -> Result<()> {
        self.require(self.phase == Phase::Opening, "a running engine maps no memory");
        if self.fails(Operation::Allocation) {
            return Err(error!(Capacity, "cannot allocate {len} bytes of simulated memory"));
        }
        self.host_bytes += len;
        Ok(())
    }

    pub fn unmap(&mut self, len: usize) {
        self.require(matches!(self.phase, Phase::Opening | Phase::TransfersAwaited), "memory goes last");
        self.host_bytes -= len;
    }
}
