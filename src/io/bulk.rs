//! Reads whole planes of a table into memory, on a few threads that end with the call.

use super::plan::Run;
use super::{Alignment, Files, Read};
use crate::checkpoint::RowPlane;
use crate::error::Result;
use crate::memory::{Buffer, HostMemory};
use crate::workers::{self, Advance};

/// Enough that the disk always has reads while the others copy.
const THREADS: usize = 8;
/// One huge page. Linux aligns only a mapping whose length is a multiple of that, and a drive takes a read into one
/// huge page as one segment instead of 512.
const BOUNCE_BYTES: usize = 2 << 20;
/// It leaves room for the sectors around a piece.
const PIECE_BYTES: usize = BOUNCE_BYTES - (16 << 10);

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
        let needed = alignment.room_for(self.piece_bytes().min(len));
        if len > self.piece_bytes() { needed.max(BOUNCE_BYTES) } else { needed }
    }

    fn piece_bytes(&self) -> usize {
        self.piece_rows * self.row_bytes
    }

    fn threads(&self, len: usize) -> usize {
        len.div_ceil(self.piece_bytes()).min(THREADS)
    }

    /// Fills `out`. `progress` is as in [`workers::run`].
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
        let pieces = out.chunks_mut(self.piece_bytes()).zip((0u64..).step_by(self.piece_rows));
        let fill = |bounce, (piece, first_row): (&mut [u8], u64), advance: Advance<'_>| {
            let bounce = self.read_piece(piece, first_row, bounce, files)?;
            advance(piece.len()).map(|()| bounce)
        };
        workers::run("the table's fill", bounce_buffers, pieces, fill, progress)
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
