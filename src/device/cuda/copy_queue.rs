//! Asynchronous copies and decoding on a GPU. An event marks the end of each transfer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUstream;

use super::driver::call;
use super::event::Event;
use super::kernel::{Expansion, TableCodec};
use super::{Gpu, Lane};
use crate::checkpoint::Table;
use crate::device::{CopyQueue, EndedTransfer, RowTransfer, Stream, Transfer, TransferOwner};
use crate::error::{Result, error};
use crate::memory::Buffer;

/// Up to this many rows of a pinned table, the kernel reads the index from host memory. Copying it to the
/// GPU first would take longer than the kernel does.
const MAX_UNCOPIED_IDS: usize = 1024;

pub(super) struct CudaCopyQueue {
    // Events are listed first because they are destroyed before any memory is freed.
    idle_events: Vec<Event>,
    in_flight: Vec<(Event, Box<dyn TransferOwner>)>,
    ended: Vec<EndedTransfer>,
    tables: Vec<TableCodec>,
    gpu: Arc<Gpu>,
}

impl CudaCopyQueue {
    /// With a capacity of 0, or where events cannot be had, each transfer is waited for.
    pub fn new(
        gpu: &Arc<Gpu>,
        capacity: usize,
        tables: &[Table],
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let tables = tables.iter().map(|table| TableCodec::upload(gpu, table)).collect::<Result<_>>()?;
        let idle_events = (0..capacity).map(|_| gpu.event()).collect::<Result<_>>().unwrap_or_else(|cause| {
            gpu.destroy_idle_events();
            warnings.push(format!("{cause}; uploading synchronously instead"));
            Vec::new()
        });
        gpu.uploads_are_synchronous.store(idle_events.is_empty(), Relaxed);
        Ok(Self {
            idle_events,
            in_flight: Vec::with_capacity(capacity),
            ended: Vec::with_capacity(capacity),
            tables,
            gpu: gpu.clone(),
        })
    }

    fn stream_for(&self, owner: &dyn TransferOwner) -> CUstream {
        self.gpu.stream(if owner.is_urgent() { Lane::Decode } else { Lane::Prefill })
    }

    /// # Safety
    /// The owner must be kept until the device has finished with its memory, also after an error.
    unsafe fn enqueue(&self, owner: &mut dyn TransferOwner) -> Result<()> {
        let _current = self.gpu.enter()?;
        let stream = self.stream_for(owner);
        match owner.transfer() {
            Transfer::Planes { staging, staged_at, slot } => {
                for (&at, plane) in staged_at.iter().zip(slot) {
                    // SAFETY: the owner has both ends, and the caller keeps it.
                    unsafe { self.gpu.copy(&staging.host()[at..][..plane.len()], plane, stream) }?;
                }
                Ok(())
            }
            // SAFETY: the context is current, and the caller keeps the owner.
            Transfer::Rows(rows) => unsafe { self.expand(rows, stream) },
        }
    }

    /// # Safety
    /// As for [`Self::enqueue`], with the context current.
    unsafe fn expand(&self, rows: RowTransfer<'_>, stream: CUstream) -> Result<()> {
        let ids = rows.tile.lines() * rows.heads;
        let is_small_and_pinned = rows.pinned_rows.is_some() && ids <= MAX_UNCOPIED_IDS;
        let uncopied_staging = if is_small_and_pinned { rows.staging.mapped_address() } else { None };
        let work = Expansion {
            rows: rows.pinned_rows.and_then(Buffer::mapped_address).unwrap_or(rows.device_staging.address()),
            index: uncopied_staging.unwrap_or(rows.device_staging.address()) + rows.index_at,
            tally: 0,
            out: rows.tile.address(),
            stride: rows.tile.stride(),
            lines: rows.tile.lines(),
            heads: rows.heads,
            dtype: rows.dtype,
        };
        if uncopied_staging.is_none() {
            let staged = &rows.staging.host()[..rows.index_at + ids * size_of::<u32>()];
            // SAFETY: the context is current, and the caller keeps both ends.
            unsafe { self.gpu.copy(staged, rows.device_staging, stream) }?;
        }
        let ours = Stream(stream.expose_provenance());
        if let Some(sync) = rows.stream_sync {
            sync.before_write(ours)?;
        }
        // SAFETY: the kernel reads the staging or the pinned table, and writes the tile. The caller keeps them.
        unsafe { self.tables[rows.table].launch(&self.gpu, &work, stream) }?;
        if let Some(sync) = rows.stream_sync {
            sync.after_write(ours)?;
        }
        Ok(())
    }

    /// Ends a transfer that has no event to be trusted, by waiting for its stream.
    fn end_synchronously(&mut self, owner: Box<dyn TransferOwner>, outcome: Result<()>) {
        let _current = self.gpu.enter();
        // SAFETY: the stream is ours. If this fails, the context is dead and runs nothing.
        let waited = unsafe { call!(self.gpu.driver, cuStreamSynchronize(self.stream_for(&*owner))) };
        self.ended.push(EndedTransfer { owner, outcome: outcome.and(waited) });
    }

    fn poll(&mut self) {
        for index in (0..self.in_flight.len()).rev() {
            let Some(outcome) = self.in_flight[index].0.outcome() else { continue };
            let (event, owner) = self.in_flight.swap_remove(index);
            self.idle_events.push(event);
            if outcome.is_ok() {
                self.ended.push(EndedTransfer { owner, outcome });
            } else {
                self.end_synchronously(owner, outcome);
            }
        }
    }
}

impl CopyQueue for CudaCopyQueue {
    fn has_room(&self) -> bool {
        !self.idle_events.is_empty() || self.in_flight.is_empty()
    }

    fn start(&mut self, mut owner: Box<dyn TransferOwner>) {
        // SAFETY: the owner is kept in `in_flight` until its event fires, or else its stream is waited for.
        let mut outcome = unsafe { self.enqueue(&mut *owner) };
        if outcome.is_ok()
            && let Some(event) = self.idle_events.pop()
        {
            outcome = event.record(self.stream_for(&*owner));
            if outcome.is_ok() {
                owner.on_enqueued();
                self.in_flight.push((event, owner));
                return;
            }
            self.idle_events.push(event);
        }
        self.end_synchronously(owner, outcome);
    }

    fn advance(&mut self, ended: &mut Vec<EndedTransfer>) -> bool {
        self.poll();
        ended.append(&mut self.ended);
        !ended.is_empty()
    }

    fn close(&mut self) -> Result<()> {
        let gpu = self.gpu.clone();
        let have_all_ended = gpu.poll_until(|| {
            self.poll();
            self.in_flight.is_empty()
        });
        if !have_all_ended {
            let stuck = self.in_flight.len();
            std::mem::forget(std::mem::take(&mut self.in_flight));
            std::mem::forget(std::mem::take(&mut self.tables));
            return Err(error!(
                Device,
                "{stuck} transfers did not end within {:?}; their memory is leaked", gpu.timeout
            ));
        }
        self.idle_events.clear();
        gpu.take_back_request_events();
        gpu.destroy_idle_events();
        Ok(())
    }
}

impl Drop for CudaCopyQueue {
    fn drop(&mut self) {
        // An explicit `close` has already reported any failure.
        let _ = self.close();
    }
}
