//! Opening a checkpoint's files: read-only, regular, and still the ones that were checked.

use std::fmt;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};

use crate::error::{Error, Result, ensure, error};

/// Where a tensor's bytes lie.
#[derive(Debug, Clone)]
pub(crate) struct Extent {
    pub tensor: String,
    /// An index into the checkpoint's files.
    pub file: usize,
    pub offset: u64,
    pub len: u64,
}

/// A file as it was when its header was read.
#[derive(Debug, Clone)]
pub(crate) struct SourceFile {
    /// As the user knows it. In a Hugging Face cache, `resolved` is a blob with no useful name.
    pub path: PathBuf,
    resolved: PathBuf,
    metadata: Metadata,
}

impl SourceFile {
    pub fn open(path: &Path) -> Result<(Self, File)> {
        let failed = |cause| error!(Io, "cannot open {}: {cause}", path.display());
        let resolved = path.canonicalize().map_err(failed)?;
        let file = open_read_only(&resolved, OFlag::empty()).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        ensure!(metadata.is_file(), Checkpoint, "{}: expected a regular file", path.display());
        Ok((Self { path: path.to_owned(), resolved, metadata }, file))
    }

    /// Opens the file again for its payload. The inner error is the kernel's answer to `flags`.
    pub fn reopen(&self, flags: OFlag) -> Result<io::Result<File>> {
        let file = match open_read_only(&self.resolved, flags) {
            Ok(file) => file,
            Err(cause) => return Ok(Err(cause)),
        };
        self.check_identity(&file)?;
        Ok(Ok(file))
    }

    /// Refuses a descriptor whose status is not what was recorded. This reads nothing.
    pub fn check_identity(&self, file: &File) -> Result<()> {
        let now = file.metadata().map_err(|cause| self.io_error(cause))?;
        for ((field, before), (_, after)) in identity(&self.metadata).into_iter().zip(identity(&now)) {
            if before != after {
                return Err(self.invalid(format_args!(
                    "its {field} changed from {before} to {after} since the checkpoint was opened"
                )));
            }
        }
        Ok(())
    }

    /// Checks all the change evidence on a descriptor, which may be open for direct I/O.
    pub fn verify(&self, file: &File) -> Result<()> {
        self.check_identity(file)
    }

    pub fn reopen_buffered(&self) -> Result<File> {
        self.reopen(OFlag::empty())?.map_err(|cause| self.io_error(cause))
    }

    pub fn size(&self) -> u64 {
        self.metadata.len()
    }

    pub fn device(&self) -> u64 {
        self.metadata.dev()
    }

    pub fn read(&self, file: &File, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, offset).map_err(|cause| self.io_error(cause))?;
        Ok(bytes)
    }

    /// Refuses a tensor whose `len` bytes from `offset` do not lie inside the file.
    pub fn check_extent(&self, tensor: &str, offset: u64, len: u64) -> Result<()> {
        let end = u128::from(offset) + u128::from(len);
        if end > u128::from(self.size()) {
            return Err(self.invalid(format_args!(
                "tensor {tensor} ends at byte {end}, but the file has {} bytes; is it truncated?",
                self.size()
            )));
        }
        Ok(())
    }

    pub fn invalid(&self, fault: impl fmt::Display) -> Error {
        error!(Checkpoint, "{}: {fault}", self.path.display())
    }

    pub fn io_error(&self, cause: io::Error) -> Error {
        error!(Io, "cannot read {}: {cause}", self.path.display())
    }
}

fn identity(metadata: &Metadata) -> [(&'static str, i128); 4] {
    let modified = i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec());
    [
        ("device", metadata.dev().into()),
        ("inode", metadata.ino().into()),
        ("size", metadata.len().into()),
        ("mtime", modified),
    ]
}

fn open_read_only(resolved: &Path, flags: OFlag) -> io::Result<File> {
    // O_NONBLOCK keeps a FIFO from hanging the open. It must not stay, or io_uring would refuse
    // reads that have to wait.
    let opening = flags | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = OpenOptions::new().read(true).custom_flags(opening.bits()).open(resolved)?;
    fcntl(&file, FcntlArg::F_SETFL(flags))?;
    // Read-ahead would run from a header into the table. It is only advice, so it may fail.
    let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
    Ok(file)
}
