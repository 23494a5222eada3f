//! One expert in staging: being read from the disk, cached, or being uploaded to a slot.

use tracing::Span;

use super::{KeeperMessage, Message, Outbox, SharedUrgency, Urgency};
use crate::error::Result;
use crate::io::plan::ExpertLayout;
use crate::memory::Buffer;
use crate::memory::slots::{Expert, Planes};
use crate::profile::StageTimer;

/// It belongs to no request: every acquire that needs the expert waits for the same load.
pub(crate) struct Load {
    pub(super) expert: Expert,
    pub(super) urgency: SharedUrgency,
    pub(super) layout: ExpertLayout,
    pub(super) staging: Buffer,
    pub(super) timer: StageTimer,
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
    pub(super) urgency: Urgency,
}

impl Fill {
    pub(super) fn end(self, outcome: Result<()>, outbox: &dyn Outbox) {
        outbox.send(Message::LeaseKeeper(KeeperMessage::Filled(self, outcome)));
    }
}
