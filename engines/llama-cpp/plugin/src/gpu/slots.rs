//! Room for experts on a GPU.

use anyhow::Result;
use understage::{Buffer, ExpertBank};

use crate::chain::group::ALIGNMENT;
use crate::host::Address;
use crate::host::gpu::{Gpu, GpuFailure, GpuMemory, upload};

/// CUDA reads up to 512 values past a matrix, and multiplies them by 0. So they must be finite: each plane has zeros behind it.
const ZEROS_BYTES: usize = 1024;

/// Where a layer's planes lie in a slot.
#[derive(Clone, PartialEq)]
pub struct SlotShape {
    /// Each one's offset and length.
    planes: Vec<(usize, usize)>,
    pub bytes: usize,
}

impl SlotShape {
    pub fn of(bank: &ExpertBank) -> Self {
        let mut bytes = 0;
        let mut place = |len: usize| {
            let start = bytes;
            bytes += (len + ZEROS_BYTES).next_multiple_of(ALIGNMENT);
            (start, len)
        };
        let planes = bank.planes().iter().map(|plane| place(plane.bytes())).collect();
        Self { planes, bytes }
    }
}

pub struct Slots {
    memory: GpuMemory,
    shape: SlotShape,
}

impl Slots {
    pub fn new(gpu: Gpu, shape: &SlotShape, count: usize) -> Result<Self, GpuFailure> {
        let memory = gpu.allocate(count * shape.bytes)?;
        memory.clear();
        Ok(Self { memory, shape: shape.clone() })
    }

    /// Makes these into so many slots of another shape, if they have the room. Nothing may be running on them.
    pub fn reshaped(mut self, shape: &SlotShape, count: usize) -> Option<Self> {
        if self.memory.len < count * shape.bytes {
            return None;
        }
        if self.shape != *shape {
            self.memory.clear();
            self.shape = shape.clone();
        }
        Some(self)
    }

    pub fn bytes(&self) -> usize {
        self.memory.len
    }

    pub fn planes(&self, slot: usize) -> Vec<Address> {
        assert!((slot + 1) * self.shape.bytes <= self.memory.len, "there is no such slot");
        self.shape
            .planes
            .iter()
            .map(|&(offset, _)| self.memory.start + (slot * self.shape.bytes + offset))
            .collect()
    }

    /// Uploads an expert of the layer that the shape is from.
    ///
    /// # Safety
    ///
    /// Nothing else is using the slot.
    pub unsafe fn fill(&self, slot: usize, planes: &[Buffer]) {
        let _span = tracing::debug_span!(parent: None, "upload");
        assert!(planes.iter().map(Buffer::len).eq(self.shape.planes.iter().map(|&(_, len)| len)));
        for (plane, to) in planes.iter().zip(self.planes(slot)) {
            // SAFETY: the caller's promise. The slot has room for the plane, which is in host memory and is leased.
            unsafe { upload(std::slice::from_raw_parts(plane.address() as *const u8, plane.len()), to) };
        }
    }
}
