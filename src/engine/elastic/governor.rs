//! The one thread in a process that measures memory and resizes the engines' slots. It runs while any has joined.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::member::Member;
use super::meter::Meter;
use crate::engine::plan::{Allowance, Reading, share_of};
use crate::error::{Result, error};
use crate::lock::lock;
use crate::memory::slots::Retiring;
use crate::sys::activity::{Alarm, wake};
use crate::sys::board::{Page, Slots};
use crate::sys::process::release_free_heap;
use crate::sys::thread;

/// Slots that have shrunk wait so long before they grow, because what took the memory may not have finished.
const CALM: Duration = Duration::from_secs(2);
/// The least time between two readings: while memory is being taken, and otherwise.
const BRISK_INTERVAL: Duration = Duration::from_millis(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(12);
const MAX_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Governor {
    process: u32,
    members: Mutex<Vec<Arc<Member>>>,
    /// It is locked for the whole of joining and of leaving.
    thread: Mutex<Option<JoinHandle<()>>>,
    /// Whether the last reading left even the fewest slots too little room.
    is_short: AtomicBool,
}

/// A forked child gets a new one, because it lacks the thread, which may have held the locks.
fn governor() -> &'static Governor {
    static CURRENT: AtomicPtr<Governor> = AtomicPtr::new(std::ptr::null_mut());
    let process = std::process::id();
    loop {
        let current = CURRENT.load(Acquire);
        // SAFETY: it is null, or comes from a box that is never freed.
        if let Some(own) = unsafe { current.as_ref() }.filter(|governor| governor.process == process) {
            return own;
        }
        let new = Box::into_raw(Box::new(Governor { process, ..Governor::default() }));
        let _ = CURRENT.compare_exchange(current, new, AcqRel, Acquire);
    }
}

/// The slots of all the members.
pub(super) fn slots() -> Slots {
    lock(&governor().members).iter().map(|member| member.slots()).sum()
}

pub(super) fn is_short() -> bool {
    governor().is_short.load(Relaxed)
}

/// An engine's slots are governed while this exists.
pub(in crate::engine) struct Membership(Arc<Member>);

impl Membership {
    /// Elastic slots start with at most `first_bytes`.
    pub fn new(member: Member, first_bytes: u64) -> Result<Self> {
        if member.is_elastic {
            member.resize(first_bytes, Retiring::Urgent);
        }
        let (governor, member) = (governor(), Arc::new(member));
        let mut thread = lock(&governor.thread);
        lock(&governor.members).push(member.clone());
        match &*thread {
            Some(running) => wake(running),
            None => {
                let started = thread::spawn("us-memory", || Watch::new().run(governor)).map_err(|cause| {
                    lock(&governor.members).clear();
                    error!(Capacity, "cannot start the thread that follows the memory: {cause}")
                        .caused_by(&cause)
                });
                *thread = Some(started?);
            }
        }
        Ok(Self(member))
    }

    /// Sets a ceiling for elastic slots, and says whether they are.
    pub fn limit_to(&self, bytes: u64) -> bool {
        if self.0.is_elastic {
            self.0.limit_to(bytes);
            lock(&governor().thread).iter().for_each(wake);
        }
        self.0.is_elastic
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let governor = governor();
        let mut thread = lock(&governor.thread);
        let mut members = lock(&governor.members);
        members.retain(|member| !Arc::ptr_eq(member, &self.0));
        let is_last = members.is_empty();
        drop(members);
        if let Some(running) = thread.take_if(|_| is_last) {
            wake(&running);
            let _ = running.join();
        }
    }
}

/// What the thread remembers from one reading to the next.
struct Watch {
    meter: Meter,
    shrunk_at: Option<Instant>,
    /// The least that the process has held beside its slots, since its free heap was last given back.
    lowest_rest: u64,
    last_allowed: u64,
}

impl Watch {
    fn new() -> Self {
        Self { meter: Meter::new(), shrunk_at: None, lowest_rest: u64::MAX, last_allowed: 0 }
    }

    fn run(mut self, governor: &Governor) {
        let alarm = Alarm::new();
        let mut max_age = Duration::ZERO;
        loop {
            let members = lock(&governor.members).clone();
            if members.is_empty() {
                break;
            }
            // The latest model's figure stands for the process.
            let ceiling = members.iter().rev().find_map(|member| member.ceiling);
            let own_slots = || members.iter().map(|member| member.slots()).sum();
            let reading = self.meter.read(
                ceiling.and_then(|ceiling| ceiling.figure),
                std::mem::take(&mut max_age),
                own_slots,
            );
            Page::own().inspect(|page| page.publish(reading.own));
            let allowance = reading.allowance();
            governor.is_short.store(allowance.bytes <= reading.own.least, Relaxed);
            self.resize(&members, reading.own, allowance);
            if ceiling.is_some() {
                self.release_heap(&reading, allowance);
            }
            let is_falling = allowance.bytes < self.last_allowed.saturating_sub(allowance.tolerance / 4);
            self.last_allowed = allowance.bytes;
            if allowance.is_urgent || !members.iter().any(|member| member.populate()) {
                drop(members);
                let is_brisk = is_falling
                    || reading.own.resident > allowance.bytes.max(reading.own.least) + allowance.tolerance;
                let [computing, waiting] = reading.intervals();
                let least_wait = if is_brisk { BRISK_INTERVAL } else { IDLE_INTERVAL };
                let waiting = waiting.clamp(least_wait, MAX_INTERVAL);
                max_age = if is_brisk { Duration::ZERO } else { waiting / 2 };
                alarm.sleep(computing.clamp(BRISK_INTERVAL, MAX_INTERVAL), waiting);
            }
        }
        Page::own().inspect(|page| page.publish(Slots::default()));
        governor.is_short.store(false, Relaxed);
    }

    fn resize(&mut self, members: &[Arc<Member>], all: Slots, allowance: Allowance) {
        let Allowance { bytes, tolerance, is_urgent } = allowance;
        let is_calm = self.shrunk_at.is_none_or(|at| at.elapsed() > CALM);
        for member in members.iter().filter(|member| member.is_elastic) {
            let (slots, limit) = (member.slots(), member.limit());
            let target = share_of(bytes, slots, all).min(slots.most);
            let is_to_shrink = target.saturating_add(tolerance) < limit || limit > slots.most;
            // A careful shrinking that is still under way is too slow by now.
            if is_to_shrink || is_urgent && target < slots.resident {
                member
                    .resize(target.min(limit), if is_urgent { Retiring::Urgent } else { Retiring::Careful });
                // Giving up memory that was never taken is no sign of a shortage.
                if target < slots.resident {
                    self.shrunk_at = Some(Instant::now());
                }
            } else if is_calm && target > limit && (target - limit > tolerance || target == slots.most) {
                member.resize(target, Retiring::Careful);
            }
        }
    }

    /// When the process grows at the slots' cost, much of that may be memory that it has freed.
    fn release_heap(&mut self, reading: &Reading, allowance: Allowance) {
        let rest = reading.held.saturating_sub(reading.own.resident);
        self.lowest_rest = self.lowest_rest.min(rest);
        if rest - self.lowest_rest > 4 * allowance.tolerance && allowance.bytes < reading.own.most {
            release_free_heap();
            self.lowest_rest = u64::MAX;
        }
    }
}
