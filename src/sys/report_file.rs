//! A file in memory, through which a launched program reports to its launcher. No folder can lose it, or be too
//! full for it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};

const NAME: &str = "understage-report";

/// One end of it.
#[derive(Debug)]
pub struct ReportFile(File);

impl ReportFile {
    /// A new one, and the path by which other processes of this user can open it.
    pub fn new() -> io::Result<(Self, PathBuf)> {
        let file = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?);
        // A container may have the host's /proc, in which this process has another number.
        let path = Path::new("/proc/self").canonicalize()?.join(format!("fd/{}", file.as_raw_fd()));
        Ok((Self(file), path))
    }

    /// `None` if the launcher has ended. Its number may be another process's by then.
    pub fn open(path: &Path) -> Option<Self> {
        path.read_link().ok().filter(|name| name.to_string_lossy().contains(NAME))?;
        File::options().write(true).open(path).ok().map(Self)
    }

    /// Puts a line in place of the one before.
    pub fn write_line(&self, line: &str) -> io::Result<()> {
        self.0.write_all_at(format!("{line}\n").as_bytes(), 0)
    }

    /// The last line that was written.
    pub fn read_line(&self) -> Option<String> {
        let text = std::fs::read(super::file::path_of_descriptor(&self.0)).ok()?;
        String::from_utf8_lossy(&text).lines().next().map(Into::into)
    }
}
