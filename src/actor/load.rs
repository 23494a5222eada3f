//! One expert in staging: on its way from the disk, at rest, or on its way to a slot.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use tracing::Span;

use super::{KeeperMessage, Message, Outbox};
use crate::error::Result;
use crate::io::plan::ExpertLayout;
use crate::memory::Buffer;
use crate::memory::slots::{Expert, Planes};
use crate::request::Priority;

/// How much a read is wanted, the most first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// Nobody wants it. It comes first because ending it takes no disk time and frees its memory.
    Withdrawn,
    Decode,
    Prefill,
    Hint,
}

impl From<Priority> for Urgency {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Decode => Self::Decode,
            Priority::Prefill => Self::Prefill,
        }
    }
}

/// An urgency that can rise while the reader has the work. The reader needs no wake-up for that: it
/// holds work back only while it has reads in flight.
#[derive(Clone)]
pub(crate) struct Demand(Arc<AtomicU8>);

impl Demand {
    pub fn new(urgency: Urgency) -> Self {
        Self(Arc::new(AtomicU8::new(urgency as u8)))
    }

    pub fn raise(&self, urgency: Urgency) {
        self.0.fetch_min(urgency as u8, Relaxed);
    }

    pub fn urgency(&self) -> Urgency {
        [Urgency::Withdrawn, Urgency::Decode, Urgency::Prefill, Urgency::Hint]
            [usize::from(self.0.load(Relaxed))]
    }
}

/// It belongs to no request: every acquire that needs the expert waits for the same load.
pub(crate) struct Load {
    pub(super) expert: Expert,
    pub(super) demand: Demand,
    pub(super) layout: ExpertLayout,
    pub(super) staging: Buffer,
    pub(super) span: Span,
}

impl Load {
    pub(super) fn end(self, outcome: Result<()>, outbox: &dyn Outbox) {
        outbox.send(Message::LeaseKeeper(KeeperMessage::Read(self, outcome)));
    }
}

/// A load together with the slot that it goes into.
pub(crate) struct Fill {
    pub(super) load: Load,
    pub(super) slot: u32,
    pub(super) planes: Planes,
    pub(super) priority: Priority,
}

impl Fill {
    pub(super) fn end(self, outcome: Result<()>, outbox: &dyn Outbox) {
        outbox.send(Message::LeaseKeeper(KeeperMessage::Filled(self, outcome)));
    }
}
