//! What one GPU computes with: a stream, and working memory that grows with the batches.

use super::slots::{SlotShape, Slots};
use crate::chain::batch::Batch;
use crate::chain::group::{Layout, Share};
use crate::host::gpu::{Gpu, GpuFailure, GpuMemory, Stream};
use crate::host::{Address, Program, operations};

pub struct Worker {
    pub gpu: Gpu,
    // The stream is listed first, so that it has ended before the memory is freed.
    pub stream: Stream,
    working: Option<GpuMemory>,
    /// The slots that a prompt's experts pass through.
    pub banks: Option<Slots>,
}

impl Worker {
    pub fn new(gpu: Gpu) -> Result<Self, GpuFailure> {
        Ok(Self { gpu, stream: Stream::new(gpu)?, working: None, banks: None })
    }

    /// What it has allocated.
    pub fn bytes(&self) -> usize {
        self.working.as_ref().map_or(0, |memory| memory.len) + self.banks.as_ref().map_or(0, Slots::bytes)
    }

    /// Working memory of at least so many bytes, whose contents are undefined.
    pub fn working(&mut self, bytes: usize) -> Result<Address, GpuFailure> {
        self.stream.wait();
        let memory = self.working.take().filter(|memory| memory.len >= bytes);
        let memory = memory.map_or_else(|| self.gpu.allocate(bytes), Ok)?;
        Ok(self.working.insert(memory).start)
    }

    /// Makes the banks at least so many slots of this shape.
    pub fn shape_banks(&mut self, shape: &SlotShape, count: usize) -> Result<(), GpuFailure> {
        self.stream.wait();
        let banks = self.banks.take().and_then(|banks| banks.reshaped(shape, count));
        self.banks = Some(banks.map_or_else(|| Slots::new(self.gpu, shape, count), Ok)?);
        Ok(())
    }
}

/// Adds a group's steps, with a plain product for each expert. That is what every GPU has its best kernels for.
pub fn add_group(
    program: &mut Program<'_>,
    batch: &Batch<'_>,
    group: &[Share<'_>],
    layout: &Layout,
    [scratch, results]: [Address; 2],
) {
    batch.add_steps(program, layout, scratch, Some(results), |program, product| {
        // The parameters have the precision that the model asks for.
        let like = operations().product.with_parameters_of(&product.node);
        for [matrix, input, output] in product.tensors(group) {
            program.add(&like, output.as_matrix(), [matrix, input.as_matrix()]);
        }
    });
}
