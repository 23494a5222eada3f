//! Asynchronous copies and decoding on a CUDA device, each fenced by an event.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUevent, CUstream};

use super::driver::{NOT_READY, call};
use super::{Gpu, Lane};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::device::{Cargo, Link, RowTransfer, Transfer};
use crate::error::{Result, error};
use crate::io::PATIENCE;
use crate::memory::Buffer;
use crate::request::Priority;

const EVENT_DISABLE_TIMING: u32 = 2;
const THREADS_PER_ROW: u32 = 64;

/// Mirrors the struct in expand_rows.cu.
#[repr(C)]
struct ExpandArguments {
    staged: u64,
    index: u64,
    values: u64,
    out: u64,
    stride: u64,
    heads: u32,
    row_bytes: u32,
    width: u32,
    codec: u32,
    value_bytes: u32,
    scale: f32,
}

/// What the kernel needs to know of a table.
struct TableCodec {
    number: u32,
    scale: f32,
    width: usize,
    row_bytes: usize,
    values: Buffer,
}

struct Event {
    gpu: Arc<Gpu>,
    handle: CUevent,
}

// SAFETY: an event may be used from any thread that has made its context current.
unsafe impl Send for Event {}

impl Drop for Event {
    fn drop(&mut self) {
        let _current = self.gpu.enter();
        // SAFETY: the event is ours, and is destroyed once.
        unsafe { (self.gpu.driver.cuEventDestroy_v2)(self.handle) };
    }
}

pub(crate) struct CudaLink<T: Cargo> {
    // Events are listed first because they are destroyed before any memory is freed.
    idle: Vec<Event>,
    flying: Vec<(Event, T)>,
    ended: Vec<(T, Result<()>)>,
    tables: Vec<TableCodec>,
    gpu: Arc<Gpu>,
}

impl<T: Cargo> CudaLink<T> {
    pub fn new(gpu: &Arc<Gpu>, capacity: usize, tables: &[Table]) -> Result<Self> {
        let tables = tables.iter().map(|table| upload_codec(gpu, table)).collect::<Result<_>>()?;
        let _current = gpu.enter()?;
        let event = |_| {
            let mut handle = null_mut();
            // SAFETY: the context is current, and the output is a local.
            unsafe { call!(gpu.driver, cuEventCreate(&mut handle, EVENT_DISABLE_TIMING))? };
            Ok(Event { gpu: gpu.clone(), handle })
        };
        Ok(Self {
            idle: (0..capacity).map(event).collect::<Result<_>>()?,
            flying: Vec::with_capacity(capacity),
            ended: Vec::with_capacity(capacity),
            tables,
            gpu: gpu.clone(),
        })
    }

    fn stream_for(&self, cargo: &T) -> CUstream {
        self.gpu.stream(match cargo.priority() {
            Priority::Decode => Lane::Decode,
            Priority::Prefill => Lane::Prefill,
        })
    }

    /// # Safety
    /// The cargo must be kept until the device has finished with it, also after an error.
    unsafe fn enqueue(&self, cargo: &mut T, event: &Event) -> Result<()> {
        let (_current, stream) = (self.gpu.enter()?, self.stream_for(cargo));
        // SAFETY: the cargo owns both ends of each copy, and the caller keeps it.
        unsafe {
            match cargo.transfer() {
                Transfer::Planes { staging, staged_at, slot } => {
                    for (&at, plane) in staged_at.iter().zip(slot) {
                        copy(&self.gpu, &staging.host()[at..][..plane.len()], plane, stream)?;
                    }
                }
                Transfer::Rows(rows) => self.expand(rows, stream)?,
            }
            call!(self.gpu.driver, cuEventRecord(event.handle, stream))
        }
    }

    /// # Safety
    /// As for [`Self::enqueue`], with the context current.
    unsafe fn expand(&self, rows: RowTransfer<'_>, stream: CUstream) -> Result<()> {
        let (table, raw) = (&self.tables[rows.table], rows.dtype == Dtype::Raw);
        let outputs = rows.tile.lines() * rows.heads;
        let mut arguments = ExpandArguments {
            staged: rows.pinned_rows.and_then(Buffer::mapped_address).unwrap_or(rows.mirror.address()) as u64,
            index: (rows.mirror.address() + rows.index_at) as u64,
            values: table.values.address() as u64,
            out: rows.tile.address() as u64,
            stride: rows.tile.stride() as u64,
            heads: rows.heads as u32,
            row_bytes: table.row_bytes as u32,
            width: if raw { table.row_bytes } else { table.width } as u32,
            codec: if raw { 0 } else { table.number },
            value_bytes: rows.dtype.value_bytes() as u32,
            scale: table.scale,
        };
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        let (kernel, blocks, parameters) = (self.gpu.kernel, outputs as u32, parameters.as_mut_ptr());
        // SAFETY: the kernel reads the mirror and writes the tile, which the caller keeps. The
        // driver copies the arguments during the launch.
        unsafe {
            copy(&self.gpu, &rows.staging.host()[..rows.index_at + 4 * outputs], rows.mirror, stream)?;
            call!(
                self.gpu.driver,
                cuLaunchKernel(
                    kernel,
                    blocks,
                    1,
                    1,
                    THREADS_PER_ROW,
                    1,
                    1,
                    0,
                    stream,
                    parameters,
                    null_mut()
                )
            )
        }
    }

    /// After a failure the event cannot be trusted, so the stream itself is drained.
    fn finish(&mut self, event: Event, cargo: T, outcome: Result<()>) {
        if outcome.is_err() {
            let _current = self.gpu.enter();
            // SAFETY: the stream is ours. If this fails too, the context is dead and runs nothing.
            unsafe { (self.gpu.driver.cuStreamSynchronize)(self.stream_for(&cargo)) };
        }
        self.idle.push(event);
        self.ended.push((cargo, outcome));
    }

    fn poll(&mut self) {
        let gpu = self.gpu.clone();
        let _current = gpu.enter();
        for index in (0..self.flying.len()).rev() {
            // SAFETY: the event is ours and has been recorded.
            let status = unsafe { (gpu.driver.cuEventQuery)(self.flying[index].0.handle) };
            if status != NOT_READY {
                let (event, cargo) = self.flying.swap_remove(index);
                self.finish(event, cargo, gpu.driver.check("cuEventQuery", status));
            }
        }
    }
}

impl<T: Cargo> Link<T> for CudaLink<T> {
    fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    fn start(&mut self, mut cargo: T) {
        let event = self.idle.pop().expect("the link has room");
        // SAFETY: the cargo is kept in `flying` until its event fires, or `finish` drains the stream.
        match unsafe { self.enqueue(&mut cargo, &event) } {
            Ok(()) => self.flying.push((event, cargo)),
            failure => self.finish(event, cargo, failure),
        }
    }

    fn advance(&mut self, ended: &mut Vec<(T, Result<()>)>) -> bool {
        self.poll();
        ended.append(&mut self.ended);
        !ended.is_empty()
    }

    fn close(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !self.flying.is_empty() {
            if Instant::now() > deadline {
                let stuck = self.flying.len();
                std::mem::forget((std::mem::take(&mut self.flying), std::mem::take(&mut self.tables)));
                return Err(error!(
                    Device,
                    "{stuck} transfers did not end within {PATIENCE:?}; their memory is leaked"
                ));
            }
            std::thread::sleep(Duration::from_micros(50));
            self.poll();
        }
        self.idle.clear();
        Ok(())
    }
}

impl<T: Cargo> Drop for CudaLink<T> {
    fn drop(&mut self) {
        // An explicit `close` has already reported any failure.
        let _ = self.close();
    }
}

/// # Safety
/// The context is current, and both ends are kept untouched until the stream has passed the copy.
unsafe fn copy(gpu: &Gpu, from: &[u8], to: &mut Buffer, stream: CUstream) -> Result<()> {
    assert!(from.len() <= to.len(), "a copy fits its destination");
    // SAFETY: the bounds hold, and the caller keeps both ends.
    unsafe {
        call!(gpu.driver, cuMemcpyHtoDAsync_v2(to.address() as u64, from.as_ptr().cast(), from.len(), stream))
    }
}

fn upload_codec(gpu: &Arc<Gpu>, table: &Table) -> Result<TableCodec> {
    let bytes: Vec<u8> = table.codec.value_table().iter().flat_map(|bits| bits.to_le_bytes()).collect();
    let mut values = gpu.allocate(bytes.len())?;
    if !bytes.is_empty() {
        // SAFETY: `blocking` makes the context current and waits for the copy.
        gpu.blocking(|stream| unsafe { copy(gpu, &bytes, &mut values, stream) })?;
    }
    let (number, scale) = (table.codec.kernel_number(), table.codec.kernel_scale());
    Ok(TableCodec { number, scale, width: table.width(), row_bytes: table.row_bytes(Dtype::Raw), values })
}
