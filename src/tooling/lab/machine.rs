//! What the engine would learn of this machine when it opens.

use std::path::PathBuf;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::config::Device;
use crate::device::{DeviceOptions, open_accelerator};
use crate::error::Result;
use crate::runtime::Placement;
use crate::sys::Mapping;
use crate::sys::available::available_host_memory;
use crate::sys::topology::{block_device_path, cpus_by_node, node_of_device};
use crate::time::Timeouts;

/// The bytes that this process could still allocate, and the name of what limits them.
pub fn available_memory() -> Option<(u64, String)> {
    available_host_memory().map(|available| (available.bytes, available.source))
}

/// How many bytes this process may lock, or `None` if there is no limit.
pub fn lockable_bytes() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok().filter(|&(soft, _)| soft != RLIM_INFINITY)?;
    // CAP_IPC_LOCK lifts the limit, so try to lock more than it allows. The pages are never touched, so
    // trying costs no memory.
    let beyond = Mapping::new(limit.saturating_add(1 << 20) as usize).and_then(|pages| pages.lock());
    beyond.is_err().then_some(limit)
}

/// The sysfs folder of the drive with this device number. For a partition, that of its whole drive.
pub fn drive_folder(device: u64) -> Option<PathBuf> {
    let folder = block_device_path(device).canonicalize().ok()?;
    folder.ancestors().take(2).find(|folder| folder.join("queue").is_dir()).map(Into::into)
}

/// The NUMA node of a device's sysfs folder.
pub fn node_of(folder: &std::path::Path) -> Option<usize> {
    node_of_device(folder)
}

/// The node that an engine would choose, given the one nearest its GPU or drive.
pub fn chosen_node(nearest: Option<usize>) -> Result<usize> {
    Ok(Placement::choose(&cpus_by_node(), None, nearest)?.node)
}

/// What the driver says of a GPU.
#[derive(Debug)]
pub struct GpuFacts {
    /// Its PCI address, as sysfs spells it.
    pub pci_address: String,
    /// How much of its memory is free.
    pub free_bytes: u64,
    /// Whether it shares its memory with the CPU.
    pub is_integrated: bool,
}

/// Opens `cuda:0` as an engine would.
pub fn first_gpu() -> Result<GpuFacts> {
    let options =
        DeviceOptions { device: Device::Cuda(0), context: None, timeout: Timeouts::default().device };
    let gpu = open_accelerator(options)?.expect("a GPU is an accelerator");
    Ok(GpuFacts {
        pci_address: gpu.pci_address()?,
        free_bytes: gpu.free_bytes()?,
        is_integrated: gpu.is_integrated()?,
    })
}
