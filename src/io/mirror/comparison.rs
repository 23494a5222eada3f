//! Proves that each mirror is equal to its original, by reading both in full unless a record says so.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;

use super::Mirror;
use super::find::refusal;
use super::record::Record;
use crate::checkpoint::{Checkpoint, SourceFile};
use crate::error::Result;
use crate::io::{Files, Read};
use crate::memory::{Buffer, HostMemory};
use crate::workers::{self, Advance};

/// Each reads from one drive and then from the other, so it takes several to keep both busy.
const THREADS: usize = 8;
const MAX_PIECE_BYTES: usize = 1 << 20;

pub(crate) struct Comparison<'a> {
    pub checkpoint: &'a Checkpoint,
    pub files: &'a Files,
    /// The folder of the records, if there is one.
    pub records: Option<PathBuf>,
    pub memory: &'a dyn HostMemory,
    /// The most memory that it may use while it runs.
    pub scratch_bytes: usize,
}

impl Comparison<'_> {
    /// `mirrors` are those that the files were opened with. `progress` gets the bytes done and their total, and may
    /// stop the work.
    pub fn run(
        &self,
        mirrors: &[Mirror],
        progress: &mut dyn FnMut(u64, u64) -> Result<()>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let originals = self.checkpoint.files();
        let record_of = |mirror: &Mirror| Record::new([&originals[mirror.original], &mirror.source]);
        let is_known = |mirror| self.records.as_ref().is_some_and(|folder| record_of(mirror).is_in(folder));
        let unknown: Vec<_> =
            mirrors.iter().zip(self.files.mirror_indices()).filter(|(mirror, _)| !is_known(mirror)).collect();
        let total = unknown.iter().map(|(mirror, _)| mirror.source.size()).sum();
        if total > 0 {
            tracing::info!("comparing {} of mirrors with the model, once", ByteSize(total));
        }
        let mut done = 0;
        for (mirror, index) in unknown {
            let mut compared = done;
            let difference = self.first_difference([mirror.original, index], &mut |bytes| {
                compared += bytes as u64;
                progress(compared, total)
            })?;
            done += mirror.source.size();
            progress(done, total)?;
            if let Some(offset) = difference {
                let fault = refusal(&mirror.source.path, self.describe(&originals[mirror.original], offset));
                if !mirror.may_be_unrelated {
                    return Err(fault);
                }
                self.files.refuse_mirror(index);
                warnings.push(fault.to_string());
            } else if let Some(folder) = &self.records
                && let Err(cause) = record_of(mirror).write_to(folder)
            {
                let folder = folder.display();
                warnings.push(format!(
                    "cannot write to {folder}: {cause}; mirrors will be compared again next time"
                ));
            }
        }
        Ok(())
    }

    /// The two files have the same size. It fails if either changes meanwhile.
    fn first_difference(
        &self,
        pair: [usize; 2],
        progress: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Option<u64>> {
        let Self { files, memory, scratch_bytes, .. } = *self;
        let sources = pair.map(|index| files.source(index));
        sources.into_iter().for_each(wait_for_next_tick);
        let unit = files.staging_unit();
        let threads = (scratch_bytes / (2 * unit)).clamp(1, THREADS);
        let piece_bytes = ((scratch_bytes / (2 * threads)).min(MAX_PIECE_BYTES) / unit).max(1) * unit;
        let buffer = || memory.allocate(piece_bytes).map(|pages| Buffer::from_pages(pages, None));
        let buffers = (0..threads).map(|_| Ok((buffer()?, buffer()?))).collect::<Result<_>>()?;

        let size = sources[0].size();
        let first = AtomicU64::new(size);
        // The pieces are handed out in order, so all that lie before a difference are compared.
        let offsets = (0..size).step_by(piece_bytes).take_while(|&offset| offset < first.load(Relaxed));
        let compare = |(own, other), offset: u64, advance: Advance<'_>| {
            let len = (size - offset).min(piece_bytes as u64) as usize;
            let read = |index, buffer| -> Result<Buffer> {
                let mut read = Read::new(files.open_now(index)?, offset, len, buffer, 0);
                read.run().map(|()| read.buffer)
            };
            let buffers = (read(pair[0], own)?, read(pair[1], other)?);
            let (own, other) = (&buffers.0.host()[..len], &buffers.1.host()[..len]);
            if own != other {
                let equal = own.iter().zip(other).take_while(|(own, other)| own == other).count();
                first.fetch_min(offset + equal as u64, Relaxed);
            }
            advance(len).map(|()| buffers)
        };
        workers::run("the comparison of a mirror", buffers, offsets, compare, progress)?;
        pair.into_iter().try_for_each(|index| files.verify_one(index))?;
        Ok(Some(first.into_inner()).filter(|&offset| offset < size))
    }

    fn describe(&self, original: &SourceFile, offset: u64) -> String {
        let mut tensors = self.checkpoint.external_tensors();
        let tensor =
            tensors.find(|tensor| tensor.path() == original.path && tensor.range().contains(&offset));
        let tensor = tensor.map_or(String::new(), |tensor| format!(", in {}", tensor.name()));
        format!("it first differs from {} at byte {offset}{tensor}", original.path.display())
    }
}

/// A file's times move in ticks. A write in the same tick as the last one would not move them, and would go unseen if
/// it came after the comparison had passed that place.
fn wait_for_next_tick(source: &SourceFile) {
    let (seconds, nanos) = source.status.ctime;
    // FAT's ticks are the longest. Where fractions of a second are kept, they are the kernel's.
    let tick = if nanos == 0 { Duration::from_secs(2) } else { Duration::from_millis(10) };
    let changed = Duration::new(seconds.max(0) as u64, nanos as u32);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    std::thread::sleep(tick.saturating_sub(now.abs_diff(changed)));
}
