//! Opens payload files for direct I/O, proven by a real read.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::OFlag;

use crate::checkpoint::{Checkpoint, SourceFile};
use crate::config::DirectIo;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Pages};

/// Buffers start on a multiple of this, whatever the files need.
const MEMORY_ALIGNMENT: usize = 4096;
const SECTOR_SIZES: [usize; 8] = [512, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10];

pub(crate) struct DataFile {
    pub(super) file: File,
    pub(super) source: SourceFile,
    /// Offsets and lengths of reads are multiples of this. It is 1 for buffered reads.
    pub alignment: usize,
    has_been_read: AtomicBool,
}

impl DataFile {
    /// An engine may stand open for a long time before it first needs a file.
    pub fn check_before_first_read(&self) -> Result<()> {
        if !self.has_been_read.load(Ordering::Relaxed) {
            self.source.check_identity(&self.file)?;
            self.has_been_read.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// The coarsest alignment of some files' reads.
#[derive(Clone, Copy)]
pub(crate) struct Alignment(pub usize);

impl Alignment {
    /// Staging that is cut at multiples of this suits every file.
    pub fn staging_unit(self) -> usize {
        self.0.max(MEMORY_ALIGNMENT)
    }

    /// Staging for `len` bytes, even if they start on a sector's last byte.
    pub fn room_for(self, len: usize) -> usize {
        (len + self.0 - 1).next_multiple_of(self.staging_unit())
    }
}

/// The files that an engine reads, under the checkpoint's indices.
pub(crate) struct Files {
    open: Vec<Option<Arc<DataFile>>>,
    alignment: Alignment,
}

impl Files {
    pub fn open(
        checkpoint: &Checkpoint,
        wanted: impl Iterator<Item = usize>,
        mode: DirectIo,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut files = vec![None; checkpoint.files().len()];
        let mut refusals = Vec::new();
        for index in wanted {
            if files[index].is_some() {
                continue;
            }
            let source = &checkpoint.files()[index];
            let mut direct = None;
            if mode != DirectIo::Off {
                match open_direct(source)? {
                    Ok(opened) => direct = Some(opened),
                    Err(cause) => {
                        refusals.push(format!("direct I/O fails on {}: {cause}", source.path.display()))
                    }
                }
            }
            let (file, alignment) = match direct {
                Some(opened) => opened,
                None => (source.reopen_buffered()?, 1),
            };
            source.verify(&file)?;
            let (source, has_been_read) = (source.clone(), AtomicBool::new(false));
            files[index] = Some(Arc::new(DataFile { file, source, alignment, has_been_read }));
        }
        if let Some(refusal) = refusals.first() {
            ensure!(
                mode != DirectIo::Required && !checkpoint.requires_direct_io(),
                DirectIo,
                "{refusal}. {} requires it: move the checkpoint to a file system that has it, such as ext4 or XFS, \
                 or set io.direct = \"off\" to read through the page cache",
                if mode == DirectIo::Required { "The setting io.direct" } else { "This model" }
            );
            warnings.push(format!(
                "{refusal}; reading {} file(s) through the page cache instead",
                refusals.len()
            ));
        }
        let alignment = Alignment(files.iter().flatten().map(|file| file.alignment).max().unwrap_or(1));
        Ok(Self { open: files, alignment })
    }

    pub fn get(&self, index: usize) -> &Arc<DataFile> {
        self.open[index].as_ref().expect("every served file was opened")
    }

    pub fn all_direct(&self) -> bool {
        self.open.iter().flatten().all(|file| file.alignment > 1)
    }

    pub fn alignment(&self) -> Alignment {
        self.alignment
    }

    pub fn staging_unit(&self) -> usize {
        self.alignment.staging_unit()
    }

    /// Checks the change evidence again, on the descriptors that are read.
    pub fn verify(&self) -> Result<()> {
        self.open.iter().flatten().try_for_each(|file| file.source.verify(&file.file))
    }
}

/// The file and its alignment. The inner error says why it has no direct I/O.
fn open_direct(source: &SourceFile) -> Result<io::Result<(File, usize)>> {
    let file = match source.reopen(OFlag::O_DIRECT)? {
        Ok(file) => file,
        Err(cause) => return Ok(Err(cause)),
    };
    let least = match reported_alignment(&file) {
        // Such a file accepts O_DIRECT and then goes through the page cache.
        Some(0) => return Ok(Err(io::Error::other("its file system reports no support for it"))),
        reported => reported.unwrap_or(0),
    };
    let mut probe = Buffer::from_pages(Pages::new(SECTOR_SIZES[SECTOR_SIZES.len() - 1])?, None);
    let mut refusal = io::Error::other(format!("it needs an alignment of {least} bytes"));
    for size in SECTOR_SIZES.into_iter().filter(|&size| size >= least) {
        // The start of a file is never a hole, which would accept any alignment.
        match file.read_at(&mut probe.host_mut()[..size], 0) {
            Ok(0) => refusal = io::ErrorKind::UnexpectedEof.into(),
            Ok(_) => return Ok(Ok((file, size))),
            Err(cause) => refusal = cause,
        }
    }
    Ok(Err(refusal))
}

/// Linux 6.1 and later know the alignment, on some file systems.
fn reported_alignment(file: &File) -> Option<usize> {
    // SAFETY: `statx` is plain data, for which zeros are valid, and the kernel writes no more than
    // its size. The raw call works with any C library.
    let status = unsafe {
        let mut status: libc::statx = std::mem::zeroed();
        let (fd, flags, mask) = (file.as_raw_fd(), libc::AT_EMPTY_PATH, libc::STATX_DIOALIGN);
        (libc::syscall(libc::SYS_statx, fd, c"".as_ptr(), flags, mask, &raw mut status) == 0)
            .then_some(status)?
    };
    (status.stx_mask & libc::STATX_DIOALIGN != 0).then_some(status.stx_dio_offset_align as usize)
}
