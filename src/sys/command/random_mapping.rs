//! A file that is mapped for random access, for `bench`'s baseline.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ptr::null_mut;

use nix::sys::resource::{UsageWho, getrusage};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
pub(crate) use rustix::param::page_size;

use crate::sys::page_cache::drop_cached;

pub(crate) struct RandomMapping {
    file: File,
    start: *mut c_void,
    len: usize,
}

impl RandomMapping {
    pub fn new(file: File, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0) }?;
        let mapping = Self { file, start, len };
        // SAFETY: advice on our own mapping, which changes no contents.
        unsafe { madvise(start, len, Advice::Random) }?;
        Ok(mapping)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`. Like every reader that maps a file, this one relies
        // on nobody changing it meanwhile, which is one reason why the engine maps none.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len) }
    }

    pub fn evict_page(&self, offset: usize) {
        assert!(offset < self.len, "the page is in the mapping");
        // SAFETY: the page is in our own read-only mapping of a file, from which it can be read again.
        let _ = unsafe { madvise(self.start.byte_add(offset), page_size(), Advice::LinuxDontNeed) };
        drop_cached(&self.file, offset as u64, page_size());
    }
}

impl Drop for RandomMapping {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and nothing borrows from it.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

/// How many of this thread's touches have had to read the disk.
pub(crate) fn major_faults() -> u64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.major_page_faults() as u64)
}
