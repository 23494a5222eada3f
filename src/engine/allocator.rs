//! Allocates an engine's large memory as planned: staging, slots and resident tables.

use super::plan::{ExpertPlan, RowPlan, SLOT_ARRAY_ALIGNMENT, Served};
use super::{OpenOptions, SlotArray};
use crate::actor::{SlotStore, StagingCache};
use crate::checkpoint::Table;
use crate::config::Config;
use crate::device::DeviceContext;
use crate::error::{Result, ensure};
use crate::io::Files;
use crate::memory::resident::{Held, Resident};
use crate::memory::row_cache::RowCache;
use crate::memory::slots::{Planes, SlotTable};
use crate::memory::{Buffer, HostMemory, Pages};
use crate::policy::Forecast;
use crate::request::CancelToken;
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

    fn pages_on_node(&mut self, len: usize) -> Result<Box<dyn Pages>> {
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
            ensure!(
                !options.cancel.is_some_and(CancelToken::is_cancelled),
                Cancelled,
                "opening was cancelled"
            );
            Ok(())
        };
        let mut fills = plan.fills(tables);
        let mut fill_next = |is_pinned: bool| -> Result<Buffer> {
            let (fill, len) = fills.next().expect("everything that is held has a fill");
            let mut pages = self.pages(len)?;
            // An accelerator's driver locks the pages when they are registered, outside RLIMIT_MEMLOCK.
            if is_pinned && self.config.memory.lock && self.device.accelerator().is_none() {
                pages.lock()?;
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

    /// Cuts the slots out of the application's memory if that is `supplied`, and else out of new memory.
    /// It fills in the addresses of `arrays`.
    pub fn slots(
        &mut self,
        served: Served<'_>,
        plan: &ExpertPlan,
        arrays: &mut [SlotArray],
        supplied: Option<Vec<Buffer>>,
    ) -> Result<SlotStore> {
        let memory = match supplied {
            Some(memory) => {
                self.check_slot_memory(&memory, arrays)?;
                memory
            }
            None => self.slot_memory(plan.slot_bytes, arrays)?,
        };
        for (array, memory) in arrays.iter_mut().zip(&memory) {
            array.address = memory.address();
        }
        let mut memory = memory.into_iter();
        let mut tables = Vec::new();
        for group in &plan.groups {
            let mut slots: Vec<Planes> = (0..group.slots()).map(|_| Vec::new()).collect();
            for (plane, mut array) in served.banks[group.banks[0]].planes().iter().zip(&mut memory) {
                for slot in &mut slots {
                    slot.push(array.split_to(plane.bytes()));
                }
            }
            tables.push(SlotTable::new(slots, group.spare));
        }
        Ok(SlotStore::new(tables, plan.group_of.clone(), plan.forecast.as_deref().map(Forecast::new)))
    }

    fn slot_memory(&mut self, len: usize, arrays: &[SlotArray]) -> Result<Vec<Buffer>> {
        if arrays.is_empty() {
            return Ok(Vec::new());
        }
        let mut all = match self.device.allocate_on_accelerator(len)? {
            Some(memory) => memory,
            // A forked child keeps these, because it may still read a lease.
            None => Buffer::from_pages(self.pages_on_node(len)?, None),
        };
        Ok(arrays
            .iter()
            .map(|array| all.split_to(array.bytes.next_multiple_of(SLOT_ARRAY_ALIGNMENT)))
            .collect())
    }

    fn check_slot_memory(&self, memory: &[Buffer], arrays: &[SlotArray]) -> Result<()> {
        ensure!(
            memory.len() == arrays.len(),
            Config,
            "the slot memory has {} buffers, expected {}, one for each slot array of the plan",
            memory.len(),
            arrays.len()
        );
        for (index, (buffer, array)) in memory.iter().zip(arrays).enumerate() {
            ensure!(
                buffer.len() >= array.bytes && buffer.device() == self.device.device(),
                Config,
                "buffer {index} of the slot memory has {} bytes on {}, expected at least {} on {}",
                buffer.len(),
                buffer.device(),
                array.bytes,
                self.config.device
            );
        }
        Ok(())
    }
}
