//! Asynchronous copies and decoding on a CUDA device, each fenced by an event.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUstream;

use super::driver::call;
use super::event::Event;
use super::kernel::{Expansion, TableCodec};
use super::{Gpu, Lane};
use crate::checkpoint::Table;
use crate::device::{Cargo, Link, RowTransfer, Transfer, wait_patiently};
use crate::error::{Result, error};
use crate::io::PATIENCE;
use crate::memory::Buffer;

pub(crate) struct CudaLink<T: Cargo> {
    // Events are listed first because they are destroyed before any memory is freed.
    idle: Vec<Event>,
    flying: Vec<(Event, T)>,
    ended: Vec<(T, Result<()>)>,
    tables: Vec<TableCodec>,
    gpu: Arc<Gpu>,
}

impl<T: Cargo> CudaLink<T> {
    /// With a capacity of 0, or where events cannot be had, each transfer is waited for.
    pub fn new(gpu: &Arc<Gpu>, capacity: usize, tables: &[Table], warn: impl FnOnce(String)) -> Result<Self> {
        let tables = tables.iter().map(|table| TableCodec::upload(gpu, table)).collect::<Result<_>>()?;
        let idle = (0..capacity).map(|_| gpu.event()).collect::<Result<_>>().unwrap_or_else(|cause| {
            gpu.destroy_idle_events();
            warn(format!("{cause}; uploading synchronously instead"));
            Vec::new()
        });
        gpu.uploads_block.store(idle.is_empty(), Relaxed);
        Ok(Self {
            idle,
            flying: Vec::with_capacity(capacity),
            ended: Vec::with_capacity(capacity),
            tables,
            gpu: gpu.clone(),
        })
    }

    fn stream_for(&self, cargo: &T) -> CUstream {
        self.gpu.stream(if cargo.is_urgent() { Lane::Decode } else { Lane::Prefill })
    }

    /// # Safety
    /// The cargo must be kept until the device has finished with it, also after an error.
    unsafe fn enqueue(&self, cargo: &mut T) -> Result<()> {
        let (_current, stream) = (self.gpu.enter()?, self.stream_for(cargo));
        match cargo.transfer() {
            Transfer::Planes { staging, staged_at, slot } => {
                staged_at.iter().zip(slot).try_for_each(|(&at, plane)| {
                    // SAFETY: the cargo owns both ends, and the caller keeps it.
                    unsafe { self.gpu.copy(&staging.host()[at..][..plane.len()], plane, stream) }
                })
            }
            // SAFETY: the context is current, and the caller keeps the cargo.
            Transfer::Rows(rows) => unsafe { self.expand(rows, stream) },
        }
    }

    /// # Safety
    /// As for [`Self::enqueue`], with the context current.
    unsafe fn expand(&self, rows: RowTransfer<'_>, stream: CUstream) -> Result<()> {
        let work = Expansion {
            rows: rows.pinned_rows.and_then(Buffer::mapped_address).unwrap_or(rows.mirror.address()),
            index: rows.mirror.address() + rows.index_at,
            tally: 0,
            out: rows.tile.address(),
            stride: rows.tile.stride(),
            lines: rows.tile.lines(),
            heads: rows.heads,
            dtype: rows.dtype,
        };
        let staged = &rows.staging.host()[..rows.index_at + size_of::<u32>() * work.lines * work.heads];
        let host_event = rows.order.map(|order| &order.event);
        // SAFETY: the kernel reads the mirror or the pinned table and writes the tile, which the caller keeps.
        unsafe {
            self.gpu.copy(staged, rows.mirror, stream)?;
            host_event.map_or(Ok(()), |event| event.hold(stream))?;
            self.tables[rows.table].launch(&self.gpu, &work, stream)?;
        }
        host_event.map_or(Ok(()), |event| event.record(stream))
    }

    /// Ends a transfer that has no event to be trusted, by waiting for its stream.
    fn drain(&mut self, cargo: T, outcome: Result<()>) {
        let _current = self.gpu.enter();
        // SAFETY: the stream is ours. If this fails, the context is dead and runs nothing.
        let drained = unsafe { call!(self.gpu.driver, cuStreamSynchronize(self.stream_for(&cargo))) };
        self.ended.push((cargo, outcome.and(drained)));
    }

    fn poll(&mut self) {
        for index in (0..self.flying.len()).rev() {
            let Some(outcome) = self.flying[index].0.outcome() else { continue };
            let (event, cargo) = self.flying.swap_remove(index);
            self.idle.push(event);
            if outcome.is_ok() { self.ended.push((cargo, outcome)) } else { self.drain(cargo, outcome) }
        }
    }
}

impl<T: Cargo> Link<T> for CudaLink<T> {
    fn has_room(&self) -> bool {
        !self.idle.is_empty() || self.flying.is_empty()
    }

    fn start(&mut self, mut cargo: T) {
        // SAFETY: the cargo is kept in `flying` until its event fires, or `drain` waits for the stream.
        let enqueued = unsafe { self.enqueue(&mut cargo) };
        let outcome = enqueued
            .and_then(|()| self.idle.last().map_or(Ok(()), |event| event.record(self.stream_for(&cargo))));
        match self.idle.pop_if(|_| outcome.is_ok()) {
            Some(event) => {
                cargo.enqueued();
                self.flying.push((event, cargo));
            }
            None => self.drain(cargo, outcome),
        }
    }

    fn advance(&mut self, ended: &mut Vec<(T, Result<()>)>) -> bool {
        self.poll();
        ended.append(&mut self.ended);
        !ended.is_empty()
    }

    fn close(&mut self) -> Result<()> {
        let has_landed = wait_patiently(|| {
            self.poll();
            self.flying.is_empty()
        });
        if !has_landed {
            let stuck = self.flying.len();
            std::mem::forget((std::mem::take(&mut self.flying), std::mem::take(&mut self.tables)));
            return Err(error!(
                Device,
                "{stuck} transfers did not end within {PATIENCE:?}; their memory is leaked"
            ));
        }
        self.idle.clear();
        self.gpu.destroy_idle_events();
        Ok(())
    }
}

impl<T: Cargo> Drop for CudaLink<T> {
    fn drop(&mut self) {
        // An explicit `close` has already reported any failure.
        let _ = self.close();
    }
}
