//! Files mapped for random access, with their share of the page cache held to a budget.
//!
//! A memory cgroup could enforce it, but needs privileges. So this keeps an exact LRU list of pages
//! and drops the oldest between requests, where it costs the reader no time.

use std::collections::{HashMap, VecDeque};

use super::Drive;
use crate::error::Result;
use crate::sys::command::bare_ring::Span;
use crate::sys::command::random_mapping::{RandomMapping, page_size};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Page {
    /// The index of its file.
    file: usize,
    offset: usize,
}

pub(super) struct Mapped {
    mappings: HashMap<usize, RandomMapping>,
    page_bytes: usize,
    max_pages: usize,
    last_use: HashMap<Page, u64>,
    /// Oldest first. An entry is stale if its page has been used again.
    uses: VecDeque<(Page, u64)>,
    clock: u64,
}

impl Mapped {
    pub fn new(drive: &Drive, budget: u64) -> Result<Self> {
        let mappings = drive.used().map(|index| {
            let source = &drive.sources[index];
            let mapping = RandomMapping::new(source.reopen_buffered()?, source.size() as usize);
            Ok((index, mapping.map_err(|cause| source.io_error(cause))?))
        });
        let page_bytes = page_size();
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
        &self.mappings[&span.file].bytes()[span.offset as usize..][..span.len]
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
                self.mappings[&page.file].evict_page(page.offset);
            }
        }
    }
}
