//! The host's hold on some experts' slots.

use std::fmt;
use std::sync::Arc;

use super::Engine;
use crate::actor::{Drain, Grant, KeeperMessage, Message};
use crate::device::cuda::Gpu;
use crate::device::{CudaStream, Fence};
use crate::error::{Result, error};
use crate::memory::Buffer;
use crate::runtime::{Mailbox, Router};

/// Experts of one layer that stay in their slots until this is dropped.
///
/// Drop it only when whatever reads the slots has finished. On a GPU, [`Self::release_on`] sees to that.
/// It stays valid after its engine has closed.
pub struct Lease {
    grant: Grant,
    /// Its bank, until it is released.
    unreleased: Option<usize>,
    /// Where dropping it releases it.
    pub(super) stream: Option<CudaStream>,
    router: Arc<Router>,
    mailbox: Arc<Mailbox>,
    gpu: Option<Arc<Gpu>>,
}

impl Lease {
    pub(super) fn new(grant: Grant, Engine { crew, target, .. }: &Engine) -> Self {
        Self {
            unreleased: Some(grant.bank),
            grant,
            stream: None,
            router: crew.router.clone(),
            mailbox: crew.mailbox.clone(),
            gpu: target.gpu().cloned(),
        }
    }

    /// The expert ids that were asked for, untouched.
    pub fn ids(&self) -> &[u32] {
        &self.grant.ids
    }

    /// The slot of each of [`Self::ids`].
    pub fn slots(&self) -> &[u32] {
        &self.grant.slots
    }

    /// The slot of an expert, or `None` if this lease does not hold it.
    pub fn slot_of(&self, id: u32) -> Option<u32> {
        self.ids().iter().position(|&held| held == id).map(|index| self.slots()[index])
    }

    /// A slot's stored bytes, in the order of [`ExpertBank::planes`](crate::ExpertBank::planes), or
    /// `None` if this lease does not hold the slot.
    ///
    /// Each lies in one of [`EngineInfo::slot_arrays`](crate::EngineInfo::slot_arrays).
    pub fn planes(&self, slot: u32) -> Option<&[Buffer]> {
        let held = &self.grant.held;
        held.binary_search_by_key(&slot, |(slot, _)| *slot).ok().map(|index| &held[index].1[..])
    }

    /// Releases it after the work that `stream` holds now, without waiting for that. Later acquires may
    /// choose its slots at once, and write to them only when the stream has got here.
    ///
    /// Call it outside any capture. The lease is released also after an error.
    pub fn release_on(mut self, stream: CudaStream) -> Result<()> {
        self.stream = None;
        self.mailbox.check_process()?;
        let gpu = self
            .gpu
            .as_ref()
            .ok_or_else(|| error!(Request, "a lease on host slots has no stream to be released on"));
        let fence = gpu?.fence(stream)?;
        self.release_behind(fence);
        Ok(())
    }

    /// Does nothing the second time.
    pub(crate) fn release_behind(&mut self, fence: Option<Box<dyn Fence>>) {
        let Some(bank) = self.unreleased.take().filter(|_| !self.mailbox.is_inherited()) else { return };
        let held = std::mem::take(&mut self.grant.held);
        let slots = held.iter().map(|(slot, _)| *slot).collect();
        // Without a fence the memory is let go here, before the keeper may load into it.
        let drain = fence.map(|fence| Drain::new(fence, held));
        self.router.submit(Message::LeaseKeeper(KeeperMessage::Released { bank, slots, drain }));
        self.mailbox.return_lease();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.stream.take_if(|_| self.mailbox.is_inherited());
        // If not even waiting for the stream works, the context is dead and runs nothing.
        let fence = self.stream.zip(self.gpu.as_ref()).and_then(|(stream, gpu)| gpu.fence(stream).ok()?);
        self.release_behind(fence);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("ids", &self.ids()).field("slots", &self.slots()).finish()
    }
}
