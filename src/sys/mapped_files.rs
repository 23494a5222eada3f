//! The files that the application has mapped into this process, and which of their pages stay in memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::ptr::without_provenance_mut;

use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};
use rustix::mm::{Advice, madvise, mlock, munlock};
use rustix::param::page_size;

use super::file::descriptors;
use super::page_cache::drop_cached;
use super::proc;

/// The kernel cuts a request to read ahead down to the drive's limit, which is at least this much.
const READ_AHEAD_BYTES: usize = 128 << 10;

/// A shared, read-only mapping of a file, or a part of one.
#[derive(Debug, Clone, PartialEq)]
pub struct FileMapping {
    /// Where it lies in this process.
    pub addresses: Range<usize>,
    /// The offset in the file of the first address.
    offset: u64,
    inode: u64,
    /// The file's present name. It ends in " (deleted)" if there is none.
    pub path: PathBuf,
}

impl FileMapping {
    /// All that this process has.
    pub fn all() -> Vec<Self> {
        let maps = proc::parse::<MemoryMaps>("/proc/self/maps").into_iter().flatten();
        maps.filter(|map| map.perms == MMPermissions::READ | MMPermissions::SHARED)
            .filter_map(|map| {
                let MMapPath::Path(path) = map.pathname else { return None };
                let addresses = map.address.0 as usize..map.address.1 as usize;
                Some(Self { addresses, offset: map.offset, inode: map.inode, path })
            })
            .collect()
    }

    /// Opens its file: through a descriptor that the process has, because the name may lead elsewhere by now.
    pub fn open(&self) -> io::Result<File> {
        let is_own = |path: &PathBuf| {
            path.read_link().is_ok_and(|name| name == self.path)
                && path.metadata().is_ok_and(|status| status.ino() == self.inode)
        };
        File::open(descriptors().find(is_own).as_ref().unwrap_or(&self.path))
    }

    /// The offset in the file of one of its addresses.
    pub fn offset_of(&self, address: usize) -> u64 {
        self.offset + (address - self.addresses.start) as u64
    }

    /// Whether `part` is what remains of it, now that its ends may have been unmapped.
    pub fn includes(&self, part: &Self) -> bool {
        let start = part.addresses.start;
        self.inode == part.inode && self.addresses.contains(&start) && self.offset_of(start) == part.offset
    }

    /// Undoes any advice that turned read-ahead off.
    pub fn allow_read_ahead(&self) {
        advise(&self.addresses, Advice::Normal);
    }

    /// Takes its pages out of the process, though not out of the page cache. From now on a touch reads one page.
    ///
    /// # Safety
    /// It must still be mapped, or other memory at its addresses would lose its contents.
    pub unsafe fn release(&self) {
        let start = without_provenance_mut(self.addresses.start);
        // SAFETY: a shared mapping's pages are read again from its file.
        let _ = unsafe { madvise(start, self.addresses.len(), Advice::LinuxDontNeed) };
        advise(&self.addresses, Advice::Random);
    }

    /// Takes these addresses' pages out of the page cache, unless some process has them mapped.
    pub fn uncache(&self, addresses: &Range<usize>) {
        if let Ok(file) = File::open(&self.path) {
            drop_cached(&file, self.offset_of(addresses.start), addresses.len());
        }
    }
}

/// Parts of mappings that have been read in, and locked there if the process may do that.
#[derive(Debug)]
pub struct Resident(Vec<Range<usize>>);

impl Resident {
    /// The ranges should lie in mappings of files.
    pub fn new(ranges: Vec<Range<usize>>) -> Self {
        for range in &ranges {
            for start in range.clone().step_by(READ_AHEAD_BYTES) {
                advise(&(start..range.end.min(start + READ_AHEAD_BYTES)), Advice::WillNeed);
            }
        }
        for range in &ranges {
            // SAFETY: locking changes no contents.
            if unsafe { mlock(without_provenance_mut(range.start), range.len()) }.is_err() {
                // Unlocked pages stay too, as long as the figure holds, because our reads bypass the page cache.
                advise(range, Advice::LinuxPopulateRead);
            }
        }
        Self(ranges)
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        for range in &self.0 {
            // SAFETY: unlocking changes no contents.
            let _ = unsafe { munlock(without_provenance_mut(range.start), range.len()) };
        }
    }
}

/// Advice that is not taken costs only speed.
fn advise(addresses: &Range<usize>, advice: Advice) {
    let start = addresses.start - addresses.start % page_size();
    // SAFETY: none of the advice that is given through this function changes any contents.
    let _ = unsafe { madvise(without_provenance_mut(start), addresses.end - start, advice) };
}
