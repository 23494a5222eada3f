//! An engine's device once it is open, whether that is the host or an accelerator.

use std::path::PathBuf;
use std::sync::Arc;

use super::host::HostCopyQueue;
use super::{Accelerator, CopyQueue};
use crate::checkpoint::Table;
use crate::config::Device;
use crate::error::{Result, error};
use crate::memory::{Buffer, Pages};
use crate::sys::topology::pci_device_path;

pub(crate) struct DeviceContext {
    device: Device,
    /// `None` on the host.
    accelerator: Option<Arc<dyn Accelerator>>,
    /// Set once the accelerator has refused to register staging. Transfers are then synchronous.
    has_unregistered_staging: bool,
}

impl DeviceContext {
    pub fn new(device: Device, accelerator: Option<Arc<dyn Accelerator>>) -> Self {
        Self { device, accelerator, has_unregistered_staging: false }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn accelerator(&self) -> Option<&Arc<dyn Accelerator>> {
        self.accelerator.as_ref()
    }

    /// The accelerator, or an error which says that `what` needs one.
    pub fn accelerator_for(&self, what: &str) -> Result<&Arc<dyn Accelerator>> {
        self.accelerator()
            .ok_or_else(|| error!(Request, "{what} needs an engine on a GPU, but device is \"host\""))
    }

    /// The accelerator's folder in sysfs.
    pub fn sysfs_path(&self) -> Option<PathBuf> {
        Some(pci_device_path(&self.accelerator()?.pci_address().ok()?))
    }

    /// Memory on the accelerator, if there is one.
    pub fn allocate_on_accelerator(&self, len: usize) -> Result<Option<Buffer>> {
        self.accelerator().map(|accelerator| accelerator.allocate(len)).transpose()
    }

    /// Makes pages into a buffer that the accelerator's kernels can read.
    pub fn register(&self, mut pages: Box<dyn Pages>) -> Result<Buffer> {
        let registration = self.accelerator().map(|accelerator| accelerator.register(pages.bytes_mut()));
        Ok(Buffer::from_pages(pages, registration.transpose()?))
    }

    /// Makes pages into a source for transfers. They are registered, until the accelerator first refuses.
    pub fn staging(&mut self, mut pages: Box<dyn Pages>, warnings: &mut Vec<String>) -> Buffer {
        if let Some(accelerator) = &self.accelerator
            && !self.has_unregistered_staging
        {
            match accelerator.register(pages.bytes_mut()) {
                Ok(registration) => return Buffer::from_pages(pages, Some(registration)),
                Err(cause) => warnings.push(format!("{cause}; uploading synchronously instead")),
            }
            self.has_unregistered_staging = true;
        }
        Buffer::from_pages(pages, None)
    }

    /// A queue for up to `capacity` transfers at once, which can decode rows of `tables`. Make all staging
    /// first.
    pub fn copy_queue(
        &self,
        capacity: usize,
        tables: &[Table],
        warnings: &mut Vec<String>,
    ) -> Result<Box<dyn CopyQueue>> {
        let Some(accelerator) = self.accelerator() else { return Ok(Box::new(HostCopyQueue::default())) };
        let capacity = if self.has_unregistered_staging { 0 } else { capacity };
        accelerator.copy_queue(capacity, tables, warnings)
    }
}
