//! One engine's slots, as the governor sees them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::config::Ceiling;
use crate::engine::resizer::Resizer;
use crate::lock::lock;
use crate::memory::Buffer;
use crate::memory::slots::Retiring;
use crate::sys::board::Slots;
use crate::sys::populate;

/// About so much is made resident between two readings.
const GROWTH_STEP_BYTES: usize = 8 << 20;

pub(in crate::engine) struct Member {
    resizer: Arc<Resizer>,
    pub(super) ceiling: Option<Ceiling>,
    /// Otherwise its slots are only counted.
    pub(super) is_elastic: bool,
    least: u64,
    most: AtomicU64,
    /// For each group, how many of its first slots are known to be resident. Without that, the process's own memory
    /// could not be told from theirs.
    resident: Mutex<Vec<usize>>,
    /// They keep the slots allocated.
    _windows: Vec<Buffer>,
}

impl Member {
    pub fn new(
        resizer: Arc<Resizer>,
        windows: Vec<Buffer>,
        ceiling: Option<Ceiling>,
        is_elastic: bool,
    ) -> Self {
        let most = resizer.bytes_within(u64::MAX);
        Self {
            least: if is_elastic { resizer.bytes_within(0) } else { most },
            most: most.into(),
            resident: Mutex::new(vec![0; resizer.limits().len()]),
            resizer,
            ceiling,
            is_elastic,
            _windows: windows,
        }
    }

    pub(super) fn limit_to(&self, bytes: u64) {
        self.most.store(self.resizer.bytes_within(bytes), Relaxed);
    }

    pub(super) fn slots(&self) -> Slots {
        let mut resident = lock(&self.resident);
        for (resident, in_use) in resident.iter_mut().zip(self.resizer.in_use()) {
            *resident = in_use.min(*resident);
        }
        let resident = self.resizer.bytes_of(resident.iter().copied());
        Slots { resident, least: self.least, most: self.most.load(Relaxed) }
    }

    /// What its slots have been told to take.
    pub(super) fn limit(&self) -> u64 {
        self.resizer.bytes_of(self.resizer.limits())
    }

    /// It returns the new limit.
    pub(super) fn resize(&self, bytes: u64, how: Retiring) -> u64 {
        self.resizer.resize(bytes, how)
    }

    /// Makes some more slots resident, because the first touch of a page costs several times its read. It says whether
    /// there were any.
    pub(super) fn populate(&self) -> bool {
        let limits = self.resizer.limits().into_iter().zip(self.resizer.in_use());
        let resident = lock(&self.resident).clone();
        let unfinished = limits.map(|(limit, in_use)| limit.min(in_use)).zip(resident).enumerate();
        // The first slots of every group are used first.
        let next = unfinished.filter(|(_, (end, start))| start < end).min_by_key(|(_, (_, start))| *start);
        let Some((group, (end, start))) = next else { return false };
        let stripes = self.resizer.stripes(group);
        let slot_bytes = stripes.iter().map(|stripe| stripe.stride).sum::<usize>().max(1);
        let slots = start..end.min(start + GROWTH_STEP_BYTES.div_ceil(slot_bytes));
        // On a kernel that cannot do this, pages that come later look like growth, and the slots shrink for it.
        stripes.iter().for_each(|stripe| drop(populate(stripe.addresses(&slots))));
        lock(&self.resident)[group] = slots.end;
        true
    }
}
