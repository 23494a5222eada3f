//! Allocates an engine's large memory as planned: staging and resident tables. [`super::slots`] adds the slots.

use super::OpenOptions;
use super::plan::{ExpertPlan, RowPlan};
use crate::actor::StagingCache;
use crate::checkpoint::Table;
use crate::config::Config;
use crate::device::DeviceContext;
use crate::error::Result;
use crate::io::Files;
use crate::memory::resident::{Held, Resident};
use crate::memory::row_cache::RowCache;
use crate::memory::{Buffer, HostMemory, Pages};
use crate::runtime::Placement;

pub(super) struct Allocator<'a> {
    pub config: &'a Config,
    pub memory: &'a dyn HostMemory,
    pub device: &'a mut DeviceContext,
    pub placement: &'a Placement,
    /// Whether the memory for rows is touched now, and not in the middle of a request.
    pub populates: bool,
    pub warnings: &'a mut Vec<String>,
}

impl Allocator<'_> {
    /// Memory that only the actors see, and that a forked child therefore does not need.
    pub fn pages(&mut self, len: usize) -> Result<Box<dyn Pages>> {
        let pages = self.pages_on_node(len)?;
        pages.exclude_from_forks();
        Ok(pages)
    }

    pub fn pages_on_node(&mut self, len: usize) -> Result<Box<dyn Pages>> {
        let pages = self.memory.allocate(len)?;
        let node = self.placement.node;
        if self.placement.binds_memory
            && let Err(cause) = pages.prefer_node(node)
        {
            self.warnings.push(format!("memory is not bound to NUMA node {node}: {cause}"));
        }
        Ok(pages)
    }

    /// Memory that requests for rows pass through.
    pub fn row_pages(&mut self, len: usize) -> Result<Box<dyn Pages>> {
        let mut pages = self.pages(len)?;
        if self.populates {
            pages.populate();
        }
        Ok(pages)
    }

    /// Reads what the plan holds of the tables. After a failure nothing of them stays allocated.
    pub fn resident(
        &mut self,
        tables: &[Table],
        plan: &RowPlan,
        files: &Files,
        options: &mut OpenOptions<'_>,
    ) -> Result<Resident> {
        let total = plan.fills(tables).map(|(_, bytes)| bytes as u64).sum();
        let mut done = 0;
        let mut progress = |bytes: usize| {
            done += bytes as u64;
            if let Some(report) = &mut options.progress {
                report(done, total);
            }
            options.check_cancel()
        };
        let mut fills = plan.fills(tables);
        let mut fill_next = |is_pinned: bool| -> Result<Buffer> {
            let (fill, len) = fills.next().expect("everything that is held has a fill");
            let mut pages = self.pages(len)?;
            if is_pinned && self.config.memory.lock {
                self.lock(&*pages)?;
            }
            fill.run(pages.bytes_mut(), files, self.memory, &mut progress)?;
            files.verify()?;
            if is_pinned { self.device.register(pages) } else { Ok(Buffer::from_pages(pages, None)) }
        };
        let held = plan.held.iter().map(|held| match held {
            Held::Rows(_) => fill_next(true).map(Held::Rows),
            Held::Planes(planes) => {
                let planes = planes.iter().map(|bytes| bytes.map(|_| fill_next(false)).transpose());
                planes.collect::<Result<_>>().map(Held::Planes)
            }
        });
        held.collect::<Result<_>>().map(Resident)
    }

    /// Sees to it that a pinned table will stay out of swap.
    fn lock(&mut self, pages: &dyn Pages) -> Result<()> {
        let Some(accelerator) = self.device.accelerator() else { return pages.lock() };
        // Most drivers lock pages when they are registered, outside RLIMIT_MEMLOCK. So a configuration for a GPU
        // does not depend on that limit, and is not refused on the machines whose drivers do not.
        if !accelerator.registering_locks()?
            && let Err(cause) = pages.lock()
        {
            const WARNING: &str = "a pinned table may be swapped, because this GPU's driver does not lock it";
            if !self.warnings.iter().any(|known| known.starts_with(WARNING)) {
                self.warnings.push(format!("{WARNING}: {cause}"));
            }
        }
        Ok(())
    }

    pub fn row_cache(&mut self, len: usize) -> Result<Option<RowCache>> {
        if len == 0 {
            return Ok(None);
        }
        Ok(Some(RowCache::new(Buffer::from_pages(self.row_pages(len)?, None))))
    }

    pub fn expert_staging(&mut self, plan: &ExpertPlan) -> Result<StagingCache> {
        let mut buffers = Vec::new();
        for _ in 0..plan.loads + plan.cached {
            let pages = self.pages(plan.load_bytes)?;
            buffers.push(self.device.staging(pages, self.warnings));
        }
        Ok(StagingCache::new(buffers, plan.top_k, plan.cached > 0))
    }
}
