//! What the engine would learn of this machine when it opens.

use crate::config::Device;
use crate::device::{DeviceOptions, open_accelerator};
use crate::error::Result;
use crate::runtime::Placement;
use crate::sys::topology::cpus_by_node;
use crate::time::Timeouts;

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
