//! A lease that was released on a stream which may still be reading its slots.

use std::sync::Arc;

use super::SlotStore;
use crate::device::Fence;
use crate::error::{Result, error};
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
    /// after `true`. After an error the slots can never be filled again.
    pub(super) fn try_end(&mut self, store: &mut SlotStore) -> Result<bool> {
        if let Some(fence) = &mut self.fence {
            let Some(outcome) = fence.outcome() else { return Ok(false) };
            outcome.map_err(|cause| {
                error!(Device, "cannot tell when a released lease's slots are free: {cause}")
            })?;
        }
        self.fence = None;
        self.memory.clear();
        for slot in self.slots.drain(..) {
            store.table_mut(self.bank).close_fence(slot);
        }
        Ok(true)
    }

    /// Waits for the stream. If that fails or times out, it leaks the memory.
    pub fn wait(&mut self) -> Result<()> {
        let Some(mut fence) = self.fence.take() else { return Ok(()) };
        fence.wait().map_err(|cause| {
            std::mem::forget(std::mem::take(&mut self.memory));
            error!(Device, "{cause}; the slots' memory is leaked")
        })
    }
}

impl Drop for FencedRelease {
    fn drop(&mut self) {
        if let Err(leak) = self.wait() {
            tracing::error!("{leak}");
        }
    }
}
