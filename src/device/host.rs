//! The host as a device: a transfer is a copy, made a piece at a time.

use super::{CopyQueue, EndedTransfer, Transfer, TransferOwner};
use crate::error::{Result, error};
use crate::memory::copy_past_cache;

/// Few enough that a reader on the same thread keeps its queue full, even while a slot's pages are
/// touched for the first time.
const BYTES_PER_STEP: usize = 512 << 10;

/// It runs one transfer at a time.
#[derive(Default)]
pub(super) struct HostCopyQueue {
    owner: Option<Box<dyn TransferOwner>>,
    /// The plane that is being copied.
    plane: usize,
    /// The bytes of that plane that are done.
    copied: usize,
}

impl HostCopyQueue {
    /// Returns the transfer's outcome once it has one.
    fn copy_some(&mut self, transfer: Transfer<'_>) -> Option<Result<()>> {
        let Transfer::Planes { staging, staged_at, slot } = transfer else {
            return Some(Err(error!(Device, "an engine on the host cannot write to device memory")));
        };
        let mut budget = BYTES_PER_STEP;
        while let Some(plane) = slot.get_mut(self.plane) {
            let rest = &mut plane.host_mut()[self.copied..];
            let len = rest.len().min(budget);
            copy_past_cache(&staging.host()[staged_at[self.plane] + self.copied..][..len], &mut rest[..len]);
            if len < rest.len() {
                self.copied += len;
                return None;
            }
            budget -= len;
            self.plane += 1;
            self.copied = 0;
        }
        Some(Ok(()))
    }
}

impl CopyQueue for HostCopyQueue {
    fn has_room(&self) -> bool {
        self.owner.is_none()
    }

    fn start(&mut self, owner: Box<dyn TransferOwner>) {
        *self = Self { owner: Some(owner), plane: 0, copied: 0 };
    }

    fn advance(&mut self, ended: &mut Vec<EndedTransfer>) -> bool {
        let Some(mut owner) = self.owner.take() else { return false };
        match self.copy_some(owner.transfer()) {
            Some(outcome) => ended.push(EndedTransfer { owner, outcome }),
            None => self.owner = Some(owner),
        }
        true
    }

    fn close(&mut self) -> Result<()> {
        Ok(())
    }
}
