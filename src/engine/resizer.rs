//! Turns a number of bytes into a size for each group of slots, and tells the lease-keeper.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::Thread;

use super::plan::ExpertPlan;
use crate::actor::{KeeperMessage, Message, Resize, SharedState, Stripe};
use crate::lock::lock;
use crate::memory::slots::{Retiring, Size};
use crate::runtime::Router;

pub(super) struct Resizer {
    plan: ExpertPlan,
    router: Arc<Router>,
    shared: Arc<SharedState>,
    /// For each group, the slots that are to be in use.
    limits: Mutex<Vec<usize>>,
    /// For each group, how many experts those hold at once.
    capacities: Vec<AtomicUsize>,
    watcher: Mutex<Option<Thread>>,
}

impl Resizer {
    pub fn new(plan: ExpertPlan, router: Arc<Router>, shared: Arc<SharedState>) -> Self {
        let limits = Mutex::new(plan.groups.iter().map(|group| group.slots()).collect());
        let capacities = plan.groups.iter().map(|group| group.capacity.into()).collect();
        Self { plan, router, shared, limits, capacities, watcher: Mutex::default() }
    }

    /// Has each later resize unpark a thread.
    pub fn wake_on_change(&self, watcher: Thread) {
        *lock(&self.watcher) = Some(watcher);
    }

    /// Asks for as many slots as `bytes` hold, from the fewest that work to all. It returns what those take.
    pub fn resize(&self, bytes: u64, how: Retiring) -> u64 {
        let sizes = self.plan.sizes_within(bytes);
        let mut limits = lock(&self.limits);
        for ((Size { slots, spare }, limit), capacity) in sizes.iter().zip(&mut *limits).zip(&self.capacities)
        {
            *limit = *slots;
            capacity.store(slots - spare.total(), Relaxed);
        }
        // A request that is replaced has had its message sent.
        if self.shared.slot_sizes.wanted.force_push(Resize { sizes, how }).is_none() {
            self.router.submit(Message::LeaseKeeper(KeeperMessage::Resize));
        }
        lock(&self.watcher).iter().for_each(Thread::unpark);
        self.bytes_of(limits.iter().copied())
    }

    /// How many experts the bank's slots hold at once, at their present size.
    pub fn capacity(&self, bank: usize) -> usize {
        self.plan.group_of[bank].map_or(0, |group| self.capacities[group].load(Relaxed))
    }

    /// For each group, the slots that are to be in use.
    pub fn limits(&self) -> Vec<usize> {
        lock(&self.limits).clone()
    }

    /// For each group, the slots that have their memory now.
    pub fn in_use(&self) -> impl Iterator<Item = usize> {
        self.shared.slot_sizes.in_use.iter().map(|slots| slots.load(Relaxed))
    }

    pub fn stripes(&self, group: usize) -> &[Stripe] {
        &self.shared.slot_sizes.stripes[group]
    }

    /// The memory of so many slots in each group.
    pub fn bytes_of(&self, slots: impl IntoIterator<Item = usize>) -> u64 {
        self.plan.groups.iter().zip(slots).map(|(group, slots)| (slots * group.slot_bytes) as u64).sum()
    }

    /// What the slots would take if they were resized to `bytes`.
    pub fn bytes_within(&self, bytes: u64) -> u64 {
        self.bytes_of(self.plan.sizes_within(bytes).iter().map(|size| size.slots))
    }
}
