//! The three things that a GPU does with a batch: a trial, all of a prompt, or its own hits beside the CPU.

use anyhow::Result;
use understage::unstable::Placed;
use understage::unstable::monitor::Monitor;
use understage::{Engine, Waves};

use super::hot::HotSlots;
use super::prompt::{Banks, Prompt};
use super::worker::{Worker, add_group};
use crate::chain::batch::Batch;
use crate::chain::group::{Share, pairs_in};
use crate::host::Program;
use crate::host::gpu::{GpuFailure, download, upload};
use crate::on_cpu::OnCpu;
use crate::workspace::{Workspace, grow};

/// Enough for a GPU to choose the kernels that it has for prompts.
const TRIAL_TOKENS: usize = 16;
/// How far a GPU's results may be from the CPU's, relative to their size. Rounding gives about 0.01.
const TRIAL_TOLERANCE: f64 = 0.1;

pub type StartWaves<'a> = dyn Fn(&mut Workspace, &[u32]) -> Result<Waves<'a>> + 'a;

pub struct Request<'r, 'a> {
    pub batch: &'a Batch<'a>,
    pub workspace: &'r mut Workspace,
    /// It is given the experts that need no host slot, ascending.
    pub start_waves: &'r StartWaves<'a>,
    pub monitor: &'r Monitor,
    /// For the sum.
    pub totals: &'r mut [f32],
}

/// A layer's slots on the GPU, and the experts that are computed from them, by ascending id.
pub type Hot<'a> = Option<(&'a HotSlots, &'a [Placed])>;

impl Request<'_, '_> {
    /// Computes one expert on both sides, for a few tokens, and compares.
    ///
    /// # Safety
    ///
    /// As for [`Batch::read`].
    pub unsafe fn trial(&mut self, worker: &mut Worker, banks: &Banks, engine: &Engine) -> Result<()> {
        let sample = self.batch.sample(TRIAL_TOKENS);
        let lease = engine.acquire_to_copy(sample.chain.layer, sample.ids[0])?;
        let [mut expected, mut found] = [(); 2].map(|()| vec![0.0; sample.tokens() * sample.result_width()]);
        let mut on_cpu = OnCpu::new(&sample, self.workspace);
        let mut prompt = Prompt::start(&sample, banks, worker)?;
        // SAFETY: the caller's promise, and the lease outlives the prompt.
        unsafe {
            on_cpu.compute(&lease)?;
            prompt.add_leased(sample.ids[0], &lease)?;
        }
        on_cpu.sum(&mut expected)?;
        prompt.finish(&mut found)?;
        let squares =
            |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
        let error = squares(&mut expected.iter().zip(&found).map(|(a, b)| a - b)).sqrt();
        if error <= TRIAL_TOLERANCE * squares(&mut expected.iter().copied()).sqrt() {
            return Ok(());
        }
        Err(GpuFailure("its results in a trial are not the CPU's".into()).into())
    }

    /// Computes everything on the GPU. An expert that has a hot slot is uploaded straight to that.
    ///
    /// # Safety
    ///
    /// As for [`Batch::read`], and the GPU is idle.
    pub unsafe fn all_on_gpu(self, worker: &mut Worker, banks: &Banks, hot: Hot<'_>) -> Result<()> {
        let Self { batch, workspace, start_waves, monitor, totals } = self;
        // SAFETY: the caller's promise.
        let arrived = unsafe { arrived(hot) };
        let waves = start_waves(workspace, &ids(&arrived))?;
        // The lease is declared first, so that after an error the prompt ends before it.
        let mut lease;
        let mut prompt = Prompt::start(batch, banks, worker)?;
        if let Some((slots, _)) = hot {
            for &placed in &arrived {
                // SAFETY: no slot is promised to another expert until the next batch.
                unsafe { prompt.add(placed.expert, slots.planes(placed)) }?;
            }
            prompt.start_wave()?;
        }
        for wave in waves {
            lease = wave?;
            for &expert in lease.ids() {
                workspace.check_abort()?;
                let found = hot.and_then(|(slots, active)| {
                    Some((slots, active[active.binary_search_by_key(&expert, |placed| placed.expert).ok()?]))
                });
                match found {
                    Some((slots, placed)) => {
                        slots.fill(placed, &lease)?;
                        // SAFETY: as above.
                        unsafe { prompt.add(expert, slots.planes(placed)) }?;
                    }
                    // SAFETY: the lease is dropped after `end_lease`, or after the prompt.
                    None => unsafe { prompt.add_leased(expert, &lease) }?,
                }
            }
            prompt.end_lease()?;
            drop(lease);
        }
        let uploads = prompt.uploads;
        prompt.finish(totals)?;
        monitor.count(|stats| {
            stats.device_expert_pairs += batch.ids.len() as u64;
            stats.expert_uploads += uploads;
        });
        Ok(())
    }

    /// The GPU computes the hot experts, while the CPU computes those in the host's slots and those that land.
    ///
    /// # Safety
    ///
    /// As for [`Batch::read`], and the GPU is idle. The caller waits for it after an error.
    pub unsafe fn on_both(
        self,
        worker: &mut Worker,
        slots: &HotSlots,
        active: &[Placed],
        engine: &Engine,
    ) -> Result<()> {
        let Self { batch, workspace, start_waves, monitor, totals } = self;
        let mut group = Vec::new();
        for &placed in active.iter().filter(|placed| !batch.pairs_of(placed.expert).is_empty()) {
            // SAFETY: the caller's promise.
            if !unsafe { slots.promise(placed) } {
                slots.fetch(placed, engine)?;
            }
            group.push(Share { pairs: batch.pairs_of(placed.expert), planes: slots.planes(placed) });
        }
        let layout = batch.layout(pairs_in(&group).count());
        let scratch =
            worker.working(layout.end + layout.pairs.max(1) * batch.result_width() * size_of::<f32>())?;
        let results = scratch + layout.end;
        if !group.is_empty() {
            let inputs = grow(&mut workspace.scratch.rows, layout.inputs_end() / size_of::<f32>());
            batch.gather(&group, &layout, inputs);
            let mut program = Program::default();
            add_group(&mut program, batch, &group, &layout, [scratch, results]);
            // SAFETY: the working memory has room for the layout and the results, and the slots are whole.
            unsafe {
                upload(inputs, scratch);
                worker.stream.start(&program)?;
            }
        }
        let waves = start_waves(workspace, &ids(active))?;
        let mut on_cpu = OnCpu::new(batch, workspace);
        for lease in waves {
            // SAFETY: the caller's promise.
            unsafe { on_cpu.compute(&lease?) }?;
        }
        if !group.is_empty() {
            worker.stream.wait();
            // SAFETY: the program has written that many rows there.
            unsafe { download(results, on_cpu.room_for(&group)) };
        }
        monitor.count(|stats| {
            stats.device_expert_pairs += layout.pairs as u64;
            stats.host_expert_pairs += on_cpu.pairs as u64;
        });
        on_cpu.sum(totals)
    }
}

/// Promises each active expert its slot, and returns those that are in it.
///
/// # Safety
///
/// The GPU is not computing from the slots.
unsafe fn arrived(hot: Hot<'_>) -> Vec<Placed> {
    let Some((slots, active)) = hot else { return Vec::new() };
    // SAFETY: the caller's promise.
    active.iter().copied().filter(|&placed| unsafe { slots.promise(placed) }).collect()
}

fn ids(placed: &[Placed]) -> Vec<u32> {
    placed.iter().map(|placed| placed.expert).collect()
}
