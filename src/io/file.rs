//! Opens payload files for direct I/O, proven by a real read.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::descriptor::{Allowance, Descriptor, Handle};
use crate::checkpoint::{Checkpoint, SourceFile};
use crate::config::DirectIo;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Pages};

/// Buffers start on a multiple of this, whatever the files need.
const MEMORY_ALIGNMENT: usize = 4096;
const SECTOR_SIZES: [usize; 8] = [512, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10];
/// An odd number, so that the length is a multiple of no larger sector.
const PROBE_SECTORS: usize = 3;

pub(crate) struct DataFile {
    handle: Handle,
    pub(super) source: SourceFile,
    /// Offsets and lengths of reads are multiples of this. It is 1 for buffered reads.
    pub alignment: usize,
    has_been_read: AtomicBool,
    /// Whether the page cache may stand in when a direct read is refused.
    may_fall_back: bool,
    has_warned: AtomicBool,
}

/// A file with a descriptor to read it through.
pub(crate) struct OpenFile {
    pub(super) data: Arc<DataFile>,
    pub(super) descriptor: Arc<Descriptor>,
}

impl OpenFile {
    /// Some file systems pass the probe and refuse a later direct read. This turns direct I/O off if
    /// `cause` is such a refusal and that is allowed, and says whether it did.
    pub(super) fn fall_back(&self, cause: &io::Error) -> bool {
        let fell_back = self.data.may_fall_back
            && matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EFAULT))
            && fcntl(&self.descriptor.file, FcntlArg::F_SETFL(OFlag::empty())).is_ok();
        if fell_back && !self.data.has_warned.swap(true, Ordering::Relaxed) {
            let path = self.data.source.path.display();
            tracing::warn!(
                "a direct read of {path} failed: {cause}; reading it through the page cache instead"
            );
        }
        fell_back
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
    allowance: Allowance,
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
        let may_buffer = mode != DirectIo::Required && !checkpoint.requires_direct_io();
        // The first to be named stay open: the tables', whose reads are the most frequent.
        let mut is_named = vec![false; files.len()];
        let wanted: Vec<usize> =
            wanted.filter(|&index| !std::mem::replace(&mut is_named[index], true)).collect();
        let allowance = Allowance::for_files(wanted.len());
        for (rank, index) in wanted.into_iter().enumerate() {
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
            #[cfg(test)]
            let alignment = crate::sim::with(|world| world.alignment).unwrap_or(alignment);
            let flags = if alignment > 1 { OFlag::O_DIRECT } else { OFlag::empty() };
            let handle = Handle::new(file, flags, rank < allowance.kept);
            files[index] = Some(Arc::new(DataFile {
                handle,
                source: source.clone(),
                alignment,
                has_been_read: AtomicBool::new(false),
                may_fall_back: may_buffer && alignment > 1,
                has_warned: AtomicBool::new(false),
            }));
        }
        if let Some(refusal) = refusals.first() {
            ensure!(
                may_buffer,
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
        Ok(Self { open: files, alignment, allowance })
    }

    /// Makes every direct read whole blocks of at least `bytes`, a power of two.
    pub fn widened_to(mut self, bytes: usize) -> Self {
        for file in self.open.iter_mut().flatten().filter_map(Arc::get_mut).filter(|file| file.alignment > 1)
        {
            file.alignment = file.alignment.max(bytes);
            self.alignment.0 = self.alignment.0.max(bytes);
        }
        self
    }

    pub fn get(&self, index: usize) -> &Arc<DataFile> {
        self.open[index].as_ref().expect("every served file was opened")
    }

    /// `None` if it needs a descriptor and has to wait for one, which it does not if `at_once`.
    pub fn open_for_read(&self, index: usize, at_once: bool) -> Result<Option<OpenFile>> {
        let data = self.get(index);
        let descriptor =
            data.handle.get(&data.source, &self.allowance, at_once || !self.allowance.is_used_up())?;
        let Some(descriptor) = descriptor else { return Ok(None) };
        // An engine may stand open for a long time before it first needs a file.
        if !data.has_been_read.load(Ordering::Relaxed) {
            data.source.check_identity(&descriptor.file)?;
            data.has_been_read.store(true, Ordering::Relaxed);
        }
        Ok(Some(OpenFile { data: data.clone(), descriptor }))
    }

    pub fn open_at_once(&self, index: usize) -> Result<OpenFile> {
        Ok(self.open_for_read(index, true)?.expect("it does not wait"))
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
        (0..self.open.len()).filter(|&index| self.open[index].is_some()).try_for_each(|index| {
            let OpenFile { data, descriptor } = self.open_at_once(index)?;
            data.source.verify(&descriptor.file)
        })
    }
}

/// The file and its alignment. The inner error says why it has no direct I/O.
pub(crate) fn open_direct(source: &SourceFile) -> Result<io::Result<(File, usize)>> {
    let file = match source.reopen(OFlag::O_DIRECT)? {
        Ok(file) => file,
        Err(cause) => return Ok(Err(cause)),
    };
    let least = match reported_alignment(&file) {
        // Such a file accepts O_DIRECT and then goes through the page cache.
        Some(0) => return Ok(Err(io::Error::other("its file system reports no support for it"))),
        reported => reported.unwrap_or(0),
    };
    let mut probe =
        Buffer::from_pages(Pages::new(PROBE_SECTORS * SECTOR_SIZES[SECTOR_SIZES.len() - 1])?, None);
    let mut refusal = io::Error::other(format!("it needs an alignment of {least} bytes"));
    for size in SECTOR_SIZES.into_iter().filter(|&size| size >= least) {
        // The start of a file is never a hole, which would accept any alignment.
        match file.read_at(&mut probe.host_mut()[..PROBE_SECTORS * size], 0) {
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
