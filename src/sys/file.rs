//! Opening and reading files, with or without the page cache.

use std::fs::{DirBuilder, File, FileType};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statfs::{EXT4_SUPER_MAGIC, FsType, XFS_SUPER_MAGIC, fstatfs};
use rustix::fs::{AtFlags, Stat, StatxFlags, statx};
use rustix::param::page_size;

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
    open_with_flags(path, access, OFlag::O_NOFOLLOW)
}

/// The same for a file that is open already. The two descriptors share no flags.
pub(crate) fn open_again(file: &File, access: Access) -> io::Result<File> {
    open_with_flags(&path_of_descriptor(file), access, OFlag::empty())
}

fn open_with_flags(path: &Path, access: Access, more: OFlag) -> io::Result<File> {
    let flags = match access {
        Access::Buffered => OFlag::empty(),
        Access::Direct => OFlag::O_DIRECT,
    };
    // The standard library adds O_CLOEXEC. O_NONBLOCK keeps a pipe from hanging the open. It must not
    // stay, or io_uring would refuse reads that have to wait.
    let while_opening = flags | more | OFlag::O_NONBLOCK;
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

/// Opens a file of our own, such as a cache. To write, it creates one that only its owner can read.
pub(crate) fn open_private_file(path: &Path, for_writing: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(for_writing).create(for_writing).mode(0o600);
    // As in `open_read_only`.
    let file = options.custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
    Ok(file)
}

/// Opens a file to add to its end, and lets only its owner read it. It is emptied first, unless it is to be `kept`.
pub(crate) fn create_private_file(path: &Path, kept: bool) -> io::Result<File> {
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    if !kept {
        file.set_len(0)?;
    }
    // Some file systems have no permissions to set.
    let _ = file.set_permissions(PermissionsExt::from_mode(0o600));
    Ok(file)
}

/// Creates a folder, and those above it, that only their owner can enter. It may exist already.
pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Whether it is a regular file that belongs to this user, and that nobody else may write to.
pub(crate) fn is_only_ours(file: &File) -> bool {
    // SAFETY: it has no arguments, and cannot fail.
    let user = unsafe { libc::geteuid() };
    FileStatus::of(file).is_ok_and(|FileStatus { attributes: Attributes { mode, owner, .. }, .. }| {
        owner == user && mode & libc::S_IFMT == libc::S_IFREG && mode & 0o022 == 0
    })
}

pub(crate) fn enable_direct_io(file: &File) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETFL(OFlag::O_DIRECT))?;
    Ok(())
}

/// Makes later reads of this descriptor go through the page cache.
pub(crate) fn disable_direct_io(file: &File) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(())
}

/// What the offsets, lengths and addresses of direct reads must be multiples of, or 0 if the file has no direct
/// I/O. Only Linux 6.1 and later know that, and only on some file systems.
pub(crate) fn direct_io_alignment(file: &File) -> Option<usize> {
    let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let is_known = status.stx_mask & StatxFlags::DIOALIGN.bits() != 0;
    is_known.then_some(status.stx_dio_offset_align.max(status.stx_dio_mem_align) as usize)
}

/// The finest alignment that is worth trying for direct reads, where the kernel reports none.
pub(crate) fn min_unreported_alignment(file: &File) -> usize {
    match fstatfs(file) {
        Ok(status) => min_alignment_on(status.filesystem_type(), status.block_size() as usize),
        Err(_) => page_size(),
    }
}

/// ext4 and XFS refuse a misaligned direct read, so trying small sectors finds the true alignment. Others, such
/// as btrfs, serve a read that is finer than their block through the page cache, and report success.
fn min_alignment_on(file_system: FsType, block_size: usize) -> usize {
    match file_system {
        EXT4_SUPER_MAGIC | XFS_SUPER_MAGIC => 0,
        // A network file system gives its best transfer size here, which is far above what it needs.
        _ => block_size.min(page_size()),
    }
}

/// One `pread`, which may return fewer bytes than `out` holds.
pub(crate) fn read_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(out, offset)
}

pub(crate) fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(out, offset)
}

pub(crate) fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// A path that opens the file again, whatever has become of its name.
pub(crate) fn path_of_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// For each of this process's descriptors, a path that opens its file again.
fn descriptors() -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path())
}

/// How many more files this process may open.
pub(crate) fn spare_descriptors() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize);
    limit.saturating_sub(descriptors().count())
}

pub(crate) fn is_pipe(kind: FileType) -> bool {
    kind.is_fifo()
}

pub(crate) fn is_socket(kind: FileType) -> bool {
    kind.is_socket()
}

/// The parts of a file's metadata that tell it from another file, or from itself after a change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStatus {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    /// When its contents last changed, in seconds and nanoseconds.
    pub mtime: (i64, i64),
    /// When its contents or its metadata last changed.
    pub ctime: (i64, i64),
    pub attributes: Attributes,
}

/// The metadata whose change moves a file's ctime, and leaves its contents alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Attributes {
    pub mode: u32,
    pub owner: u32,
    pub group: u32,
    pub links: u64,
}

impl FileStatus {
    /// An open file's. Every read is followed by this, and `fstat` is quicker than the standard library's `statx`.
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(rustix::fs::fstat(file)?.into())
    }

    /// That of what is at a path, which is not followed if it is a link.
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(rustix::fs::lstat(path)?.into())
    }
}

impl From<Stat> for FileStatus {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types depend on the processor")]
    fn from(status: Stat) -> Self {
        Self {
            device: status.st_dev as u64,
            inode: status.st_ino as u64,
            size: status.st_size as u64,
            mtime: (status.st_mtime as i64, status.st_mtime_nsec as i64),
            ctime: (status.st_ctime as i64, status.st_ctime_nsec as i64),
            attributes: Attributes {
                mode: status.st_mode,
                owner: status.st_uid,
                group: status.st_gid,
                links: status.st_nlink as u64,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::statfs::{BTRFS_SUPER_MAGIC, NFS_SUPER_MAGIC};

    use super::*;

    #[test]
    fn only_file_systems_that_refuse_a_misaligned_read_are_probed_below_their_block_size() {
        assert_eq!(min_alignment_on(EXT4_SUPER_MAGIC, 4096), 0);
        assert_eq!(min_alignment_on(XFS_SUPER_MAGIC, 4096), 0);
        assert_eq!(min_alignment_on(BTRFS_SUPER_MAGIC, 4096), 4096);
        assert_eq!(min_alignment_on(NFS_SUPER_MAGIC, 1 << 20), page_size());
    }
}
