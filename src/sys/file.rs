//! Opening and reading files, with or without the page cache.

use std::fs::{File, FileType, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, getrlimit};
use rustix::fs::{AtFlags, StatxFlags, statx};

/// How a file's reads reach the drive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// Through the page cache.
    Buffered,
    /// Past the page cache. Offsets, lengths and addresses must be aligned.
    Direct,
}

/// Opens a file for reads at random offsets. The last part of `path` must not be a symbolic link.
pub(crate) fn open_read_only(path: &Path, access: Access) -> io::Result<File> {
    let flags = match access {
        Access::Buffered => OFlag::empty(),
        Access::Direct => OFlag::O_DIRECT,
    };
    // The standard library adds O_CLOEXEC. O_NONBLOCK keeps a pipe from hanging the open. It must not
    // stay, or io_uring would refuse reads that have to wait.
    let while_opening = flags | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(while_opening.bits()).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(flags))?;
    // Read-ahead would run from a header into the table. This is only advice, so it may fail.
    let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
    Ok(file)
}

/// Opens a file or a pipe to read it from start to end. A named pipe gets `writer_wait_ms` to find a
/// writer. After that, a read waits for a writer that is slow, and ends at once if there is none.
pub(crate) fn open_sequential(path: &Path, writer_wait_ms: u16) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    // A regular file is always ready.
    match poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], writer_wait_ms) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(cause) => return Err(cause.into()),
    }
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(file)
}

/// Makes later reads of this descriptor go through the page cache.
pub(crate) fn disable_direct_io(file: &File) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(())
}

/// What the offsets and lengths of direct reads must be multiples of, or 0 if the file has no direct
/// I/O. Only Linux 6.1 and later know that, and only on some file systems.
pub(crate) fn direct_io_alignment(file: &File) -> Option<usize> {
    let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let is_known = status.stx_mask & StatxFlags::DIOALIGN.bits() != 0;
    is_known.then_some(status.stx_dio_offset_align as usize)
}

/// One `pread`, which may return fewer bytes than `out` holds.
pub(crate) fn read_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(out, offset)
}

pub(crate) fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(out, offset)
}

/// How many more files this process may open.
pub(crate) fn spare_descriptors() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize);
    let in_use = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    limit.saturating_sub(in_use)
}

pub(crate) fn is_pipe(kind: FileType) -> bool {
    kind.is_fifo()
}

pub(crate) fn is_socket(kind: FileType) -> bool {
    kind.is_socket()
}

/// The parts of a file's metadata that tell it from another file, or from itself after a change.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FileStatus {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    /// When its contents last changed, in seconds and nanoseconds.
    pub mtime: (i64, i64),
    /// When its contents or its metadata last changed.
    pub ctime: (i64, i64),
}

impl From<Metadata> for FileStatus {
    fn from(metadata: Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}
