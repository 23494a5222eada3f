//! A file in memory that all the processes behind one launcher share. No folder can lose it, or be too full for it.
//!
//! Each process has a page of it: first the size of its slots, for the others, and then a line of text, for the launcher.
//! It holds a lock on that page, which the kernel drops when it ends.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

const NAME: &str = "understage-board";
const PAGE_BYTES: u64 = 8192;
/// The process's number, and its slots.
const HEAD_BYTES: usize = 32;

/// The bytes of a process's expert slots.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, derive_more::Add, derive_more::Sum)]
pub(crate) struct Slots {
    pub resident: u64,
    pub least: u64,
    pub most: u64,
}

/// The launcher's end.
#[derive(Debug)]
pub struct Board(File);

impl Board {
    /// A new one, and the path by which other processes of this user can open it.
    pub fn new() -> io::Result<(Self, PathBuf)> {
        let file = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?);
        let path = path_for_others(&file)?;
        Ok((Self(file), path))
    }

    /// The last line of each process that has joined, in the order of their joining.
    pub fn lines(&self) -> Vec<String> {
        let all = std::fs::read(super::file::path_of_descriptor(&self.0)).unwrap_or_default();
        let line =
            |page: &[u8]| Some(String::from_utf8_lossy(page.get(HEAD_BYTES..)?).lines().next()?.into());
        all.chunks(PAGE_BYTES as usize).filter_map(line).collect()
    }
}

/// A path by which other processes of this user can open a file, while this one has it open.
pub fn path_for_others(file: &File) -> io::Result<PathBuf> {
    // A container may have the host's /proc, in which this process has another number.
    Ok(Path::new("/proc/self").canonicalize()?.join(format!("fd/{}", file.as_raw_fd())))
}

/// One process's part of a board.
#[derive(Debug)]
pub struct Page {
    file: File,
    start: u64,
    process: u32,
}

static OWN: OnceLock<Page> = OnceLock::new();

impl Page {
    /// Joins a launcher's board, for good. It does nothing if that launcher has ended.
    pub fn join(path: &Path) {
        if let Some(page) = Self::claim(path) {
            OWN.get_or_init(|| page);
        }
    }

    fn claim(path: &Path) -> Option<Self> {
        // The launcher's number may be another process's by now.
        path.read_link().ok().filter(|name| name.to_string_lossy().contains(NAME))?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        let number: u64 = Path::new("/proc/self").read_link().ok()?.to_str()?.parse().ok()?;
        let first = file.metadata().ok()?.len().div_ceil(PAGE_BYTES);
        // Others may be joining too.
        let start = (first..first + 1024).map(|page| page * PAGE_BYTES).find(|&start| {
            fcntl(&file, FcntlArg::F_OFD_SETLK(&page_lock(start))).is_ok() && head(&file, start)[0] == 0
        })?;
        file.write_all_at(&number.to_ne_bytes(), start).ok()?;
        Some(Self { file, start, process: std::process::id() })
    }

    /// This process's page, if it has joined a board. A forked child has none.
    pub fn own() -> Option<&'static Self> {
        OWN.get().filter(|page| page.process == std::process::id())
    }

    /// Puts a line in place of the one before. One that is too long for the page is refused.
    pub fn write_line(&self, line: &str) -> io::Result<()> {
        if HEAD_BYTES + line.len() >= PAGE_BYTES as usize {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.file.write_all_at(format!("{line}\n").as_bytes(), self.start + HEAD_BYTES as u64)
    }

    pub(crate) fn publish(&self, Slots { resident, least, most }: Slots) {
        // If this fails, the others take our slots for memory that cannot be given up.
        let _ = self
            .file
            .write_all_at([resident, least, most].map(u64::to_ne_bytes).as_flattened(), self.start + 8);
    }

    /// The number and the slots of each other process that is still running.
    pub(crate) fn others(&self) -> Vec<(u64, Slots)> {
        let is_held = |&start: &u64| {
            let mut lock = page_lock(start);
            fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
                && i32::from(lock.l_type) != libc::F_UNLCK
        };
        let len = self.file.metadata().map_or(0, |status| status.len());
        let heads =
            (0..len).step_by(PAGE_BYTES as usize).filter(is_held).map(|start| head(&self.file, start));
        heads.map(|[process, resident, least, most]| (process, Slots { resident, least, most })).collect()
    }
}

/// What has not been written is 0.
fn head(file: &File, start: u64) -> [u64; 4] {
    let mut words = [[0; 8]; 4];
    let _ = file.read_at(words.as_flattened_mut(), start);
    words.map(u64::from_ne_bytes)
}

pub(super) fn page_lock(start: u64) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start as _,
        l_len: 1,
        l_pid: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_seen_by_the_others_until_it_is_dropped_and_its_line_stays() {
        let (board, path) = Board::new().unwrap();
        let [first, second] = [(); 2].map(|()| Page::claim(&path).unwrap());
        let slots = Slots { resident: 5, least: 1, most: 9 };
        second.publish(slots);
        for (page, line) in [(&first, "a longer line"), (&first, "one"), (&second, "two")] {
            page.write_line(line).unwrap();
        }
        assert_eq!(first.others(), [(u64::from(std::process::id()), slots)]);
        drop(second);
        assert_eq!(board.lines(), ["one", "two"]);
    }
}
