//! The host as a device: a transfer is a copy, done at once.

use super::{Cargo, Link, Transfer};
use crate::error::{Result, error};

pub(super) struct HostLink<T> {
    ended: Vec<(T, Result<()>)>,
}

impl<T> HostLink<T> {
    pub fn new(capacity: usize) -> Self {
        Self { ended: Vec::with_capacity(capacity) }
    }
}

impl<T: Cargo> Link<T> for HostLink<T> {
    fn start(&mut self, mut cargo: T) {
        let outcome = match cargo.transfer() {
            Transfer::Planes { staging, reads, slot } => {
                for (read, plane) in reads.iter().zip(slot) {
                    let bytes = &staging.host()[read.staged_at..][..plane.len()];
                    plane.host_mut().copy_from_slice(bytes);
                }
                Ok(())
            }
            Transfer::Rows(_) => Err(error!(Device, "an engine on the host cannot write to device memory")),
        };
        self.ended.push((cargo, outcome));
    }

    fn reap(&mut self, ended: &mut Vec<(T, Result<()>)>) {
        ended.append(&mut self.ended);
    }

    fn close(&mut self) -> Result<()> {
        Ok(())
    }
}
