//! The host's hold on some experts' slots.

use std::fmt;
use std::sync::Arc;

use crate::actor::{Grant, KeeperMessage, Message, Outbox};
use crate::memory::Buffer;
use crate::runtime::{Crew, Mailbox, Router};

/// Experts of one layer that stay in their slots until this is dropped.
///
/// Drop it only when whatever reads the slots has finished: on a GPU, after the kernels have run,
/// not merely been launched. It stays valid after its engine has closed.
pub struct Lease {
    grant: Grant,
    router: Arc<Router>,
    mailbox: Arc<Mailbox>,
}

impl Lease {
    pub(super) fn new(grant: Grant, crew: &Crew) -> Self {
        Self { grant, router: crew.router.clone(), mailbox: crew.mailbox.clone() }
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
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The memory is let go before the keeper hears of it, and may then be loaded into.
        let slots = self.grant.held.drain(..).map(|(slot, _)| slot).collect();
        self.router.send(Message::LeaseKeeper(KeeperMessage::Released { bank: self.grant.bank, slots }));
        self.mailbox.return_lease();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("ids", &self.ids()).field("slots", &self.slots()).finish()
    }
}
