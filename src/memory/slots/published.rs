//! Which of a bank's experts are in memory, for any thread to read.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Bits for each expert. Only the lease-keeper sets them, and clones share them.
#[derive(Clone)]
pub(crate) struct ResidentBits {
    in_slot: Arc<[AtomicU64]>,
    /// What the application held on a GPU at the bank's latest acquire.
    elsewhere: Arc<[AtomicU64]>,
}

impl ResidentBits {
    pub fn new(experts: u32) -> Self {
        let words = || (0..experts.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        Self { in_slot: words(), elsewhere: words() }
    }

    pub(super) fn set(&self, id: u32, is_resident: bool) {
        let word = &self.in_slot[id as usize / 64];
        let others = word.load(Relaxed) & !(1 << (id % 64));
        word.store(others | u64::from(is_resident) << (id % 64), Relaxed);
    }

    pub fn set_elsewhere(&self, ids: &[u32]) {
        for (index, word) in (0..).zip(&*self.elsewhere) {
            let own = ids.iter().filter(|&id| id / 64 == index);
            word.store(own.fold(0, |bits, id| bits | 1 << (id % 64)), Relaxed);
        }
    }

    /// Whether it has a slot.
    pub fn contains(&self, id: u32) -> bool {
        is_set(&self.in_slot, id)
    }

    /// Whether it can be used without a read.
    pub fn is_in_memory(&self, id: u32) -> bool {
        self.contains(id) || is_set(&self.elsewhere, id)
    }
}

fn is_set(words: &[AtomicU64], id: u32) -> bool {
    words[id as usize / 64].load(Relaxed) >> (id % 64) & 1 == 1
}
