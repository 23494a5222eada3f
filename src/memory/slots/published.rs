//! Which of a bank's experts have a slot, for any thread to read.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A bit for each expert. Only the lease-keeper sets them, and clones share them.
#[derive(Clone)]
pub(crate) struct ResidentBits(Arc<[AtomicU64]>);

impl ResidentBits {
    pub fn new(experts: u32) -> Self {
        Self((0..experts.div_ceil(64)).map(|_| AtomicU64::new(0)).collect())
    }

    pub(super) fn set(&self, id: u32, is_resident: bool) {
        let word = &self.0[id as usize / 64];
        let others = word.load(Relaxed) & !(1 << (id % 64));
        word.store(others | u64::from(is_resident) << (id % 64), Relaxed);
    }

    pub fn contains(&self, id: u32) -> bool {
        self.0[id as usize / 64].load(Relaxed) >> (id % 64) & 1 == 1
    }
}
