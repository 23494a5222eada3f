//! Slots that were released on a stream which has not passed the release yet.

use std::sync::Arc;

use crate::device::Fence;
use crate::error::Result;
use crate::memory::slots::Planes;

/// No upload can have the slots' memory while this shares it.
pub(crate) struct Drain {
    /// `None` once it has been waited for.
    fence: Option<Box<dyn Fence>>,
    held: Vec<(u32, Arc<Planes>)>,
}

impl Drain {
    pub fn new(fence: Box<dyn Fence>, held: Vec<(u32, Arc<Planes>)>) -> Self {
        Self { fence: Some(fence), held }
    }

    pub(super) fn is_over(&mut self) -> bool {
        self.fence.take_if(|fence| fence.has_passed());
        self.fence.is_none()
    }

    /// Leaks the memory if the stream never gets there.
    pub(super) fn wait(&mut self) -> Result<()> {
        let outcome = self.fence.take().map_or(Ok(()), |fence| fence.wait());
        outcome.inspect_err(|_| std::mem::forget(std::mem::take(&mut self.held)))
    }
}

impl Drop for Drain {
    fn drop(&mut self) {
        if let Err(leak) = self.wait() {
            tracing::error!("{leak}");
        }
    }
}
