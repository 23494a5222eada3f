//! Launches the kernel that expands stored rows.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;

use super::Gpu;
use super::driver::call;
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::error::Result;
use crate::memory::Buffer;

const WARP: u32 = 32;
/// Up to this, each value has a thread, so that a row in host memory costs one trip over the bus.
const MAX_THREADS_PER_ROW: u32 = 256;

/// Matches the struct in expand_rows.cu.
#[repr(C)]
struct ExpandArguments {
    staged: u64,
    index: u64,
    values: u64,
    out: u64,
    tally: u64,
    flag: u64,
    stride: u64,
    heads: u32,
    row_bytes: u32,
    width: u32,
    codec: u32,
    value_bytes: u32,
    scale: f32,
}

/// One launch. The addresses are the device's.
pub(super) struct Expansion {
    pub rows: usize,
    pub index: usize,
    /// The address of a gate's count of lines, or 0 outside a gate. Lines beyond that count get zeros.
    pub tally: usize,
    /// The address of the flag that the stream has waited for, or else 0. If that is down, all lines get zeros.
    pub flag: usize,
    pub out: usize,
    pub stride: usize,
    pub lines: usize,
    pub heads: usize,
    pub dtype: Dtype,
}

/// What the kernel needs to know of a table.
pub(super) struct TableCodec {
    number: u32,
    scale: f32,
    width: usize,
    row_bytes: usize,
    values: Buffer,
}

impl TableCodec {
    pub fn upload(gpu: &Arc<Gpu>, table: &Table) -> Result<Self> {
        let bytes: Vec<u8> = table.codec.value_table().iter().flat_map(|bits| bits.to_le_bytes()).collect();
        let mut values = gpu.allocate_filled(bytes.len(), 0)?;
        if !bytes.is_empty() {
            // SAFETY: `blocking` makes the context current and waits for the copy.
            gpu.blocking(|stream| unsafe { gpu.copy(&bytes, &mut values, stream) })?;
        }
        Ok(Self {
            number: table.codec.kernel_number(),
            scale: table.codec.kernel_scale(),
            width: table.width(),
            row_bytes: table.row_bytes(Dtype::Raw),
            values,
        })
    }

    /// # Safety
    /// The context is current, and this value and all that `work` points to are kept until the kernel has run.
    pub unsafe fn launch(&self, gpu: &Gpu, work: &Expansion, stream: CUstream) -> Result<()> {
        let raw = work.dtype == Dtype::Raw;
        let mut arguments = ExpandArguments {
            staged: work.rows as u64,
            index: work.index as u64,
            values: self.values.address() as u64,
            out: work.out as u64,
            tally: work.tally as u64,
            flag: work.flag as u64,
            stride: work.stride as u64,
            heads: work.heads as u32,
            row_bytes: self.row_bytes as u32,
            width: if raw { self.row_bytes } else { self.width } as u32,
            codec: if raw { 0 } else { self.number },
            value_bytes: work.dtype.value_bytes() as u32,
            scale: self.scale,
        };
        let threads = arguments.width.next_multiple_of(WARP).min(MAX_THREADS_PER_ROW);
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        let parameters = parameters.as_mut_ptr();
        let blocks = (work.lines * work.heads) as u32;
        // SAFETY: the caller keeps the memory, and the driver copies the arguments during the launch.
        unsafe {
            call!(
                gpu.driver,
                cuLaunchKernel(gpu.kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, null_mut())
            )
        }
    }
}
