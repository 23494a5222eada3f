//! Opening a checkpoint's files: read-only, regular, and still the ones that were checked.

use std::fmt;
use std::fs::{File, FileType};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::evidence::{HeaderEvidence, status_changes};
use crate::error::{Error, Result};
use crate::sys::file::{Access, FileStatus, is_pipe, is_socket, open_again, open_read_only, read_exact_at};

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
    pub resolved: PathBuf,
    /// If there is one, the file is opened again through this, and not by its name.
    descriptor: Option<Arc<File>>,
    pub status: FileStatus,
    /// `None` for a file whose format we do not know.
    pub(super) header: Option<HeaderEvidence>,
}

impl SourceFile {
    pub fn open(path: &Path) -> Result<(Self, File)> {
        let failed = |cause| Error::cannot("open", path, &cause);
        let resolved = path.canonicalize().map_err(|cause| match path.read_link() {
            Ok(target) => {
                let fault =
                    format!("it is a dangling link to {}, expected a file ({cause})", target.display());
                Error::in_checkpoint(path, fault).caused_by(&cause)
            }
            Err(_) => failed(cause),
        })?;
        // The type is checked before opening, because opening a device can have effects. It is checked
        // again afterwards, because the path may have changed in between.
        require_regular(path, resolved.symlink_metadata().map_err(failed)?.file_type())?;
        let file = open_read_only(&resolved, Access::Buffered).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        require_regular(path, metadata.file_type())?;
        let status = FileStatus::of(&file).map_err(failed)?;
        Ok((Self { path: path.to_owned(), resolved, descriptor: None, status, header: None }, file))
    }

    /// A file that is open already. `path` is its present name, with links resolved.
    pub(super) fn of_descriptor(path: &Path, file: Arc<File>) -> Result<Self> {
        let status = FileStatus::of(&file).map_err(|cause| Error::cannot("read", path, &cause))?;
        Ok(Self {
            path: path.to_owned(),
            resolved: path.to_owned(),
            descriptor: Some(file),
            status,
            header: None,
        })
    }

    /// For a file of a known format. It refuses the few lines that a clone without Git LFS has in its place.
    pub fn open_to_parse(path: &Path) -> Result<(Self, File)> {
        const POINTER_START: &[u8] = b"version https://git-lfs";
        const MAX_POINTER_BYTES: u64 = 1024;
        let (source, file) = Self::open(path)?;
        let size = source.size();
        if size <= MAX_POINTER_BYTES && source.read(&file, 0, size as usize)?.starts_with(POINTER_START) {
            return Err(
                source.invalid("it is a Git LFS pointer, expected the file itself; run `git lfs pull`")
            );
        }
        Ok((source, file))
    }

    /// Opens the file again for its payload. The inner error is the kernel's refusal of `access`.
    pub fn reopen(&self, access: Access) -> Result<io::Result<File>> {
        let opened = self.open_path(access)?;
        if let Ok(file) = &opened {
            self.check_identity(file)?;
        }
        Ok(opened)
    }

    /// Opens whatever regular file is at its path now. The inner error is the kernel's refusal of `access`.
    pub(super) fn open_path(&self, access: Access) -> Result<io::Result<File>> {
        if let Some(file) = &self.descriptor {
            return Ok(open_again(file, access));
        }
        let kind = self.resolved.symlink_metadata().map_err(|cause| self.io_error(cause))?.file_type();
        if !kind.is_file() {
            return Err(self.changed(&[format!("it changed from a regular file to {}", describe(kind))]));
        }
        Ok(open_read_only(&self.resolved, access))
    }

    /// Its status now, unless it has been deleted, renamed or replaced.
    pub(super) fn status_at_path(&self) -> Option<FileStatus> {
        let status = FileStatus::at(&self.resolved).ok()?;
        ((status.device, status.inode) == self.identity()).then_some(status)
    }

    pub(super) fn status_of(&self, file: &File) -> Result<FileStatus> {
        FileStatus::of(file).map_err(|cause| self.io_error(cause))
    }

    /// Refuses a descriptor whose status is not what was recorded.
    pub fn check_identity(&self, file: &File) -> Result<()> {
        let now = self.status_of(file)?;
        if status_changes(&self.status, &now).is_empty() { Ok(()) } else { Err(self.changed_to(file, &now)) }
    }

    /// The error for a file whose status is no longer what was recorded. It says whether the header changed too.
    pub(super) fn changed_to(&self, file: &File, now: &FileStatus) -> Error {
        let mut changes = status_changes(&self.status, now);
        changes.extend(self.header_changes(file, now.size).unwrap_or_default());
        self.changed(&changes)
    }

    /// Checks all the change evidence on a descriptor, which may be open for direct I/O.
    pub fn verify(&self, file: &File) -> Result<()> {
        self.check_identity(file)?;
        let changes = self.header_changes(file, self.size()).map_err(|cause| self.io_error(cause))?;
        if changes.is_empty() { Ok(()) } else { Err(self.changed(&changes)) }
    }

    pub(super) fn header_changes(&self, file: &File, size: u64) -> io::Result<Vec<String>> {
        self.header.as_ref().map_or(Ok(Vec::new()), |header| header.changes(self, file, size))
    }

    fn changed(&self, changes: &[String]) -> Error {
        self.invalid(format_args!("{} since the checkpoint was opened", changes.join(", and ")))
    }

    pub fn reopen_buffered(&self) -> Result<File> {
        self.reopen(Access::Buffered)?.map_err(|cause| self.io_error(cause))
    }

    pub fn size(&self) -> u64 {
        self.status.size
    }

    /// The bytes after its header.
    pub(super) fn payload_bytes(&self) -> u64 {
        self.size().saturating_sub(self.header.as_ref().map_or(0, |header| header.base))
    }

    pub fn device(&self) -> u64 {
        self.status.device
    }

    /// Equal for all the paths that lead to one file.
    pub fn identity(&self) -> (u64, u64) {
        (self.status.device, self.status.inode)
    }

    pub fn read(&self, file: &File, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        read_exact_at(file, &mut bytes, offset).map_err(|cause| self.io_error(cause))?;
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

    /// Refuses a file that goes on after its last tensor, with anything but zeros for padding. Something has been
    /// put into it, so the tensors after that place are not where its header says.
    pub fn check_end(&self) -> Result<()> {
        const CHECKED_BYTES: u64 = 4096;
        let size = self.size();
        let Some(end) = self.header.as_ref().and_then(|header| header.end).filter(|&end| end < size) else {
            return Ok(());
        };
        let tail = self.read(&self.reopen_buffered()?, end, CHECKED_BYTES.min(size - end) as usize)?;
        if tail.iter().all(|&byte| byte == 0) {
            return Ok(());
        }
        Err(self.invalid(format_args!(
            "it has {size} bytes, but its last tensor ends at byte {end}, as if a resumed download had repeated a part"
        )))
    }

    /// Refuses a tensor, `first`, whose `end` lies beyond the `start` of the next.
    pub(super) fn check_apart(&self, first: &str, end: u64, second: &str, start: u64) -> Result<()> {
        if end > start {
            return Err(self.invalid(format_args!(
                "tensor {first} ends at byte {end} and overlaps tensor {second}, which starts at {start}"
            )));
        }
        Ok(())
    }

    pub fn invalid(&self, fault: impl fmt::Display) -> Error {
        Error::in_checkpoint(&self.path, fault)
    }

    pub fn io_error(&self, cause: io::Error) -> Error {
        Error::cannot("read", &self.path, &cause)
    }
}

fn require_regular(path: &Path, kind: FileType) -> Result<()> {
    if kind.is_file() {
        return Ok(());
    }
    Err(Error::in_checkpoint(path, format_args!("it is {}, expected a regular file", describe(kind))))
}

fn describe(kind: FileType) -> &'static str {
    match kind {
        _ if kind.is_symlink() => "a symbolic link",
        _ if kind.is_dir() => "a folder",
        _ if is_pipe(kind) => "a pipe",
        _ if is_socket(kind) => "a socket",
        _ => "a device",
    }
}
