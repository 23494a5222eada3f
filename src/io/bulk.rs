//! Reads whole planes of a table into memory, on a few threads that end with the call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::thread;

use crossbeam::channel::{Sender, unbounded};

use super::plan::Run;
use super::{Alignment, Files, Read};
use crate::checkpoint::RowPlane;
use crate::error::{Error, Result, error, panic_message};
use crate::lock::lock;
use crate::memory::{Buffer, HostMemory};
use crate::sys::thread::spawn_scoped;

/// Enough that the disk always has reads while the others copy.
const THREADS: usize = 8;
const PIECE_BYTES: usize = 2 << 20;

/// Fills memory with whole rows. Each row is its bytes of these planes, one after the other.
pub(crate) struct BulkRead<'a> {
    planes: &'a [RowPlane],
    row_bytes: usize,
    piece_rows: usize,
}

impl<'a> BulkRead<'a> {
    pub fn new(planes: &'a [RowPlane]) -> Self {
        let row_bytes = planes.iter().map(|plane| plane.bytes).sum();
        Self { planes, row_bytes, piece_rows: (PIECE_BYTES / row_bytes).max(1) }
    }

    /// The memory that it takes while it runs, to fill `len` bytes.
    pub fn scratch_bytes(&self, len: usize, alignment: Alignment) -> usize {
        self.threads(len) * self.bounce_bytes(len, alignment)
    }

    /// Direct reads need aligned memory, so each thread reads into a bounce buffer and copies from there.
    fn bounce_bytes(&self, len: usize, alignment: Alignment) -> usize {
        alignment.room_for(self.piece_bytes().min(len))
    }

    fn piece_bytes(&self) -> usize {
        self.piece_rows * self.row_bytes
    }

    fn threads(&self, len: usize) -> usize {
        len.div_ceil(self.piece_bytes()).min(THREADS)
    }

    /// Fills `out`. `progress` is called on this thread with the length of each piece that is done. The first
    /// error or panic stops the fill, also if it comes from `progress`.
    pub fn run(
        &self,
        out: &mut [u8],
        files: &Files,
        memory: &dyn HostMemory,
        progress: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let mut bounce_buffers = Vec::new();
        for _ in 0..self.threads(out.len()) {
            let pages = memory.allocate(self.bounce_bytes(out.len(), files.alignment()))?;
            bounce_buffers.push(Buffer::from_pages(pages, None));
        }
        let first_rows = (0u64..).step_by(self.piece_rows);
        let pieces = Mutex::new(out.chunks_mut(self.piece_bytes()).zip(first_rows));
        let first_error = OnceLock::new();
        let next_piece = || if first_error.get().is_some() { None } else { lock(&pieces).next() };
        let fill_pieces = |mut bounce: Buffer, done: Sender<usize>| {
            keep_first_error(&first_error, || {
                while let Some((piece, first_row)) = next_piece() {
                    bounce = self.read_piece(piece, first_row, bounce, files)?;
                    let _ = done.send(piece.len());
                }
                Ok(())
            });
        };
        thread::scope(|scope| {
            let (done, done_lengths) = unbounded();
            for bounce in bounce_buffers {
                let done = done.clone();
                if let Err(cause) = spawn_scoped(scope, "us-fill", || fill_pieces(bounce, done)) {
                    let _ = first_error
                        .set(error!(Io, "cannot start a thread to fill a table: {cause}").caused_by(&cause));
                }
            }
            // The channel closes when the threads have dropped their senders too.
            drop(done);
            keep_first_error(&first_error, || done_lengths.iter().try_for_each(progress));
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }

    /// Reads each plane of the piece's rows into `bounce`, and copies it to its place in each row.
    fn read_piece(
        &self,
        piece: &mut [u8],
        first_row: u64,
        mut bounce: Buffer,
        files: &Files,
    ) -> Result<Buffer> {
        let end_row = first_row + (piece.len() / self.row_bytes) as u64;
        let mut column = 0;
        for plane in self.planes {
            let mut row = first_row;
            while row < end_row {
                let next_shard = plane.shards.get(plane.shards.partition_point(|(first, _)| *first <= row));
                let rows = (next_shard.map_or(end_row, |(first, _)| end_row.min(*first)) - row) as usize;
                let (extent, start) = plane.locate(row);
                let Run { file, offset, needed } =
                    Run::covering(extent.file, start, rows * plane.bytes, files);
                let mut read = Read::new(files.open_now(file)?, offset, needed, bounce, 0);
                read.run()?;
                bounce = read.buffer;

                let stored = &bounce.host()[(start - offset) as usize..needed];
                let out = &mut piece[(row - first_row) as usize * self.row_bytes..][..rows * self.row_bytes];
                if plane.bytes == self.row_bytes {
                    out.copy_from_slice(stored);
                } else {
                    for (out, stored) in
                        out.chunks_exact_mut(self.row_bytes).zip(stored.chunks_exact(plane.bytes))
                    {
                        out[column..][..plane.bytes].copy_from_slice(stored);
                    }
                }
                row += rows as u64;
            }
            column += plane.bytes;
        }
        Ok(bounce)
    }
}

/// Runs `work`. If it fails or panics, that goes into `first_error`, unless an error is there already.
fn keep_first_error(first_error: &OnceLock<Error>, work: impl FnOnce() -> Result<()>) {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        Err(error!(Stopped, "a panic stopped the table's fill: {}", panic_message(&*panic)))
    });
    if let Err(error) = outcome {
        let _ = first_error.set(error);
    }
}
