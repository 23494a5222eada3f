//! The simulator's threads and clock.
//!
//! Each of the engine's workers is a coroutine, so its real loop runs, but only one thread runs at a time and
//! the seed decides which. The test itself is thread 0. A thread is preempted around each step and each
//! wake-up, and it sleeps for exactly as long as the engine asks. When no thread can run, the clock jumps to
//! the next thing that is due. If nothing is due, the engine hangs, and the test fails.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use corosensei::{Coroutine, CoroutineResult, Yielder};
use fastrand::Rng;

use super::world::{World, random_max_delay, world};
use crate::error::Result;
use crate::runtime::scheduler::{Notifier, Scheduler, Thread, Wakeup};
use crate::sys::affinity::Affinity;
use crate::sys::topology::CpusByNode;
use crate::time::{Clock, Countdown};

const TEST_THREAD: usize = 0;
/// Far more turns than any call needs.
const MAX_TURNS: u64 = 1_000_000;

/// What ends a thread's sleep. Any one of the three does.
#[derive(Default)]
struct Sleep {
    event: Option<Event>,
    /// The disk with this descriptor has a read that has ended.
    disk: Option<RawFd>,
    deadline: Option<Instant>,
}

enum Event {
    /// The flag is set.
    Set(Arc<AtomicBool>),
    /// The generation is no longer the one that was seen.
    Changed { generation: Arc<AtomicU64>, seen: u64 },
}

impl Sleep {
    fn until(deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..Self::default() }
    }

    /// When it ends, unless another thread ends it sooner. `None` is never.
    fn end(&self, world: &World) -> Option<Instant> {
        let has_happened = match &self.event {
            Some(Event::Set(flag)) => flag.load(Relaxed),
            Some(Event::Changed { generation, seen }) => generation.load(Relaxed) != *seen,
            None => false,
        };
        if has_happened {
            return Some(world.now);
        }
        let read_ends = self.disk.and_then(|disk| world.disk.next_end(disk));
        [self.deadline, read_ends].into_iter().flatten().min()
    }
}

struct SimulatedThread {
    name: String,
    /// The longest that it stays preempted.
    max_delay: Duration,
    /// `None` while it runs, and once it has ended.
    sleep: Option<Sleep>,
    /// `None` for the test's thread, while it runs, and once it has ended.
    coroutine: Option<Coroutine<(), (), ()>>,
    /// What its coroutine suspends itself with. It is set when that starts.
    yielder: *const Yielder<(), ()>,
}

pub(super) struct Threads {
    all: Vec<SimulatedThread>,
    running: usize,
    /// Since the last check.
    turns: u64,
    parallelism: usize,
}

impl Threads {
    pub fn new(random: &mut Rng) -> Self {
        let test = SimulatedThread {
            name: "test".into(),
            max_delay: random_max_delay(random),
            sleep: None,
            coroutine: None,
            yielder: std::ptr::null(),
        };
        // With one core the engine never spins.
        let parallelism = if random.bool() { 1 } else { 64 };
        Self { all: vec![test], running: TEST_THREAD, turns: 0, parallelism }
    }

    pub fn reset_turns(&mut self) {
        self.turns = 0;
    }

    pub fn is_test_running(&self) -> bool {
        self.running == TEST_THREAD
    }

    pub fn have_all_ended(&self) -> bool {
        self.all.iter().all(|thread| thread.coroutine.is_none())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // Only a failed test leaves any. Unwinding them would run the engine's drops with no world.
        for thread in &mut self.all {
            std::mem::forget(thread.coroutine.take());
        }
    }
}

impl World {
    /// Wakes the thread whose sleep ends first, and moves the clock on to then. The error says why the
    /// engine is stuck.
    fn wake_next_thread(&mut self) -> Result<usize, String> {
        let count = self.threads.all.len();
        // Starting at a random thread breaks ties at random.
        let first = self.random.usize(..count);
        let ends = (first..count).chain(0..first).filter_map(|index| {
            let end = self.threads.all[index].sleep.as_ref()?.end(self)?;
            Some((end.max(self.now), index))
        });
        let Some((end, index)) = ends.min_by_key(|&(end, _)| end) else {
            let asleep: Vec<&str> =
                self.threads.all.iter().filter(|t| t.sleep.is_some()).map(|t| &*t.name).collect();
            return Err(format!("the engine hangs: {asleep:?} are asleep, and nothing can wake them"));
        };
        self.threads.turns += 1;
        // A test that has failed already must still be able to close its engine.
        if self.threads.turns > MAX_TURNS && !std::thread::panicking() {
            return Err("the engine hangs: it keeps running, and neither finishes nor falls idle".into());
        }
        self.now = end;
        self.threads.running = index;
        self.threads.all[index].sleep = None;
        Ok(index)
    }
}

/// Puts the running thread to sleep, and lets the others run meanwhile.
fn suspend(sleep: Sleep) {
    let (index, yielder) = world(|world| {
        let index = world.threads.running;
        world.threads.all[index].sleep = Some(sleep);
        (index, world.threads.all[index].yielder)
    });
    if index == TEST_THREAD {
        run_other_threads();
    } else {
        // SAFETY: this is that thread's coroutine, whose yielder lives until the coroutine returns.
        unsafe { &*yielder }.suspend(());
    }
}

/// Returns when it is the test thread's turn again.
fn run_other_threads() {
    loop {
        let next = world(World::wake_next_thread);
        let index = next.unwrap_or_else(|hang| panic!("{hang}"));
        if index == TEST_THREAD {
            return;
        }
        let mut coroutine = world(|world| world.threads.all[index].coroutine.take()).unwrap();
        let result = coroutine.resume(());
        world(|world| {
            world.threads.running = TEST_THREAD;
            if let CoroutineResult::Yield(()) = result {
                world.threads.all[index].coroutine = Some(coroutine);
            }
        });
    }
}

/// Takes the core away from the running thread for a moment. The caller must hold no lock that another
/// thread would wait for.
pub(super) fn preempt() {
    sleep_until(world(|world| world.soon(world.threads.all[world.threads.running].max_delay)));
}

pub(super) fn sleep_until(deadline: Instant) {
    suspend(Sleep::until(deadline));
}

fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout.map(|timeout| SimulatedClock.now() + timeout)
}

pub(super) struct SimulatedClock;

impl Clock for SimulatedClock {
    fn now(&self) -> Instant {
        world(|world| world.now)
    }
}

pub(super) struct SimulatedScheduler;

impl Scheduler for SimulatedScheduler {
    fn cpus_by_node(&self) -> CpusByNode {
        CpusByNode::from([(0, (0..self.parallelism()).collect())])
    }

    fn parallelism(&self) -> usize {
        world(|world| world.threads.parallelism)
    }

    fn spawn(
        &self,
        name: &str,
        _: Affinity,
        body: Box<dyn FnOnce() + Send>,
        _: &mut Vec<String>,
    ) -> Result<Box<dyn Thread>> {
        let has_ended = Arc::new(AtomicBool::new(false));
        let handle = JoinHandle { has_ended: has_ended.clone() };
        let coroutine = Coroutine::new(move |yielder: &Yielder<(), ()>, ()| {
            world(|world| world.threads.all[world.threads.running].yielder = yielder);
            body();
            has_ended.store(true, Relaxed);
        });
        world(|world| {
            let thread = SimulatedThread {
                name: name.to_owned(),
                max_delay: random_max_delay(&mut world.random),
                sleep: Some(Sleep::until(world.now)),
                coroutine: Some(coroutine),
                yielder: std::ptr::null(),
            };
            world.threads.all.push(thread);
        });
        Ok(Box::new(handle))
    }

    fn wakeup(&self) -> Result<Box<dyn Wakeup>> {
        Ok(Box::new(SimulatedWakeup::default()))
    }

    fn notifier(&self) -> Box<dyn Notifier> {
        Box::new(SimulatedNotifier::default())
    }

    /// A real spin may end after any number of polls, so the engine must not count on more than one.
    fn spin_until(&self, limit: Duration, poll: &mut dyn FnMut() -> bool) -> bool {
        let polls = if limit.is_zero() { 1 } else { world(|world| world.random.u8(1..=3)) };
        for _ in 0..polls {
            let is_done = poll();
            preempt();
            if is_done {
                return true;
            }
        }
        false
    }
}

struct JoinHandle {
    has_ended: Arc<AtomicBool>,
}

impl Thread for JoinHandle {
    fn join(self: Box<Self>, countdown: &mut Countdown<'_>) -> bool {
        while let Some(wait) = countdown.next_wait() {
            let event = Some(Event::Set(self.has_ended.clone()));
            suspend(Sleep { event, disk: None, deadline: deadline_after(Some(wait)) });
            if self.has_ended.load(Relaxed) {
                return true;
            }
        }
        false
    }
}

#[derive(Default)]
struct SimulatedWakeup {
    is_woken: Arc<AtomicBool>,
}

impl Wakeup for SimulatedWakeup {
    fn wake(&self) {
        // The sleeper may wake for another reason first, and find this wake-up at its next sleep.
        preempt();
        self.is_woken.store(true, Relaxed);
        preempt();
    }

    fn sleep(&self, disk: Option<BorrowedFd<'_>>, timeout: Option<Duration>) {
        suspend(Sleep {
            event: Some(Event::Set(self.is_woken.clone())),
            disk: disk.map(|fd| fd.as_raw_fd()),
            deadline: deadline_after(timeout),
        });
        self.is_woken.store(false, Relaxed);
        preempt();
    }
}

#[derive(Default)]
struct SimulatedNotifier {
    generation: Arc<AtomicU64>,
}

impl Notifier for SimulatedNotifier {
    fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    fn notify_all(&self) {
        preempt();
        self.generation.fetch_add(1, Relaxed);
        preempt();
    }

    fn sleep(&self, seen: u64, timeout: Option<Duration>) {
        let event = Some(Event::Changed { generation: self.generation.clone(), seen });
        suspend(Sleep { event, disk: None, deadline: deadline_after(timeout) });
    }
}
