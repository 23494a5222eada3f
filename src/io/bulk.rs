//! Reads whole planes of a table into memory, on a few threads that end with the call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use crossbeam::channel::unbounded;

use super::plan::Run;
use super::{Alignment, Files, Read};
use crate::checkpoint::RowPlane;
use crate::error::{Error, Result, error, panic_message};
use crate::memory::{Buffer, Pages};

/// Enough that the disk always has reads while the others copy.
const THREADS: usize = 8;
const PIECE_BYTES: usize = 2 << 20;

/// Fills memory with rows that are these planes, joined.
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
        self.threads(len) * alignment.room_for(self.piece_bytes().min(len))
    }

    fn piece_bytes(&self) -> usize {
        self.piece_rows * self.row_bytes
    }

    fn threads(&self, len: usize) -> usize {
        len.div_ceil(self.piece_bytes()).min(THREADS)
    }

    /// `advance` is called on this thread with the bytes of each piece that has landed. The first
    /// error or panic, its own included, stops the fill.
    pub fn run(
        &self,
        out: &mut [u8],
        files: &Files,
        advance: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let (threads, scratch) = (self.threads(out.len()), self.scratch_bytes(out.len(), files.alignment()));
        let pieces = Mutex::new(out.chunks_mut(self.piece_bytes()).zip((0u64..).step_by(self.piece_rows)));
        let first_error = OnceLock::<Error>::new();
        let guarded = |work: &mut dyn FnMut() -> Result<()>| {
            let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
                Err(error!(Stopped, "a panic stopped the table's fill: {}", panic_message(&*panic)))
            });
            outcome.unwrap_or_else(|error| _ = first_error.set(error));
        };
        let next_piece = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        thread::scope(|scope| {
            let (landed, landings) = unbounded();
            for landed in std::iter::repeat_n(landed, threads) {
                let (first_error, guarded, next_piece) = (&first_error, &guarded, &next_piece);
                let mut work = move || {
                    crate::thread::prepare_thread();
                    let mut bounce = Buffer::from_pages(Pages::new(scratch / threads)?, None);
                    while let Some((piece, first_row)) = next_piece().filter(|_| first_error.get().is_none())
                    {
                        bounce = self.read_piece(piece, first_row, bounce, files)?;
                        let _ = landed.send(piece.len());
                    }
                    Ok(())
                };
                let builder = thread::Builder::new().name("us-fill".into());
                if let Err(cause) = builder.spawn_scoped(scope, move || guarded(&mut work)) {
                    let _ = first_error.set(error!(Io, "cannot start a thread to fill a table: {cause}"));
                }
            }
            guarded(&mut || landings.iter().try_for_each(&mut *advance));
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }

    fn read_piece(
        &self,
        piece: &mut [u8],
        first_row: u64,
        mut bounce: Buffer,
        files: &Files,
    ) -> Result<Buffer> {
        let (end_row, mut column) = (first_row + (piece.len() / self.row_bytes) as u64, 0);
        for plane in self.planes {
            let mut row = first_row;
            while row < end_row {
                let next_shard = plane.shards.get(plane.shards.partition_point(|(first, _)| *first <= row));
                let rows = (next_shard.map_or(end_row, |(first, _)| end_row.min(*first)) - row) as usize;
                let (extent, start) = plane.locate(row);
                let Run { file, offset, needed } =
                    Run::covering(extent.file, start, rows * plane.bytes, files);
                let mut read = Read::new(files.open_at_once(file)?, offset, needed, bounce, 0);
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
