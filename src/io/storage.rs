//! Where an engine gets direct I/O and its disk queues from.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Disk;
use super::pool::PreadPool;
use super::ring::Ring;
use crate::checkpoint::SourceFile;
use crate::config::ReaderKind;
use crate::error::{Result, error};
use crate::sys::Mapping;
use crate::sys::affinity::{Affinity, set_affinity};
use crate::sys::file::{
    Access, direct_io_alignment, disable_direct_io, enable_direct_io, min_unreported_alignment, read_at,
    write_all_at,
};
use crate::sys::file_events::FileEvents;
use crate::time::Clock;

const SECTOR_SIZES: [usize; 8] = [512, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10];
/// An odd number, so that the probe's length is not a multiple of any larger sector.
const PROBE_SECTORS: usize = 3;
const PROBE_BYTES: usize = PROBE_SECTORS * SECTOR_SIZES[SECTOR_SIZES.len() - 1];

pub(crate) trait Storage: Send + Sync {
    /// Opens a file for direct I/O. The inner error says why the file has none.
    fn open_direct(&self, source: &SourceFile) -> Result<io::Result<DirectFile>>;

    /// A queue of what is done to files, if there is one to be had.
    fn file_events(&self) -> Option<Arc<FileEvents>> {
        None
    }

    /// The folder that remembers which mirrors were found equal, if there is one.
    fn mirror_records(&self) -> Option<PathBuf> {
        None
    }

    /// Makes the queues that one reader sends its reads to.
    fn open_disk(&self, options: &DiskOptions) -> Result<OpenedDisk>;

    /// Turns direct I/O on for a file that is not empty, and returns its alignment. If that would be above
    /// `max_alignment`, or the file has none, the file stays as it was.
    fn make_direct(&self, file: &File, max_alignment: usize) -> io::Result<usize>;

    /// Reads on this thread, and returns the number of bytes. Only the file's end makes that fewer than asked.
    fn read_up_to(&self, file: &File, out: &mut [u8], offset: u64) -> io::Result<usize>;

    fn write_all_at(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()>;
}

pub(crate) struct DirectFile {
    pub file: File,
    /// What the offsets and lengths of its reads must be multiples of.
    pub alignment: usize,
}

pub(crate) struct DiskOptions {
    pub kind: ReaderKind,
    pub drives: usize,
    /// The most reads in flight on each.
    pub depth: usize,
    /// For each drive.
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
    fn file_events(&self) -> Option<Arc<FileEvents>> {
        FileEvents::new()
    }

    fn mirror_records(&self) -> Option<PathBuf> {
        crate::hub_layout::own_folder("mirrors")
    }

    fn open_direct(&self, source: &SourceFile) -> Result<io::Result<DirectFile>> {
        let file = match source.reopen(Access::Direct)? {
            Ok(file) => file,
            Err(cause) => return Ok(Err(cause)),
        };
        Ok(probe_alignment(&file, &mut Mapping::new(PROBE_BYTES)?)
            .map(|alignment| DirectFile { file, alignment }))
    }

    fn make_direct(&self, file: &File, max_alignment: usize) -> io::Result<usize> {
        let mut probe = Mapping::new(PROBE_BYTES).map_err(io::Error::other)?;
        enable_direct_io(file)?;
        let refusal = match probe_alignment(file, &mut probe) {
            Ok(alignment) if alignment <= max_alignment => return Ok(alignment),
            Ok(alignment) => needs_alignment(alignment),
            Err(cause) => cause,
        };
        disable_direct_io(file)?;
        Err(refusal)
    }

    fn read_up_to(&self, file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let in_file = file.metadata()?.len().saturating_sub(offset);
        let mut done = 0;
        while done < out.len() && (done as u64) < in_file {
            match read_at(file, &mut out[done..], offset + done as u64) {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(done)
    }

    fn write_all_at(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        write_all_at(file, bytes, offset)
    }

    fn open_disk(&self, options: &DiskOptions) -> Result<OpenedDisk> {
        let mut warning = None;
        if options.kind != ReaderKind::Pread {
            match Ring::new(options.drives * options.depth, options.timeout, options.clock.clone()) {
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
            if let Err(cause) = set_affinity(&affinity) {
                tracing::warn!("a pread thread is not bound to its CPUs: {cause}");
            }
        };
        let pool = PreadPool::new(
            options.drives,
            options.depth,
            options.pread_threads,
            options.timeout,
            options.clock.clone(),
            on_start,
        )?;
        Ok(OpenedDisk { disk: Box::new(pool), kind: ReaderKind::Pread, warning })
    }
}

/// Finds the alignment of a descriptor that is open for direct I/O. It proves that with a real read, because many
/// file systems do not report theirs.
fn probe_alignment(file: &File, probe: &mut Mapping) -> io::Result<usize> {
    let min_alignment = match direct_io_alignment(file) {
        // Such a file can be opened for direct I/O, and is then read through the page cache.
        Some(0) => return Err(io::Error::other("its file system reports no support for it")),
        Some(reported) => reported,
        None => min_unreported_alignment(file),
    };
    let mut refusal = needs_alignment(min_alignment);
    for alignment in SECTOR_SIZES.into_iter().filter(|&size| size >= min_alignment) {
        // The start of a file is never a hole, which would accept any alignment.
        match read_at(file, &mut probe.bytes_mut()[..PROBE_SECTORS * alignment], 0) {
            Ok(0) => refusal = io::ErrorKind::UnexpectedEof.into(),
            Ok(_) => return Ok(alignment),
            Err(cause) => refusal = cause,
        }
    }
    Err(refusal)
}

fn needs_alignment(alignment: usize) -> io::Error {
    io::Error::other(format!("it needs an alignment of {alignment} bytes"))
}
