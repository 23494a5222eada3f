//! Where an engine gets its threads from, and every way in which they wait for each other.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};

use crate::error::{Result, error};
use crate::lock::lock;
use crate::sys::affinity::Affinity;
use crate::sys::topology::CpusByNode;
use crate::sys::{self, EventFd, wait_readable};
use crate::time::Countdown;

pub(crate) trait Scheduler: Send + Sync {
    fn cpus_by_node(&self) -> CpusByNode;

    /// How many threads can run at once.
    fn parallelism(&self) -> usize;

    /// Runs `body` on a new thread. If it cannot have that affinity, it runs anyway, with a warning.
    fn spawn(
        &self,
        name: &str,
        affinity: Affinity,
        body: Box<dyn FnOnce() + Send>,
        warnings: &mut Vec<String>,
    ) -> Result<Box<dyn Thread>>;

    fn wakeup(&self) -> Result<Box<dyn Wakeup>>;

    fn notifier(&self) -> Box<dyn Notifier>;

    /// Calls `poll` without sleeping, at least once and for up to `limit`, until it returns true. It says
    /// whether that happened.
    fn spin_until(&self, limit: Duration, poll: &mut dyn FnMut() -> bool) -> bool;
}

/// Dropping it lets the thread run on.
pub(crate) trait Thread: Send + Sync {
    /// Waits for the thread to end, and says whether it did in time.
    fn join(self: Box<Self>, countdown: &mut Countdown<'_>) -> bool;
}

/// Wakes the one thread that runs some actors. A wake-up that comes before the sleep is not lost.
pub(crate) trait Wakeup: Send + Sync {
    fn wake(&self);

    /// Sleeps until it is woken, `disk` is readable, or the timeout has passed. It may return early.
    fn sleep(&self, disk: Option<BorrowedFd<'_>>, timeout: Option<Duration>);
}

/// Wakes any number of callers when something has changed. A caller reads the generation, looks for what it
/// wants, and then sleeps on that generation, so it cannot miss a change in between.
pub(crate) trait Notifier: Send + Sync {
    /// How many times [`Self::notify_all`] has been called.
    fn generation(&self) -> u64;

    fn notify_all(&self);

    /// Sleeps while the generation is still `seen`, for at most `timeout`. It may return early.
    fn sleep(&self, seen: u64, timeout: Option<Duration>);
}

/// The operating system's threads.
pub(crate) struct SystemScheduler;

impl Scheduler for SystemScheduler {
    fn cpus_by_node(&self) -> CpusByNode {
        sys::topology::cpus_by_node()
    }

    fn parallelism(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    fn spawn(
        &self,
        name: &str,
        affinity: Affinity,
        body: Box<dyn FnOnce() + Send>,
        warnings: &mut Vec<String>,
    ) -> Result<Box<dyn Thread>> {
        let (report, reports) = bounded(1);
        let run = move || {
            let bound = sys::affinity::set_affinity(&affinity);
            let _ = report.send(bound.as_ref().map(drop).map_err(String::clone));
            body();
            // The core is given up before anyone hears that this thread has ended.
            drop(bound);
            drop(report);
        };
        let spawned = sys::thread::spawn(name, run);
        let handle =
            spawned.map_err(|cause| error!(Io, "cannot start thread {name}: {cause}").caused_by(&cause))?;
        if let Ok(Err(cause)) = reports.recv() {
            warnings.push(format!("thread {name} is not bound to its CPUs: {cause}"));
        }
        Ok(Box::new(SystemThread { handle, reports }))
    }

    fn wakeup(&self) -> Result<Box<dyn Wakeup>> {
        Ok(Box::new(EventFd::new()?))
    }

    fn notifier(&self) -> Box<dyn Notifier> {
        Box::new(CondvarNotifier::default())
    }

    fn spin_until(&self, limit: Duration, poll: &mut dyn FnMut() -> bool) -> bool {
        sys::thread::spin_until(limit, || poll().then_some(())).is_some()
    }
}

struct SystemThread {
    handle: JoinHandle<()>,
    /// It disconnects when the thread's work is done. Unlike a join, that can be awaited with a timeout.
    reports: Receiver<Result<(), String>>,
}

impl Thread for SystemThread {
    fn join(self: Box<Self>, countdown: &mut Countdown<'_>) -> bool {
        while let Some(wait) = countdown.next_wait() {
            if let Err(RecvTimeoutError::Disconnected) = self.reports.recv_timeout(wait) {
                let _ = self.handle.join();
                return true;
            }
        }
        false
    }
}

impl Wakeup for EventFd {
    fn wake(&self) {
        self.raise();
    }

    fn sleep(&self, disk: Option<BorrowedFd<'_>>, timeout: Option<Duration>) {
        let was_woken = wait_readable(self.fd(), disk, timeout);
        if was_woken {
            self.clear();
        }
    }
}

#[derive(Default)]
struct CondvarNotifier {
    /// It changes only under the lock, but callers that spin read it without.
    generation: AtomicU64,
    /// How many callers are asleep. With none, a notification needs no system call.
    sleepers: Mutex<usize>,
    changed: Condvar,
}

impl Notifier for CondvarNotifier {
    fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    fn notify_all(&self) {
        let sleepers = lock(&self.sleepers);
        self.generation.fetch_add(1, Ordering::Release);
        let has_sleepers = *sleepers > 0;
        drop(sleepers);
        if has_sleepers {
            self.changed.notify_all();
        }
    }

    fn sleep(&self, seen: u64, timeout: Option<Duration>) {
        let mut sleepers = lock(&self.sleepers);
        if self.generation() != seen {
            return;
        }
        *sleepers += 1;
        // Nothing that can panic runs under this lock.
        let mut sleepers = match timeout {
            None => self.changed.wait(sleepers).expect("the lock is never poisoned"),
            Some(timeout) => {
                self.changed.wait_timeout(sleepers, timeout).expect("the lock is never poisoned").0
            }
        };
        *sleepers -= 1;
    }
}
