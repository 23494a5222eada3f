//! The host as a device: a transfer is a copy, made a piece at a time.

use super::{Cargo, Link, Transfer};
use crate::error::{Result, error};
use crate::memory::copy_past_cache;

/// Few enough that a reader on the same thread keeps its queue full, even while a slot's pages are
/// touched for the first time.
const BYTES_PER_STEP: usize = 512 << 10;

pub(super) struct HostLink<T> {
    cargo: Option<T>,
    plane: usize,
    /// Of that plane.
    copied: usize,
}

impl<T> HostLink<T> {
    pub fn new() -> Self {
        Self { cargo: None, plane: 0, copied: 0 }
    }
}

impl<T: Cargo> HostLink<T> {
    /// Returns the transfer's outcome once it has one.
    fn copy_some(&mut self) -> Option<Result<()>> {
        let Transfer::Planes { staging, staged_at, slot } = self.cargo.as_mut()?.transfer() else {
            return Some(Err(error!(Device, "an engine on the host cannot write to device memory")));
        };
        let mut allowance = BYTES_PER_STEP;
        while let Some(plane) = slot.get_mut(self.plane) {
            let rest = &mut plane.host_mut()[self.copied..];
            let len = rest.len().min(allowance);
            copy_past_cache(&staging.host()[staged_at[self.plane] + self.copied..][..len], &mut rest[..len]);
            if len < rest.len() {
                self.copied += len;
                return None;
            }
            (self.plane, self.copied, allowance) = (self.plane + 1, 0, allowance - len);
        }
        Some(Ok(()))
    }
}

impl<T: Cargo> Link<T> for HostLink<T> {
    fn has_room(&self) -> bool {
        self.cargo.is_none()
    }

    fn start(&mut self, cargo: T) {
        *self = Self { cargo: Some(cargo), ..Self::new() };
    }

    fn advance(&mut self, ended: &mut Vec<(T, Result<()>)>) -> bool {
        let busy = self.cargo.is_some();
        if let Some(outcome) = self.copy_some() {
            ended.extend(self.cargo.take().map(|cargo| (cargo, outcome)));
        }
        busy
    }

    fn close(&mut self) -> Result<()> {
        #[cfg(test)]
        crate::sim::with(|world| world.reach(crate::sim::Phase::TransfersAwaited));
        Ok(())
    }
}
