//! Changes how many slots are in use, and gives the memory of the others back.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam::queue::ArrayQueue;

use super::LeaseKeeper;
use crate::memory::HostMemory;
use crate::memory::slots::{Retiring, Size};

/// While slots are retired, their memory is given back in pieces of about this size.
const PIECE_BYTES: usize = 8 << 20;

/// A size for each table of slots.
pub(crate) struct Resize {
    pub sizes: Vec<Size>,
    pub how: Retiring,
}

/// One array of a table's slots, in host memory that the engine has allocated.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stripe {
    pub address: usize,
    /// The bytes from one slot to the next.
    pub stride: usize,
}

impl Stripe {
    pub fn addresses(&self, slots: &Range<usize>) -> Range<usize> {
        self.address + slots.start * self.stride..self.address + slots.end * self.stride
    }
}

/// What the lease-keeper shares with those who resize its slots.
pub(crate) struct SlotSizes {
    /// The latest request, until the lease-keeper takes it. It replaces an earlier one, so requests never pile up.
    pub wanted: ArrayQueue<Resize>,
    /// For each table, how many slots have their memory.
    pub in_use: Vec<AtomicUsize>,
    /// For each table, where its slots lie.
    pub stripes: Vec<Vec<Stripe>>,
    pub memory: Arc<dyn HostMemory>,
}

impl LeaseKeeper {
    pub(super) fn resize(&mut self) {
        let Some(Resize { sizes, how }) = self.shared.slot_sizes.wanted.pop() else { return };
        self.retiring = Some(how);
        for (index, size) in sizes.into_iter().enumerate() {
            self.store.table_at(index).resize(size);
        }
        self.retire_slots();
    }

    /// Retires the slots that should be and are idle. It stops early for a new request, which may be more urgent.
    pub(super) fn retire_slots(&mut self) {
        let Some(how) = self.retiring else { return };
        let shared = self.shared.clone();
        let sizes = &shared.slot_sizes;
        let mut is_settled = true;
        for (index, stripes) in sizes.stripes.iter().enumerate() {
            let piece =
                PIECE_BYTES.div_ceil(stripes.iter().map(|stripe| stripe.stride).sum::<usize>().max(1));
            let mut end = Some(self.store.table_at(index).len() as u32);
            while let Some(below) = end.filter(|_| !self.store.table_at(index).is_settled())
                && sizes.wanted.is_empty()
            {
                let (retired, evicted) = self.store.retire(index, below, piece, how);
                shared.counters.expert_evictions.add(evicted);
                self.discard(index, &retired);
                end = retired.last().copied();
                sizes.in_use[index].store(self.store.table_at(index).in_use(), Relaxed);
            }
            let table = self.store.table_at(index);
            sizes.in_use[index].store(table.in_use(), Relaxed);
            is_settled &= table.is_settled();
        }
        // Slots that were busy are few, so their experts are worth moving.
        self.retiring = (!is_settled).then_some(Retiring::Careful);
    }

    /// Gives back the memory of slots that have just been retired, the last first.
    fn discard(&mut self, index: usize, retired: &[u32]) {
        /// A page may have parts of several slots, so the retired neighbours within this many bytes are included.
        const REACH_BYTES: usize = 64 << 10;
        let SlotSizes { stripes, memory, .. } = &self.shared.slot_sizes;
        let table = self.store.table_at(index);
        for run in retired.chunk_by(|later, earlier| *later == earlier + 1) {
            let (first, last) = (run[run.len() - 1], run[0]);
            for stripe in &stripes[index] {
                let reach = REACH_BYTES.div_ceil(stripe.stride.max(1));
                let before = (0..first).rev().take(reach).take_while(|&slot| table.is_retired(slot)).count();
                let after = (last + 1..).take(reach).take_while(|&slot| table.is_retired(slot)).count();
                let slots = first as usize - before..last as usize + 1 + after;
                // SAFETY: these slots are retired, so only the table has their memory, and it needs none of the bytes.
                unsafe { memory.discard(stripe.addresses(&slots)) };
            }
        }
    }
}
