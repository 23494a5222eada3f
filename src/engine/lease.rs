//! The application's hold on some experts' slots.

use std::fmt;
use std::sync::Arc;

use super::Engine;
use crate::actor::{FencedRelease, Grant, KeeperMessage, Message};
use crate::device::{Accelerator, CudaStream, Fence, Stream};
use crate::error::{Result, error};
use crate::memory::Buffer;
use crate::memory::slots::Planes;
use crate::request::Acquire;
use crate::runtime::{CompletionQueue, Releaser};

thread_local! {
    /// Every lease that this thread has taken holds a clone.
    static TAKEN_HERE: Arc<()> = Arc::default();
}

/// Experts of one layer that stay in their slots until this is dropped.
///
/// Drop it only when whatever reads the slots has finished. On a GPU, [`Self::release_on`] sees to that.
/// It stays valid after its engine has closed.
pub struct Lease {
    grant: Grant,
    /// The stream that its drop releases it on.
    pub(super) stream: Option<Stream>,
    /// Set by [`Self::release_on`], for the drop.
    fence: Option<Box<dyn Fence>>,
    releaser: Releaser,
    completions: Arc<CompletionQueue>,
    accelerator: Option<Arc<dyn Accelerator>>,
    _taker: Option<Arc<()>>,
}

impl Lease {
    pub(super) fn new(grant: Grant, engine: &Engine) -> Self {
        Self {
            grant,
            stream: None,
            fence: None,
            releaser: engine.executor.releaser(),
            completions: engine.executor.completions().clone(),
            accelerator: engine.device.accelerator().cloned(),
            _taker: TAKEN_HERE.try_with(Arc::clone).ok(),
        }
    }

    /// Whether a lease that this thread took, from any engine, still exists. If the thread then sleeps until a
    /// submit that [waits for slots](Acquire::wait_for_slots) has ended, it may be waiting for itself.
    /// It is for the Python package, and is no part of the API.
    #[doc(hidden)]
    pub fn is_any_held_by_this_thread() -> bool {
        TAKEN_HERE.try_with(|mark| Arc::strong_count(mark) > 1).unwrap_or(true)
    }

    /// The expert ids that were asked for, untouched.
    pub fn ids(&self) -> &[u32] {
        &self.grant.ids
    }

    /// The slot of each of [`Self::ids`]. That of [`Acquire::NONE`] is the same value.
    pub fn slots(&self) -> &[u32] {
        &self.grant.slots
    }

    /// The slot of an expert, or `None` if this lease does not hold it.
    pub fn slot_of(&self, id: u32) -> Option<u32> {
        let index = self.ids().iter().position(|&held| held == id && id != Acquire::NONE)?;
        Some(self.slots()[index])
    }

    /// A slot's stored bytes, in the order of [`ExpertBank::planes`](crate::ExpertBank::planes), or
    /// `None` if this lease does not hold the slot.
    ///
    /// In packed slots, each lies in one of [`EngineInfo::slot_arrays`](crate::EngineInfo::slot_arrays).
    pub fn planes(&self, slot: u32) -> Option<&[Buffer]> {
        let held = &self.grant.held;
        held.binary_search_by_key(&slot, |(slot, _)| *slot).ok().map(|index| &held[index].1[..])
    }

    /// Releases it after the work that `stream` holds now, without waiting for that. Later acquires may
    /// choose its slots at once, and write to them only when the stream has got here.
    ///
    /// Call it outside any capture. After an error the lease is released too. Its slots then wait for the
    /// work that all the context's streams hold, and `stream` is not used again.
    pub fn release_on(mut self, stream: CudaStream) -> Result<()> {
        self.stream = None;
        self.completions.status.check_process()?;
        self.fence_on(stream.handle())
    }

    /// Releases all its slots but these, after the work that `stream` holds now. Call it at most once.
    /// It is for the Python package, whose views outlive their leases, and is no part of the API.
    #[doc(hidden)]
    pub fn keep_only(&mut self, slots: &[u32], stream: Option<CudaStream>) -> Result<()> {
        self.completions.status.check_process()?;
        let fenced = stream.map_or(Ok(()), |stream| self.fence_on(stream.handle()));
        let others = self.grant.held.extract_if(.., |(slot, _)| !slots.contains(slot)).collect();
        self.release(others);
        fenced
    }

    fn release(&mut self, held: Vec<(u32, Arc<Planes>)>) {
        let bank = self.grant.bank;
        let slots = held.iter().map(|(slot, _)| *slot).collect();
        let fenced = match self.fence.take() {
            Some(fence) => Some(FencedRelease::new(fence, bank, held)),
            None => {
                // An upload needs the memory to itself, and may start as soon as the message is sent.
                drop(held);
                None
            }
        };
        self.releaser.send(Message::LeaseKeeper(KeeperMessage::Released { bank, slots, fenced }));
    }

    fn fence_on(&mut self, stream: Stream) -> Result<()> {
        let Some(accelerator) = &self.accelerator else {
            return Err(error!(Request, "a lease on host slots has no stream to be released on"));
        };
        match accelerator.fence(stream) {
            Ok(fence) => self.fence = fence,
            Err(cause) => {
                // The stream may still be reading the slots.
                self.fence = Some(accelerator.fence_all_streams());
                return Err(cause);
            }
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.completions.status.is_inherited() {
            return;
        }
        if let Some(stream) = self.stream
            && let Err(cause) = self.fence_on(stream)
        {
            tracing::warn!("{cause}; the lease's slots wait for all the context's streams instead");
        }
        let held = std::mem::take(&mut self.grant.held);
        self.release(held);
        self.completions.return_lease();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("ids", &self.ids()).field("slots", &self.slots()).finish()
    }
}
