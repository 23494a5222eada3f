//! One expert on its way from the disk to its slot.

use tracing::Span;

use super::{KeeperMessage, Message, Outbox};
use crate::error::Result;
use crate::io::plan::PlaneRead;
use crate::memory::Buffer;
use crate::memory::slots::Planes;
use crate::request::Priority;

/// It belongs to no request: every acquire that needs the expert waits for the same load.
pub(crate) struct Load {
    pub(super) bank: usize,
    pub(super) slot: u32,
    pub(super) priority: Priority,
    pub(super) reads: Vec<PlaneRead>,
    pub(super) staging: Buffer,
    pub(super) planes: Planes,
    pub(super) span: Span,
}

impl Load {
    pub(super) fn end(self, outcome: Result<()>, outbox: &dyn Outbox) {
        outbox.send(Message::LeaseKeeper(KeeperMessage::Ended(self, outcome)));
    }
}
