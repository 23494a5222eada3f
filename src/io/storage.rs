//! Where an engine gets direct I/O and its disk queues from.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Disk;
use super::pool::PreadPool;
use super::ring::Ring;
use crate::checkpoint::SourceFile;
use crate::config::ReaderKind;
use crate::error::{Result, error};
use crate::sys::Mapping;
use crate::sys::file::{Access, direct_io_alignment, min_unreported_alignment, read_at};
use crate::sys::thread::{self, Affinity};
use crate::time::Clock;

const SECTOR_SIZES: [usize; 8] = [512, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10];
/// An odd number, so that the probe's length is not a multiple of any larger sector.
const PROBE_SECTORS: usize = 3;

pub(crate) trait Storage: Send + Sync {
    /// Opens a file for direct I/O. The inner error says why the file has none.
    fn open_direct(&self, source: &SourceFile) -> Result<io::Result<DirectFile>>;

    /// Makes the queue that one reader sends its reads to.
    fn open_disk(&self, options: &DiskOptions) -> Result<OpenedDisk>;
}

pub(crate) struct DirectFile {
    pub file: File,
    /// What the offsets and lengths of its reads must be multiples of.
    pub alignment: usize,
}

pub(crate) struct DiskOptions {
    pub kind: ReaderKind,
    /// The most reads in flight.
    pub depth: usize,
    pub pread_threads: usize,
    /// Where those threads run.
    pub affinity: Affinity,
    /// How long closing waits for the reads in flight.
    pub timeout: Duration,
    pub clock: Arc<dyn Clock>,
}

pub(crate) struct OpenedDisk {
    pub disk: Box<dyn Disk>,
    /// Never `Auto`.
    pub kind: ReaderKind,
    /// Why it is not the kind that `Auto` prefers.
    pub warning: Option<String>,
}

/// The machine's own drives.
pub(crate) struct SystemStorage;

impl Storage for SystemStorage {
    /// It proves the alignment with a real read, because many file systems do not report theirs.
    fn open_direct(&self, source: &SourceFile) -> Result<io::Result<DirectFile>> {
        let file = match source.reopen(Access::Direct)? {
            Ok(file) => file,
            Err(cause) => return Ok(Err(cause)),
        };
        let min_alignment = match direct_io_alignment(&file) {
            // Such a file can be opened for direct I/O, and is then read through the page cache.
            Some(0) => return Ok(Err(io::Error::other("its file system reports no support for it"))),
            Some(reported) => reported,
            None => min_unreported_alignment(&file),
        };
        let mut probe = Mapping::new(PROBE_SECTORS * SECTOR_SIZES[SECTOR_SIZES.len() - 1])?;
        let mut refusal = io::Error::other(format!("it needs an alignment of {min_alignment} bytes"));
        for alignment in SECTOR_SIZES.into_iter().filter(|&size| size >= min_alignment) {
            // The start of a file is never a hole, which would accept any alignment.
            match read_at(&file, &mut probe.bytes_mut()[..PROBE_SECTORS * alignment], 0) {
                Ok(0) => refusal = io::ErrorKind::UnexpectedEof.into(),
                Ok(_) => return Ok(Ok(DirectFile { file, alignment })),
                Err(cause) => refusal = cause,
            }
        }
        Ok(Err(refusal))
    }

    fn open_disk(&self, options: &DiskOptions) -> Result<OpenedDisk> {
        let mut warning = None;
        if options.kind != ReaderKind::Pread {
            match Ring::new(options.depth, options.timeout, options.clock.clone()) {
                Ok(ring) => {
                    return Ok(OpenedDisk { disk: Box::new(ring), kind: ReaderKind::IoUring, warning });
                }
                Err(cause) if options.kind == ReaderKind::IoUring => {
                    return Err(error!(
                        Config,
                        "io.reader is \"io_uring\", which is missing or denied here: {cause}; use \"auto\" or \"pread\""
                    )
                    .caused_by(&cause));
                }
                Err(cause) => {
                    warning = Some(format!(
                        "io_uring is missing or denied: {cause}; reading with pread threads instead"
                    ));
                }
            }
        }
        let affinity = options.affinity.clone();
        let on_start = move || {
            if let Err(cause) = thread::set_affinity(&affinity) {
                tracing::warn!("a pread thread is not bound to its CPUs: {cause}");
            }
        };
        let pool = PreadPool::new(
            options.depth,
            options.pread_threads,
            options.timeout,
            options.clock.clone(),
            on_start,
        )?;
        Ok(OpenedDisk { disk: Box::new(pool), kind: ReaderKind::Pread, warning })
    }
}
