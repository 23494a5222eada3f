//! Files that are mapped into this process, and which of their pages stay in memory.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::ptr::{null_mut, with_exposed_provenance, without_provenance_mut};

use nix::sys::memfd::{MFdFlags, memfd_create};
use procfs_core::process::{MMPermissions, MemoryMaps};
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mlock, mmap, mmap_anonymous, mprotect, munlock,
    munmap,
};
use rustix::param::page_size;

use super::page_cache::drop_cached;
use super::proc;

/// The kernel cuts a request to read ahead down to the drive's limit, which is at least this much.
const READ_AHEAD_BYTES: usize = 128 << 10;
/// So much is in the page cache beside its copy, while a mapping is made private.
const COPY_BYTES: usize = 8 << 20;

/// Addresses of our own, which are unmapped when this is dropped.
#[derive(Debug)]
pub struct OwnMapping(Range<usize>);

impl OwnMapping {
    /// A whole file, to be read. Nothing of it is resident yet.
    pub fn of(file: &File) -> io::Result<Self> {
        let len = file.metadata()?.len() as usize;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap(null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0) }?.expose_provenance();
        Ok(Self(start..start + len))
    }

    /// Addresses with no memory behind them, which nothing may touch.
    pub fn placeholder(len: usize) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap_anonymous(null_mut(), len, ProtFlags::empty(), flags) }?.expose_provenance();
        Ok(Self(start..start + len))
    }

    /// Where it lies.
    pub fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }

    /// # Safety
    /// It is a file's, and that file does not change meanwhile.
    pub(super) unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(with_exposed_provenance(self.0.start), self.0.len()) }
    }
}

impl Drop for OwnMapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { munmap(without_provenance_mut(self.0.start), self.0.len()) };
    }
}

/// A shared, read-only mapping of a file, or a part of one, whoever made it.
#[derive(Debug, Clone, PartialEq)]
pub struct FileMapping {
    /// Where it lies in this process.
    pub addresses: Range<usize>,
    /// The offset in the file of the first address.
    offset: u64,
    /// Its file's device and inode.
    identity: ((i32, i32), u64),
}

impl FileMapping {
    /// All that this process has.
    pub fn all() -> Vec<Self> {
        let maps = proc::parse::<MemoryMaps>("/proc/self/maps").into_iter().flatten();
        maps.filter(|map| map.perms == MMPermissions::READ | MMPermissions::SHARED)
            .map(|map| Self {
                addresses: map.address.0 as usize..map.address.1 as usize,
                offset: map.offset,
                identity: (map.dev, map.inode),
            })
            .collect()
    }

    /// Whether both map one file.
    pub fn has_same_file(&self, other: &Self) -> bool {
        self.identity == other.identity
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
        unsafe {
            let _ = munlock(start, self.addresses.len());
            let _ = madvise(start, self.addresses.len(), Advice::LinuxDontNeed);
        }
        advise(&self.addresses, Advice::Random);
    }

    /// Reads these addresses in, and keeps them in memory. If the process may not lock them, they become a private
    /// copy, which the kernel cannot drop as it would a file's pages.
    ///
    /// # Safety
    /// It must still be mapped, from `file`, and hold the addresses.
    pub unsafe fn keep_resident(&self, file: &File, ranges: &[Range<usize>]) -> io::Result<()> {
        // SAFETY: locking and unlocking change no contents.
        let lock =
            |range: &Range<usize>| unsafe { mlock(without_provenance_mut(range.start), range.len()) }.is_ok();
        ranges.iter().for_each(read_ahead);
        if ranges.iter().all(lock) {
            return Ok(());
        }
        for range in ranges {
            let first = range.start - range.start % page_size();
            for start in (first..range.end).step_by(COPY_BYTES) {
                let (address, len) = (without_provenance_mut(start), COPY_BYTES.min(range.end - start));
                let offset = self.offset + (start - self.addresses.start) as u64;
                let access = ProtFlags::READ | ProtFlags::WRITE;
                // SAFETY: the same bytes of the same file take the place of the old ones, in one step.
                unsafe {
                    mmap(
                        address,
                        len,
                        access,
                        MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::POPULATE,
                        file,
                        offset,
                    )?;
                    mprotect(address, len, MprotectFlags::READ)?;
                }
                drop_cached(file, offset, len);
            }
        }
        Ok(())
    }
}

fn read_ahead(range: &Range<usize>) {
    for start in range.clone().step_by(READ_AHEAD_BYTES) {
        advise(&(start..range.end.min(start + READ_AHEAD_BYTES)), Advice::WillNeed);
    }
}

/// Takes a part of a file out of the page cache, unless some process has it mapped.
pub fn uncache(file: &File, bytes: &Range<u64>) {
    drop_cached(file, bytes.start, (bytes.end - bytes.start) as usize);
}

/// A file that needs no folder, and a path that leads to it while it is open.
pub fn file_in_memory(contents: &[u8]) -> io::Result<(File, PathBuf)> {
    let mut file = File::from(memfd_create("understage", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(contents)?;
    let path = super::file::path_of_descriptor(&file);
    Ok((file, path))
}

/// Whether a path leads to an open file.
pub fn leads_to(path: &std::path::Path, file: &File) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity =
        |status: io::Result<std::fs::Metadata>| status.ok().map(|status| (status.dev(), status.ino()));
    identity(path.metadata()) == identity(file.metadata())
}

/// Advice that is not taken costs only speed.
fn advise(addresses: &Range<usize>, advice: Advice) {
    let start = addresses.start - addresses.start % page_size();
    // SAFETY: none of the advice that is given through this function changes any contents.
    let _ = unsafe { madvise(without_provenance_mut(start), addresses.end - start, advice) };
}
