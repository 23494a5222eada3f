//! Measures the raw speed of the drive under some files, without the engine.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::checkpoint::{Checkpoint, Extent, SourceFile};
use crate::error::{Error, Result, error};
use crate::hash::constants::split_mix;
use crate::io::{DirectFile, Storage, SystemStorage};
use crate::sys::Mapping;
use crate::sys::command::bare_ring::{Queue, Span};
use crate::sys::page_cache::drop_cached;

/// Random reads of one size, at a fixed queue depth.
#[derive(Debug, Clone, Copy)]
pub struct Load {
    /// Reads in flight.
    pub depth: usize,
    /// Bytes in each.
    pub bytes: usize,
}

/// A range of a file that reads may fall in.
struct Part {
    /// The index of its file.
    file: usize,
    range: Range<u64>,
    /// The total length of the parts before it.
    bytes_before: u64,
}

/// Parts of files, opened for direct I/O where that works.
pub struct Drive {
    pub(super) sources: Vec<SourceFile>,
    pub(super) files: Vec<File>,
    parts: Vec<Part>,
    alignment: Result<usize, String>,
}

impl Drive {
    /// The checkpoint's tables or, if it has none, its experts.
    pub fn under(checkpoint: &Checkpoint) -> Result<Self> {
        let planes = checkpoint.tables().iter().flat_map(|table| &table.planes);
        let mut extents: Vec<&Extent> =
            planes.flat_map(|plane| &plane.shards).map(|shard| &shard.1).collect();
        if extents.is_empty() {
            extents
                .extend(checkpoint.banks().iter().flat_map(|bank| bank.planes()).flat_map(|p| p.extents()));
        }
        let parts = extents.iter().map(|extent| (extent.file, extent.offset..extent.offset + extent.len));
        Self::new(checkpoint.files().to_vec(), parts)
    }

    /// The whole of any file.
    pub fn of_file(path: &Path) -> Result<Self> {
        let (source, _) = SourceFile::open(path)?;
        let whole = (0, 0..source.size());
        Self::new(vec![source], [whole].into_iter())
    }

    fn new(sources: Vec<SourceFile>, parts: impl Iterator<Item = (usize, Range<u64>)>) -> Result<Self> {
        let parts = parts.scan(0, |sum, (file, range)| {
            let bytes_before = *sum;
            *sum += range.end - range.start;
            Some(Part { file, range, bytes_before })
        });
        let parts: Vec<_> = parts.collect();
        let mut files = Vec::new();
        let mut alignment = Ok(1);
        for (index, source) in sources.iter().enumerate() {
            let is_read = parts.iter().any(|part| part.file == index);
            match is_read.then(|| SystemStorage.open_direct(source)).transpose()? {
                Some(Ok(DirectFile { file, alignment: needed })) => {
                    alignment = alignment.map(|largest: usize| largest.max(needed));
                    files.push(file);
                    continue;
                }
                Some(Err(cause)) => alignment = Err(format!("{}: {cause}", source.path.display())),
                None => {}
            }
            files.push(source.reopen_buffered()?);
        }
        Ok(Self { sources, files, parts, alignment })
    }

    /// The alignment that direct reads need, or why direct I/O does not work on these files.
    pub fn alignment(&self) -> Result<usize, &str> {
        self.alignment.as_ref().copied().map_err(String::as_str)
    }

    pub(super) fn direct(&self) -> Result<usize> {
        self.alignment().map_err(|cause| error!(DirectIo, "direct I/O fails on {cause}"))
    }

    /// The total length of the ranges that reads fall in.
    pub fn bytes(&self) -> u64 {
        self.parts.last().map_or(0, |part| part.bytes_before + part.range.end - part.range.start)
    }

    /// The files that reads fall in.
    pub fn paths(&self) -> Vec<&Path> {
        self.used().map(|index| self.sources[index].path.as_path()).collect()
    }

    pub(super) fn used(&self) -> impl Iterator<Item = usize> {
        (0..self.files.len()).filter(|&index| self.parts.iter().any(|part| part.file == index))
    }

    /// Whether a file has holes or is compressed, so that reads may never reach the drive.
    pub fn is_sparse(&self) -> bool {
        let statuses = self.used().filter_map(|index| self.files[index].metadata().ok());
        statuses.into_iter().any(|status| status.blocks() * 512 < status.len() / 100 * 95)
    }

    /// Empties the page cache of these files, except for pages that some process has mapped.
    pub fn drop_cache(&self) {
        for file in self.used().map(|index| &self.files[index]) {
            // Some file systems refuse to flush a file that is open only for reading.
            let _ = file.sync_data();
            drop_cached(file, 0, 0);
        }
    }

    /// Endless aligned reads of `len` bytes, at random places in the parts. Each call draws a new seed.
    fn scattered(&self, len: usize) -> Result<impl Iterator<Item = Span>> {
        let seed = RandomState::new().hash_one(0);
        let total = self.bytes();
        let block = len.min(4096).max(self.direct()?) as u64;
        Ok((0..).map(move |count| {
            let at = ((u128::from(split_mix(seed, count)) * u128::from(total)) >> 64) as u64;
            let Part { file, range, bytes_before } =
                &self.parts[self.parts.partition_point(|part| part.bytes_before <= at) - 1];
            let offset = (range.start + at - bytes_before).min(range.end.saturating_sub(len as u64));
            Span { file: *file, offset: offset - offset % block, len }
        }))
    }

    pub(super) fn failure(&self, span: Span, cause: io::Error) -> Error {
        error!(Io, "cannot read {} at byte {}: {cause}", self.sources[span.file].path.display(), span.offset)
    }

    /// Keeps io_uring's queue full for about `duration`. Returns the number of reads, and the time taken.
    pub fn saturate(&self, load: Load, duration: Duration) -> Result<(u64, Duration)> {
        let mut queue = Queue::new(&self.files, load.depth, load.bytes)?;
        let spans = self.scattered(load.bytes)?;
        let started = Instant::now();
        let mut reads = 0;
        // Look at the clock only once in 16 reads.
        let in_time = |(count, _): &(usize, Span)| count % 16 != 15 || started.elapsed() < duration;
        queue.run(spans.enumerate().take_while(in_time).map(|(_, span)| (span, span)), |span, bytes| {
            reads += 1;
            bytes.map(drop).map_err(|cause| self.failure(span, cause))
        })?;
        Ok((reads, started.elapsed()))
    }

    /// The reads a second of each load. Each runs twice for `turn`, going forwards and then backwards
    /// through the list, and its better rate counts.
    pub fn survey(&self, loads: &[Load], turn: Duration) -> Result<Vec<f64>> {
        let mut rates = vec![0f64; loads.len()];
        for index in (0..loads.len()).chain((0..loads.len()).rev()) {
            let (reads, took) = self.saturate(loads[index], turn)?;
            rates[index] = rates[index].max(reads as f64 / took.as_secs_f64());
        }
        Ok(rates)
    }

    /// Times `count` direct reads of one sector, one at a time, and sleeps for `pause` before each.
    pub fn single_reads(&self, count: usize, pause: Duration) -> Result<Vec<Duration>> {
        let mut sector = Mapping::new(self.direct()?)?;
        let spans = self.scattered(sector.len())?.take(count);
        let time = |span: Span| {
            std::thread::sleep(pause);
            let started = Instant::now();
            let read = self.files[span.file].read_at(sector.bytes_mut(), span.offset);
            read.map(|_| started.elapsed()).map_err(|cause| self.failure(span, cause))
        };
        spans.map(time).collect()
    }
}
