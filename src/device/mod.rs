//! Where rows and experts end up: host memory or a CUDA device, behind one trait.

mod cuda;
mod host;

use std::path::PathBuf;
use std::sync::Arc;

use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::Device;
use crate::error::Result;
use crate::memory::{Buffer, Pages, Tile};
use crate::request::Priority;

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
}

/// Something that owns both ends of a transfer.
pub(crate) trait Cargo: Send + 'static {
    fn transfer(&mut self) -> Transfer<'_>;
    fn priority(&self) -> Priority;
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

/// An opened [`Device`].
pub(crate) enum Target {
    Host,
    Cuda(Arc<cuda::Gpu>),
}

impl Target {
    pub fn open(device: Device) -> Result<Self> {
        match device {
            Device::Host => Ok(Self::Host),
            Device::Cuda(ordinal) => cuda::Gpu::open(ordinal).map(Self::Cuda),
        }
    }

    fn gpu(&self) -> Option<&Arc<cuda::Gpu>> {
        match self {
            Self::Host => None,
            Self::Cuda(gpu) => Some(gpu),
        }
    }

    pub fn cuda_device(&self) -> Option<usize> {
        self.gpu().map(|gpu| gpu.ordinal)
    }

    /// The GPU's folder in sysfs.
    pub fn sysfs_path(&self) -> Option<PathBuf> {
        Some(PathBuf::from("/sys/bus/pci/devices").join(self.gpu()?.pci_address().ok()?))
    }

    pub fn free_device_bytes(&self) -> Result<Option<u64>> {
        self.gpu().map(|gpu| gpu.free_bytes()).transpose()
    }

    /// Memory on the GPU, if there is one.
    pub fn allocate_on_gpu(&self, len: usize) -> Result<Option<Buffer>> {
        self.gpu().map(|gpu| gpu.allocate(len)).transpose()
    }

    /// Makes pages into a source for transfers.
    pub fn staging(&self, pages: Pages) -> Result<Buffer> {
        let pin = self.gpu().map(|gpu| gpu.pin(&pages)).transpose()?;
        Ok(Buffer::from_pages(pages, pin))
    }

    /// A link for up to `capacity` transfers at once, which can decode rows of `tables`.
    pub fn link<T: Cargo>(&self, capacity: usize, tables: &[Table]) -> Result<Box<dyn Link<T>>> {
        Ok(match self {
            Self::Host => Box::new(host::HostLink::new()),
            Self::Cuda(gpu) => Box::new(cuda::CudaLink::new(gpu, capacity, tables)?),
        })
    }
}
