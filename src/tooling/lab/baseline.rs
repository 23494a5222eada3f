//! The baselines that `bench` compares the engine with. They use the engine's own hash and SIMD decoders,
//! and write the same bytes, so only the reading differs.

use std::io;
use std::os::unix::fs::FileExt;

use super::Drive;
use super::mapped::Mapped;
use crate::checkpoint::{Checkpoint, Table};
use crate::codec::{DecoderKind, Dtype, Isa};
use crate::error::{Result, error};
use crate::hash::Sequence;
use crate::sys::Mapping;
use crate::sys::command::bare_ring::{Queue, Span};
use crate::sys::command::random_mapping::major_faults;

const FREETOKEN_DEPTH: usize = 64;
const FREETOKEN_BLOCK: usize = 4096;

/// How a baseline reads.
#[derive(Debug, Clone, Copy)]
pub enum Method {
    /// Through a mapping with `MADV_RANDOM`, which may keep at most this many bytes in the page cache.
    Mmap(u64),
    /// One direct `pread` after another, of as few sectors as hold the row.
    Pread,
    /// Repeats merged within a request, then 4 KiB direct reads through io_uring at depth 64.
    FreeToken,
}

enum Reader {
    Mmap(Mapped),
    Pread(Mapping),
    FreeToken(Box<Queue>),
}

/// A row, and where in the output it goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wanted {
    table: usize,
    row: u64,
    out_offset: usize,
}

/// Tags the read of one plane of a row.
struct PlaneRead {
    /// The row's index among the distinct rows of the request.
    row: usize,
    /// Where the plane goes among the stored bytes.
    stored_offset: usize,
    span: Span,
}

/// Gathers BF16 rows on the caller's thread.
pub struct Baseline<'a> {
    rows: Rows<'a>,
    reader: Reader,
    wanted: Vec<Wanted>,
    stored: Vec<u8>,
    reads: u64,
    faults: u64,
}

#[derive(Clone, Copy)]
struct Rows<'a> {
    tables: &'a [Table],
    drive: &'a Drive,
    isa: Isa,
    /// Every read's offset and length are multiples of this.
    block: usize,
}

impl<'a> Baseline<'a> {
    /// `drive` is the one [under](Drive::under) the checkpoint.
    pub fn open(checkpoint: &'a Checkpoint, drive: &'a Drive, method: Method) -> Result<Self> {
        let tables = checkpoint.tables();
        let widest = tables.iter().map(|table| table.row_bytes(Dtype::Raw)).max().unwrap_or(0);
        // A row may straddle a block boundary, and so need one block more than its length.
        let max_read = |block: usize| widest.next_multiple_of(block) + block;
        let (block, reader) = match method {
            Method::Mmap(budget) => (1, Reader::Mmap(Mapped::new(drive, budget)?)),
            Method::Pread => (drive.direct()?, Reader::Pread(Mapping::new(max_read(drive.direct()?))?)),
            Method::FreeToken => {
                let block = drive.direct()?.max(FREETOKEN_BLOCK);
                (block, Reader::FreeToken(Queue::new(&drive.files, FREETOKEN_DEPTH, max_read(block))?.into()))
            }
        };
        let rows = Rows { tables, drive, isa: Isa::select(DecoderKind::Auto)?, block };
        Ok(Self { rows, reader, wanted: Vec::new(), stored: Vec::new(), reads: 0, faults: major_faults() })
    }

    /// Writes `[token][table][head][value]` to the start of `out`.
    pub fn gather(&mut self, sequences: &[Sequence<'_>], out: &mut [u8]) -> Result<()> {
        let Self { rows, wanted, stored, reads, .. } = self;
        rows.list(sequences, wanted)?;
        match &mut self.reader {
            Reader::Mmap(mapped) => rows.read_serially(wanted, stored, out, |span, stored| {
                stored.extend_from_slice(mapped.bytes(span));
                Ok(())
            }),
            Reader::Pread(sectors) => rows.read_serially(wanted, stored, out, |span, stored| {
                let read = span.widened(rows.block);
                let sectors = sectors.bytes_mut();
                let arrived = rows.drive.files[span.file].read_at(&mut sectors[..read.len], read.offset);
                stored.extend_from_slice(rows.cut(span, arrived.map(|len| &sectors[..len]))?);
                *reads += 1;
                Ok(())
            }),
            Reader::FreeToken(queue) => {
                *reads += rows.read_concurrently(queue, wanted, stored, out)?;
                Ok(())
            }
        }
    }

    /// Call it after each gather, outside the timed part. For a mapping it counts the faults and evicts
    /// the pages that are over the budget, as the kernel would in the background.
    pub fn settle(&mut self) {
        if let Reader::Mmap(mapped) = &mut self.reader {
            self.reads += major_faults() - self.faults;
            let rows = self.rows;
            for span in self.wanted.drain(..).flat_map(|row| rows.spans(row)) {
                mapped.record_use(span);
            }
            mapped.trim();
            self.faults = major_faults();
        }
    }

    /// Reads so far, which for a mapping are this thread's major faults.
    pub fn reads(&self) -> u64 {
        self.reads
    }
}

impl<'a> Rows<'a> {
    /// Replaces `wanted` with every row that the sequences need, repeats included.
    fn list(self, sequences: &[Sequence<'_>], wanted: &mut Vec<Wanted>) -> Result<()> {
        let width = |table: &Table| table.heads() * table.row_bytes(Dtype::Bf16);
        let token_bytes: usize = self.tables.iter().map(width).sum();
        wanted.clear();
        let mut table_offset = 0;
        for (index, table) in self.tables.iter().enumerate() {
            let mut line = table_offset;
            for sequence in sequences {
                for heads in table.row_ids(sequence)?.chunks(table.heads()) {
                    let places = (line..).step_by(table.row_bytes(Dtype::Bf16));
                    wanted.extend(heads.iter().zip(places).map(|(&row, out_offset)| Wanted {
                        table: index,
                        row,
                        out_offset,
                    }));
                    line += token_bytes;
                }
            }
            table_offset += width(table);
        }
        Ok(())
    }

    /// Where the row's planes are.
    fn spans(self, wanted: Wanted) -> impl Iterator<Item = Span> + use<'a> {
        self.tables[wanted.table].planes.iter().map(move |plane| {
            let (extent, offset) = plane.locate(wanted.row);
            Span { file: extent.file, offset, len: plane.bytes }
        })
    }

    /// The bytes of `span`, out of the blocks that were read for it.
    fn cut(self, span: Span, blocks: io::Result<&[u8]>) -> Result<&[u8]> {
        let lead = (span.offset % self.block as u64) as usize;
        blocks
            .and_then(|blocks| blocks.get(lead..lead + span.len).ok_or(io::ErrorKind::UnexpectedEof.into()))
            .map_err(|cause| self.drive.failure(span, cause))
    }

    fn decode(self, wanted: Wanted, stored: &[u8], out: &mut [u8]) -> Result<()> {
        let table = &self.tables[wanted.table];
        let out = &mut out[wanted.out_offset..][..table.row_bytes(Dtype::Bf16)];
        let decoded = table.codec.decode(self.isa, stored, Dtype::Bf16, out);
        decoded.map_err(|code| error!(InvalidRow, "row {}: {code}", wanted.row))
    }

    fn read_serially(
        self,
        wanted: &[Wanted],
        stored: &mut Vec<u8>,
        out: &mut [u8],
        mut append: impl FnMut(Span, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        for &row in wanted {
            stored.clear();
            for span in self.spans(row) {
                append(span, stored)?;
            }
            self.decode(row, stored, out)?;
        }
        Ok(())
    }

    /// Decodes each row as its reads complete, while others are in flight. Returns the number of reads.
    fn read_concurrently(
        self,
        queue: &mut Queue,
        wanted: &mut [Wanted],
        stored: &mut Vec<u8>,
        out: &mut [u8],
    ) -> Result<u64> {
        wanted.sort_unstable();
        let distinct: Vec<_> = wanted.chunk_by(|a, b| (a.table, a.row) == (b.table, b.row)).collect();
        let stride = self.tables.iter().map(|table| table.row_bytes(Dtype::Raw)).max().unwrap_or(0);
        stored.resize(stored.len().max(distinct.len() * stride), 0);
        let mut arrived = vec![0; distinct.len()];
        let mut count = 0;
        let reads = distinct.iter().enumerate().flat_map(|(index, repeats)| {
            self.spans(repeats[0]).scan(index * stride, move |next, span| {
                let stored_offset = *next;
                *next += span.len;
                Some((span.widened(self.block), PlaneRead { row: index, stored_offset, span }))
            })
        });
        queue.run(reads, |PlaneRead { row: index, stored_offset, span }, blocks| {
            stored[stored_offset..][..span.len].copy_from_slice(self.cut(span, blocks)?);
            arrived[index] += span.len;
            count += 1;
            let repeats = distinct[index];
            let row = &stored[index * stride..][..arrived[index]];
            if row.len() < self.tables[repeats[0].table].row_bytes(Dtype::Raw) {
                return Ok(());
            }
            repeats.iter().try_for_each(|&wanted| self.decode(wanted, row, out))
        })?;
        Ok(count)
    }
}
