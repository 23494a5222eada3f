//! Computes one layer's experts for a batch: on its GPU as far as that goes, and otherwise on the CPU.

use anyhow::Result;
use understage::{Acquire, Priority, Waves};

use crate::chain::Chain;
use crate::chain::batch::Batch;
use crate::engines::OpenModel;
use crate::gpu::Request;
use crate::host::buffers;
use crate::models::SET_LAYERS;
use crate::on_cpu::OnCpu;
use crate::report;
use crate::workspace::Workspace;

/// A prompt of this many tokens computes for long enough that it pays to read far ahead, though that evicts the
/// experts that decode was using.
const MIN_BORROWING_TOKENS: usize = 128;
/// After so many layers with no miss, guessing costs more than it could save.
const MAX_QUIET_LAYERS: usize = 32;

/// # Safety
///
/// ggml wants the chain computed now, and the nodes before it have been.
pub unsafe fn compute(chain: &Chain<'_>, workspace: &mut Workspace, model: &OpenModel) -> Result<()> {
    workspace.check_abort()?;
    let mut copies = std::mem::take(&mut workspace.scratch.inputs);
    // SAFETY: the caller's promise.
    unsafe {
        let batch = Batch::read(chain, &mut workspace.cpu, &mut copies)?;
        let is_warm_up = is_warm_up(&batch, model);
        batch.write_zeros(is_warm_up);
        // The inputs have been copied, so nothing else needs the sum's memory.
        let totals = chain.sum.as_ref().map_or(&mut [][..], |sum| sum.node.floats_mut());
        if is_warm_up {
            totals.fill(0.0);
            return Ok(());
        }
        let is_decode = workspace.passes.is_decode(chain.layer % SET_LAYERS, batch.tokens());
        if !is_decode {
            buffers::note_prompt();
        }
        compute_batch(&batch, is_decode, workspace, model, totals)?;
        workspace.scratch.inputs = copies;
        if is_decode {
            workspace.scratch.shrink();
        }
    }
    Ok(())
}

/// # Safety
///
/// As for [`compute`].
unsafe fn compute_batch(
    batch: &Batch<'_>,
    is_decode: bool,
    workspace: &mut Workspace,
    model: &OpenModel,
    totals: &mut [f32],
) -> Result<()> {
    let start_waves =
        |workspace: &mut Workspace, on_gpu: &[u32]| start_waves(batch, is_decode, workspace, model, on_gpu);
    // SAFETY: the caller's promise.
    if unsafe { model.gpus.compute(Request { batch, workspace, start_waves: &start_waves, totals }) }? {
        return Ok(());
    }
    let waves = start_waves(workspace, &[])?;
    let mut on_cpu = OnCpu::new(batch, workspace);
    for lease in waves {
        // SAFETY: the caller's promise.
        unsafe { on_cpu.compute(&lease?) }?;
    }
    report::count(|stats| stats.host_expert_pairs += on_cpu.pairs as u64);
    if batch.chain.sum.is_some() { on_cpu.sum(totals) } else { Ok(()) }
}

/// A warm-up sends its tokens to every expert, to page them all in, and discards the result.
fn is_warm_up(batch: &Batch<'_>, model: &OpenModel) -> bool {
    let choices = batch.top_k() as u32;
    let bank = model.engine.checkpoint().expert_banks().iter().find(|bank| bank.layer() == batch.chain.layer);
    bank.is_some_and(|bank| choices == bank.experts() && bank.top_k().is_some_and(|top_k| top_k < choices))
}

/// Starts reading the batch's experts but for those `on_gpu`, and the guesses for the next layer.
fn start_waves<'m>(
    batch: &Batch<'_>,
    is_decode: bool,
    workspace: &mut Workspace,
    model: &'m OpenModel,
    on_gpu: &[u32],
) -> Result<Waves<'m>> {
    let priority = if is_decode { Priority::Decode } else { Priority::Prefill };
    let acquire = Acquire::new(batch.chain.layer, &batch.ids).priority(priority).held_elsewhere(on_gpu);
    let acquire = acquire.wait_for_slots().in_landing_order();
    let acquire = if batch.tokens() >= MIN_BORROWING_TOKENS { acquire.borrow_pool() } else { acquire };
    let waves = model.engine.waves(&acquire)?;
    let is_missing = |id| waves.resident().binary_search(id).is_err() && on_gpu.binary_search(id).is_err();
    workspace.layers_since_miss =
        if batch.ids.iter().any(is_missing) { 0 } else { workspace.layers_since_miss.saturating_add(1) };
    if is_decode
        && workspace.layers_since_miss < MAX_QUIET_LAYERS
        && let Some((&layer, router)) = model.routers.range(batch.chain.layer + 1..).next()
        && let Some((states, width)) = batch.hidden_states()
    {
        let mut guesses = router.guess(&mut workspace.cpu, states, width, batch.top_k())?;
        // A router may also score experts that have no weights.
        let bank = model.engine.checkpoint().expert_banks().iter().find(|bank| bank.layer() == layer);
        guesses.retain(|&id| bank.is_some_and(|bank| id < bank.experts()));
        model.engine.look_ahead(&Acquire::new(layer, &guesses))?;
    }
    Ok(waves)
}
