//! Where rows and experts end up: host memory or a CUDA device, behind one trait.

pub(crate) mod cuda;
mod host;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

pub use cuda::CudaStream;
pub(crate) use cuda::StreamOrder;

use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::Device;
use crate::error::{Result, ensure, error};
use crate::io::PATIENCE;
use crate::memory::{Buffer, Pages, Tile};

/// In a batch's index, a row of zeros.
pub(crate) const BLANK_ROW: u32 = u32::MAX;

/// One move from staging to its destination.
pub(crate) enum Transfer<'a> {
    /// An expert's planes into its slot.
    Planes { staging: &'a Buffer, staged_at: &'a [usize], slot: &'a mut [Buffer] },
    /// Stored rows to the device, where they are decoded into the tile.
    Rows(RowTransfer<'a>),
}

pub(crate) struct RowTransfer<'a> {
    /// The distinct rows and then, at `index_at`, a u32 for each output row that picks one.
    pub staging: &'a Buffer,
    pub index_at: usize,
    /// A pinned table, whose rows the index picks instead.
    pub pinned_rows: Option<&'a Buffer>,
    /// Device memory as large as `staging`.
    pub mirror: &'a mut Buffer,
    pub tile: &'a mut Tile,
    pub table: usize,
    pub heads: usize,
    pub dtype: Dtype,
    pub order: Option<&'a StreamOrder>,
}

/// Something that owns both ends of a transfer.
pub(crate) trait Cargo: Send + 'static {
    fn transfer(&mut self) -> Transfer<'_>;
    fn is_urgent(&self) -> bool;
    /// The transfer is in the device's queue, and will not be asked for again.
    fn enqueued(&mut self);
}

/// Runs transfers. It owns each cargo until the device has finished with its memory.
pub(crate) trait Link<T>: Send {
    fn has_room(&self) -> bool;

    /// The link must have room.
    fn start(&mut self, cargo: T);

    /// Collects what has ended, in any order, without waiting. It says whether it did any work.
    fn advance(&mut self, ended: &mut Vec<(T, Result<()>)>) -> bool;

    /// Waits for the device, then destroys the link's events. The cargo stays until the drop, or is
    /// leaked if the device never answers.
    fn close(&mut self) -> Result<()>;
}

/// A point in a consumer's work.
pub(crate) trait Fence: Send {
    fn has_passed(&self) -> bool;

    fn wait(&self) -> Result<()> {
        ensure!(
            wait_patiently(|| self.has_passed()),
            Device,
            "a stream did not pass a lease's release within {PATIENCE:?}; the slots' memory is leaked"
        );
        Ok(())
    }
}

/// Says whether it happened in time.
fn wait_patiently(mut has_happened: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !has_happened() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

/// An opened [`Device`].
pub(crate) struct Target {
    device: Device,
    gpu: Option<Arc<cuda::Gpu>>,
    /// Set once the driver has refused to pin staging.
    is_pageable: OnceLock<()>,
    warnings: Mutex<Vec<String>>,
}

impl Target {
    /// `host_context` is a `CUcontext` that outlives all that comes from the result.
    pub fn open(device: Device, host_context: Option<usize>) -> Result<Self> {
        ensure!(
            device != Device::Host || host_context.is_none(),
            Config,
            "a CUDA context is given, but device is \"host\""
        );
        let ordinal = device.cuda_ordinal();
        #[cfg(test)]
        let ordinal = ordinal.filter(|_| !crate::sim::is_active());
        let gpu = ordinal.map(|ordinal| cuda::Gpu::open(ordinal, host_context)).transpose()?;
        Ok(Self { device, gpu, is_pageable: OnceLock::new(), warnings: Mutex::default() })
    }

    pub fn gpu(&self) -> Option<&Arc<cuda::Gpu>> {
        self.gpu.as_ref()
    }

    /// The GPU, for something that makes no sense without one.
    pub fn gpu_for(&self, what: &str) -> Result<&Arc<cuda::Gpu>> {
        self.gpu().ok_or_else(|| error!(Request, "{what} needs an engine on a GPU, but device is \"host\""))
    }

    pub fn cuda_device(&self) -> Option<usize> {
        self.device.cuda_ordinal()
    }

    /// The GPU's folder in sysfs.
    pub fn sysfs_path(&self) -> Option<PathBuf> {
        Some(PathBuf::from("/sys/bus/pci/devices").join(self.gpu()?.pci_address().ok()?))
    }

    /// Memory on the GPU, if there is one.
    pub fn allocate_on_gpu(&self, len: usize) -> Result<Option<Buffer>> {
        #[cfg(test)]
        if crate::sim::is_active() {
            return self.cuda_device().map(|_| crate::sim::device::allocate(len)).transpose();
        }
        self.gpu().map(|gpu| gpu.allocate(len)).transpose()
    }

    /// Makes pages into memory that a GPU's kernels can read.
    pub fn register(&self, pages: Pages) -> Result<Buffer> {
        let pin = self.gpu().map(|gpu| gpu.pin(&pages)).transpose()?;
        Ok(Buffer::from_pages(pages, pin))
    }

    /// Makes pages into a source for transfers, pinned for as long as the driver allows that.
    pub fn staging(&self, pages: Pages) -> Buffer {
        let pinned = self.gpu().filter(|_| self.is_pageable.get().is_none()).map(|gpu| gpu.pin(&pages));
        let pin = pinned.transpose().unwrap_or_else(|cause| {
            self.is_pageable.get_or_init(|| self.warn(format!("{cause}; uploading synchronously instead")));
            None
        });
        Buffer::from_pages(pages, pin)
    }

    /// A link for up to `capacity` transfers at once, which can decode rows of `tables`. It is made
    /// after the staging.
    pub fn link<T: Cargo>(&self, capacity: usize, tables: &[Table]) -> Result<Box<dyn Link<T>>> {
        #[cfg(test)]
        if crate::sim::is_active() && self.device != Device::Host {
            return Ok(Box::new(crate::sim::device::SimulatedLink::new(capacity, tables)));
        }
        let Some(gpu) = self.gpu() else { return Ok(Box::new(host::HostLink::new())) };
        let capacity = if self.is_pageable.get().is_some() { 0 } else { capacity };
        Ok(Box::new(cuda::CudaLink::new(gpu, capacity, tables, |warning| self.warn(warning))?))
    }

    fn warn(&self, warning: String) {
        self.warnings.lock().unwrap_or_else(PoisonError::into_inner).push(warning);
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
