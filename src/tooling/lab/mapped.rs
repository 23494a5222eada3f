//! Files mapped for random access, with their share of the page cache held to a budget.
//!
//! A memory cgroup could enforce it, but needs privileges. So this keeps an exact LRU list of pages
//! and drops the oldest between requests, where it costs the reader no time.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};

use super::Drive;
use super::queue::Span;
use crate::checkpoint::SourceFile;
use crate::error::Result;

struct Mapping {
    file: File,
    start: NonNull<c_void>,
    len: usize,
}

impl Mapping {
    fn new(source: &SourceFile) -> Result<Self> {
        let file = source.reopen_buffered()?;
        let len = source.size() as usize;
        let size = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(None, size, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, &file, 0) };
        let mapping = Self { start: start.map_err(|cause| source.io_error(cause.into()))?, file, len };
        // SAFETY: advice on our own mapping, which changes no contents.
        unsafe { madvise(mapping.start, len, MmapAdvise::MADV_RANDOM) }
            .map_err(|cause| source.io_error(cause.into()))?;
        Ok(mapping)
    }

    fn evict(&self, offset: usize, len: usize) {
        // SAFETY: the page is in our own read-only mapping of a file, from which it can be read again.
        let _ = unsafe { madvise(self.start.byte_add(offset), len, MmapAdvise::MADV_DONTNEED) };
        let _ = posix_fadvise(&self.file, offset as i64, len as i64, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and nothing borrows from it.
        let _ = unsafe { munmap(self.start, self.len.max(1)) };
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Page {
    /// The index of its file.
    file: usize,
    offset: usize,
}

pub(super) struct Mapped {
    mappings: HashMap<usize, Mapping>,
    page_bytes: usize,
    max_pages: usize,
    last_use: HashMap<Page, u64>,
    /// Oldest first. An entry is stale if its page has been used again.
    uses: VecDeque<(Page, u64)>,
    clock: u64,
}

impl Mapped {
    pub fn new(drive: &Drive, budget: u64) -> Result<Self> {
        let mappings = drive.used().map(|index| Ok((index, Mapping::new(&drive.sources[index])?)));
        // SAFETY: this only reads a constant of the system.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        Ok(Self {
            mappings: mappings.collect::<Result<_>>()?,
            page_bytes,
            max_pages: budget as usize / page_bytes,
            last_use: HashMap::new(),
            uses: VecDeque::new(),
            clock: 0,
        })
    }

    pub fn bytes(&self, span: Span) -> &[u8] {
        let mapping = &self.mappings[&span.file];
        // SAFETY: the mapping lives as long as `self`. Like every reader that maps a file, this one relies
        // on nobody changing it meanwhile, which is one reason why the engine maps none.
        let whole = unsafe { std::slice::from_raw_parts(mapping.start.as_ptr().cast(), mapping.len) };
        &whole[span.offset as usize..][..span.len]
    }

    /// Records that `span` was read.
    pub fn record_use(&mut self, span: Span) {
        let Span { file, offset, len } = span.widened(self.page_bytes);
        for offset in (offset as usize..offset as usize + len).step_by(self.page_bytes) {
            self.clock += 1;
            let page = Page { file, offset };
            self.last_use.insert(page, self.clock);
            self.uses.push_back((page, self.clock));
        }
    }

    /// Drops the least recently used pages that are over the budget.
    pub fn trim(&mut self) {
        while self.last_use.len() > self.max_pages {
            let (page, used) = self.uses.pop_front().expect("every page has its last use listed");
            if self.last_use.get(&page) == Some(&used) {
                self.last_use.remove(&page);
                self.mappings[&page.file].evict(page.offset, self.page_bytes);
            }
        }
    }
}
