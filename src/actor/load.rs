//! One expert on its way to a slot: being read from the disk, cached in staging, or being uploaded from there.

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
    /// One for all the layout's runs, or one for each. Each is a whole allocation.
    pub(super) buffers: Vec<Buffer>,
    /// The slot that the buffers belong to. Without one, the only buffer is staging.
    pub(super) slot: Option<u32>,
    pub(super) timer: StageTimer,
    pub(super) span: Span,
}

impl Load {
    /// Cuts off the memory for the next `len` bytes of a run, with their padding.
    pub(super) fn split_for_read(&mut self, run: usize, len: usize, staging_unit: usize) -> Buffer {
        match &mut self.buffers[..] {
            [all] if !self.layout.staged_at.is_empty() => all.split_to(len.next_multiple_of(staging_unit)),
            each => each[run].split_to(len),
        }
    }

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
