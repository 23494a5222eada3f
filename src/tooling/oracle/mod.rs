//! The reference that every fast path is compared with: one buffered read for each row or plane,
//! scalar decoding from the formulas, no threads and no deduplication.

mod decode;
mod ggml;

use std::fs::File;

pub(crate) use decode::decode;

use crate::checkpoint::{Checkpoint, ExpertBank, Extent};
use crate::codec::Dtype;
use crate::error::{Result, error};
use crate::hash::{CheckedSequence, Sequence};

/// Reads a checkpoint in the simplest way, however slow.
pub struct Oracle {
    checkpoint: Checkpoint,
    files: Vec<File>,
}

impl Oracle {
    /// Opens the checkpoint's files for buffered reads.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let files = checkpoint.files().iter().map(|file| file.reopen_buffered()).collect::<Result<_>>()?;
        Ok(Self { checkpoint: checkpoint.clone(), files })
    }

    fn read(&self, extent: &Extent, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.checkpoint.files()[extent.file].read(&self.files[extent.file], offset, len)
    }

    /// One row, which must exist.
    pub fn row(&self, table: usize, row: u64, dtype: Dtype) -> Result<Vec<u8>> {
        let table = &self.checkpoint.tables()[table];
        let planes = table.planes.iter().map(|plane| {
            let (extent, offset) = plane.locate(row);
            self.read(extent, offset, plane.bytes)
        });
        let stored = planes.collect::<Result<Vec<_>>>()?.concat();
        let mut out = vec![0; table.row_bytes(dtype)];
        decode(&table.codec, &stored, dtype, &mut out)
            .map_err(|code| error!(InvalidRow, "row {row}: {code}"))?;
        Ok(out)
    }

    /// A sequence's rows as `[token][table][head][value]`.
    pub fn gather(&self, sequence: &Sequence<'_>, dtype: Dtype) -> Result<Vec<u8>> {
        let tables = self.checkpoint.tables();
        let hashed = tables
            .iter()
            .map(|table| Ok((table.row_ids(sequence)?, CheckedSequence::new(sequence, table.vocab_size())?)));
        let hashed = hashed.collect::<Result<Vec<_>>>()?;
        let mut out = Vec::new();
        for position in 0..hashed.first().map_or(0, |(_, checked)| checked.len()) {
            for (index, (table, (ids, checked))) in tables.iter().zip(&hashed).enumerate() {
                for &row in &ids[position * table.heads()..][..table.heads()] {
                    if table.hash.is_blank(checked, position) {
                        out.resize(out.len() + table.row_bytes(dtype), 0);
                    } else {
                        out.extend(self.row(index, row, dtype)?);
                    }
                }
            }
        }
        Ok(out)
    }

    /// An expert's planes, one after the other.
    pub fn expert(&self, bank: &ExpertBank, expert: u32) -> Result<Vec<u8>> {
        let planes = bank.planes().iter().map(|plane| {
            let (extent, offset) = plane.locate(expert);
            self.read(extent, offset, plane.bytes())
        });
        Ok(planes.collect::<Result<Vec<_>>>()?.concat())
    }
}
