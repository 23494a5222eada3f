//! Asynchronous copies and decoding on a GPU. An event marks the end of each transfer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUstream;

use super::driver::call;
use super::event::Event;
use super::kernel::{Expansion, TableCodec};
use super::{Gpu, Lane, raw_stream};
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
    in_flight: Vec<InFlight>,
    ended: Vec<EndedTransfer>,
    /// The streams for [`Route::Alone`] that no transfer is on.
    idle_streams: Vec<Stream>,
    /// Whether the transfers on a lane are waited for.
    is_synchronous: bool,
    is_closed: bool,
    tables: Vec<TableCodec>,
    gpu: Arc<Gpu>,
}

/// The stream that a transfer runs on.
#[derive(Clone, Copy)]
enum Route {
    Shared(Lane),
    /// The transfer waits for one of the application's streams, so nothing may be queued behind it.
    Alone(Stream),
}

struct InFlight {
    event: Event,
    route: Route,
    /// After an error, a part of the transfer may still be running.
    enqueued: Result<()>,
    owner: Box<dyn TransferOwner>,
}

impl CudaCopyQueue {
    /// With a capacity of 0, or where events cannot be had, each transfer on a lane is waited for.
    pub fn new(
        gpu: &Arc<Gpu>,
        capacity: usize,
        tables: &[Table],
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let tables = tables.iter().map(|table| TableCodec::upload(gpu, table)).collect::<Result<_>>()?;
        let idle_events: Vec<_> =
            (0..capacity).map(|_| gpu.event()).collect::<Result<_>>().unwrap_or_else(|cause| {
                gpu.destroy_idle_events();
                warnings.push(format!("{cause}; uploading synchronously instead"));
                Vec::new()
            });
        let is_synchronous = idle_events.is_empty();
        gpu.uploads_are_synchronous.store(is_synchronous, Relaxed);
        Ok(Self {
            idle_events,
            in_flight: Vec::with_capacity(capacity),
            ended: Vec::with_capacity(capacity),
            idle_streams: Vec::new(),
            is_synchronous,
            is_closed: false,
            tables,
            gpu: gpu.clone(),
        })
    }

    fn choose_route(&mut self, owner: &mut dyn TransferOwner) -> Result<Route> {
        let waits_for_application = match owner.transfer() {
            Transfer::Planes { .. } => false,
            Transfer::Rows(rows) => rows.stream_sync.is_some(),
        };
        if !waits_for_application {
            return Ok(Route::Shared(if owner.is_urgent() { Lane::Decode } else { Lane::Prefill }));
        }
        let stream = match self.idle_streams.pop() {
            Some(stream) => stream,
            None => Stream(self.gpu.add_stream()?.expose_provenance()),
        };
        Ok(Route::Alone(stream))
    }

    fn stream(&self, route: Route) -> CUstream {
        match route {
            Route::Shared(lane) => self.gpu.stream(lane),
            Route::Alone(stream) => raw_stream(stream),
        }
    }

    /// Records an event after a transfer. `None` if the transfer is to be waited for instead.
    fn mark_end(&mut self, route: Route) -> Result<Option<Event>> {
        let event = match route {
            Route::Shared(_) if self.is_synchronous => None,
            // Also in a synchronous queue, because the application's stream may take any time.
            Route::Shared(_) | Route::Alone(_) => self.idle_events.pop().or_else(|| self.gpu.event().ok()),
        };
        if let Some(event) = &event {
            event.record(self.stream(route))?;
        }
        Ok(event)
    }

    /// # Safety
    /// The owner must be kept until the device has finished with its memory, also after an error.
    unsafe fn enqueue(&self, owner: &mut dyn TransferOwner, stream: CUstream) -> Result<()> {
        let _current = self.gpu.enter()?;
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
            flag: 0,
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

    fn end(&mut self, route: Route, transfer: EndedTransfer) {
        if let Route::Alone(stream) = route {
            self.idle_streams.push(stream);
        }
        self.ended.push(transfer);
    }

    /// Ends a transfer that has no event to be trusted, by waiting for its stream.
    fn end_synchronously(&mut self, route: Route, EndedTransfer { owner, outcome }: EndedTransfer) {
        let current = self.gpu.enter();
        // SAFETY: the stream is ours. If this fails, the context is dead and runs nothing.
        let waited = unsafe { call!(self.gpu.driver, cuStreamSynchronize(self.stream(route))) };
        drop(current);
        self.end(route, EndedTransfer { owner, outcome: outcome.and(waited) });
    }

    fn poll(&mut self) {
        for index in (0..self.in_flight.len()).rev() {
            let Some(queried) = self.in_flight[index].event.query() else { continue };
            let InFlight { event, route, enqueued, owner } = self.in_flight.swap_remove(index);
            self.idle_events.push(event);
            if queried.is_ok() {
                self.end(route, EndedTransfer { owner, outcome: enqueued });
            } else {
                self.end_synchronously(route, EndedTransfer { owner, outcome: enqueued.and(queried) });
            }
        }
    }
}

impl CopyQueue for CudaCopyQueue {
    fn has_room(&self) -> bool {
        // Each transfer has one of the engine's workspaces or staging buffers, so those limit them.
        true
    }

    fn start(&mut self, mut owner: Box<dyn TransferOwner>) {
        let route = match self.choose_route(&mut *owner) {
            Ok(route) => route,
            Err(cause) => return self.ended.push(EndedTransfer { owner, outcome: Err(cause) }),
        };
        // SAFETY: the owner is kept in `in_flight` until its event fires, or else its stream is waited for.
        let enqueued = unsafe { self.enqueue(&mut *owner, self.stream(route)) };
        match self.mark_end(route) {
            Ok(Some(event)) => {
                if enqueued.is_ok() {
                    owner.on_enqueued();
                }
                self.in_flight.push(InFlight { event, route, enqueued, owner });
            }
            Ok(None) => self.end_synchronously(route, EndedTransfer { owner, outcome: enqueued }),
            Err(cause) => {
                self.end_synchronously(route, EndedTransfer { owner, outcome: enqueued.and(Err(cause)) });
            }
        }
    }

    fn advance(&mut self, ended: &mut Vec<EndedTransfer>) -> bool {
        self.poll();
        ended.append(&mut self.ended);
        !ended.is_empty()
    }

    fn close(&mut self) -> Result<()> {
        self.is_closed = true;
        let gpu = self.gpu.clone();
        let have_all_ended = gpu.wait_until(|| {
            self.poll();
            self.in_flight.is_empty()
        });
        if !have_all_ended {
            let stuck = self.in_flight.len();
            let leak = error!(
                Device,
                "{stuck} transfers did not end within {:?}; their memory is leaked", gpu.timeout
            );
            // The requests keep their events, so that their streams can still be made to wait for the writes.
            for InFlight { owner, .. } in self.in_flight.drain(..) {
                owner.leak(leak.clone());
            }
            return Err(leak);
        }
        self.idle_events.clear();
        gpu.take_back_request_events();
        gpu.destroy_idle_events();
        Ok(())
    }
}

impl Drop for CudaCopyQueue {
    fn drop(&mut self) {
        if !self.is_closed
            && let Err(leak) = self.close()
        {
            tracing::error!("{leak}");
        }
    }
}
