//! A lease that was released on a stream which may still be reading its slots.

use std::sync::Arc;

use super::SlotStore;
use crate::device::Fence;
use crate::error::Result;
use crate::memory::slots::Planes;

pub(crate) struct FencedRelease {
    /// `None` once it has been reached or waited for.
    fence: Option<Box<dyn Fence>>,
    bank: usize,
    slots: Vec<u32>,
    /// Keeps the slots' memory alive for the stream, even if the engine closes.
    memory: Vec<Arc<Planes>>,
}

impl FencedRelease {
    /// `held` is each of the lease's slots, with its memory.
    pub fn new(fence: Box<dyn Fence>, bank: usize, held: Vec<(u32, Arc<Planes>)>) -> Self {
        let (slots, memory) = held.into_iter().unzip();
        Self { fence: Some(fence), bank, slots, memory }
    }

    /// Keeps uploads out of the slots until [`Self::try_end`] succeeds.
    pub(super) fn begin(&self, store: &mut SlotStore) {
        for &slot in &self.slots {
            store.table_mut(self.bank).open_fence(slot);
        }
    }

    /// Lets uploads into the slots if the stream has reached the fence, and says whether it has. Drop this
    /// after `true`.
    pub(super) fn try_end(&mut self, store: &mut SlotStore) -> bool {
        if self.fence.as_ref().is_some_and(|fence| !fence.is_reached()) {
            return false;
        }
        self.fence = None;
        self.memory.clear();
        for slot in self.slots.drain(..) {
            store.table_mut(self.bank).close_fence(slot);
        }
        true
    }

    /// Waits for the stream. If that times out, it leaks the memory.
    pub(super) fn wait(&mut self) -> Result<()> {
        let Some(fence) = self.fence.take() else { return Ok(()) };
        let outcome = fence.wait();
        if outcome.is_err() {
            std::mem::forget(std::mem::take(&mut self.memory));
        }
        outcome
    }
}

impl Drop for FencedRelease {
    fn drop(&mut self) {
        if let Err(leak) = self.wait() {
            tracing::error!("{leak}");
        }
    }
}
