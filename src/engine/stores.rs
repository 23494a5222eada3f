//! Allocates an engine's large memory as planned: staging, slots and resident tables.

use super::plan::{ExpertPlan, RowPlan, SLOT_ARRAY_ALIGNMENT, Served};
use super::{OpenOptions, SlotArray};
use crate::actor::{Shelf, Store};
use crate::checkpoint::Table;
use crate::config::Config;
use crate::device::Target;
use crate::error::{Result, ensure};
use crate::io::Files;
use crate::memory::resident::{Held, Resident};
use crate::memory::row_cache::RowCache;
use crate::memory::slots::{Planes, SlotTable};
use crate::memory::{Buffer, Pages};
use crate::policy::Forecast;
use crate::request::CancelToken;
use crate::runtime::numa::Placement;

pub(super) struct Stores<'a> {
    pub config: &'a Config,
    pub target: &'a Target,
    pub placement: &'a Placement,
    pub warnings: Vec<String>,
}

impl Stores<'_> {
    /// Memory that only the actors see.
    pub fn pages(&mut self, len: usize) -> Result<Pages> {
        self.placed_pages(len).inspect(Pages::keep_from_children)
    }

    fn placed_pages(&mut self, len: usize) -> Result<Pages> {
        let (pages, node) = (Pages::new(len)?, self.placement.node);
        if self.placement.binds_memory
            && let Err(cause) = pages.prefer_node(node)
        {
            self.warnings.push(format!("memory is not bound to NUMA node {node}: {cause}"));
        }
        Ok(pages)
    }

    pub fn staging(&mut self, len: usize) -> Result<Buffer> {
        Ok(self.target.staging(self.pages(len)?))
    }

    /// Reads what the plan holds of the tables. After a failure nothing of them stays mapped.
    pub fn resident(
        &mut self,
        tables: &[Table],
        plan: &RowPlan,
        files: &Files,
        options: &mut OpenOptions<'_>,
    ) -> Result<Resident> {
        let (mut done, total) = (0, plan.fills(tables).map(|(_, bytes)| bytes as u64).sum());
        let mut advance = |bytes: usize| {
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
        let mut fill_next = |pinned: bool| -> Result<Buffer> {
            let (fill, len) = fills.next().expect("everything that is held has a fill");
            let mut pages = self.pages(len)?;
            // A GPU's driver locks the pages for itself, outside RLIMIT_MEMLOCK.
            if pinned && self.config.memory.lock && self.target.cuda_device().is_none() {
                pages.lock()?;
            }
            fill.run(pages.bytes_mut(), files, &mut advance)?;
            files.verify()?;
            if pinned { self.target.register(pages) } else { Ok(Buffer::from_pages(pages, None)) }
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
        (len > 0).then(|| Ok(RowCache::new(Buffer::from_pages(self.pages(len)?, None)))).transpose()
    }

    pub fn shelf(&mut self, plan: &ExpertPlan) -> Result<Shelf> {
        let buffers = (0..plan.loads + plan.cached).map(|_| self.staging(plan.load_bytes));
        Ok(Shelf::new(buffers.collect::<Result<_>>()?, plan.top_k, plan.cached > 0))
    }

    /// Fills in the addresses of `arrays`.
    pub fn slots(
        &mut self,
        served: Served<'_>,
        plan: &ExpertPlan,
        arrays: &mut [SlotArray],
        supplied: Option<Vec<Buffer>>,
    ) -> Result<Store> {
        let memory = match supplied {
            Some(memory) => self.check_slot_memory(&memory, arrays).map(|()| memory)?,
            None => self.slot_memory(plan.slot_bytes, arrays)?,
        };
        arrays.iter_mut().zip(&memory).for_each(|(array, memory)| array.address = memory.address());
        let mut memory = memory.into_iter();
        let tables = plan.groups.iter().map(|group| {
            let mut slots: Vec<Planes> = (0..group.slots()).map(|_| Vec::new()).collect();
            for (plane, mut array) in served.banks[group.banks[0]].planes().iter().zip(&mut memory) {
                slots.iter_mut().for_each(|slot| slot.push(array.split_to(plane.bytes())));
            }
            SlotTable::new(slots, group.spare)
        });
        Ok(Store::new(tables.collect(), plan.group_of.clone(), plan.forecast.as_deref().map(Forecast::new)))
    }

    fn slot_memory(&mut self, len: usize, arrays: &[SlotArray]) -> Result<Vec<Buffer>> {
        if arrays.is_empty() {
            return Ok(Vec::new());
        }
        let mut all = match self.target.allocate_on_gpu(len)? {
            Some(memory) => memory,
            None => Buffer::from_pages(self.placed_pages(len)?, None),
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
                buffer.len() >= array.bytes && buffer.cuda_device() == self.target.cuda_device(),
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
