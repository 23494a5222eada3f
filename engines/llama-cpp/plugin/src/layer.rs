//! Computes one layer's experts for a batch: on its GPU as far as that goes, and otherwise on the CPU.

use std::cell::Cell;

use anyhow::Result;
use understage::unstable::monitor::Phase;
use understage::{Acquire, Priority, Waves};

use crate::chain::Chain;
use crate::chain::batch::Batch;
use crate::engines::OpenModel;
use crate::gpu::Request;
use crate::host::{Node, buffers};
use crate::models::{Name, SET_LAYERS};
use crate::on_cpu::OnCpu;
use crate::workspace::Workspace;

/// A prompt of this many tokens computes for long enough that it pays to read far ahead, though that evicts the
/// experts that decode was using.
const MIN_BORROWING_TOKENS: usize = 128;
/// After so many layers with no miss, guessing costs more than it could save.
const MAX_QUIET_LAYERS: usize = 32;

thread_local! {
    /// Of the pass that this thread has under way.
    static LATEST_LAYER: Cell<Option<u32>> = const { Cell::new(None) };
}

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
        enter_layer(&batch, is_decode, model);
        let outcome = compute_batch(&batch, is_decode, workspace, model, totals);
        if outcome.is_err() || is_last(chain, model) {
            LATEST_LAYER.set(None);
            model.monitor.end_pass();
        }
        outcome?;
        workspace.scratch.inputs = copies;
        if is_decode {
            workspace.scratch.shrink();
        }
    }
    Ok(())
}

/// Tells the monitor if this layer begins a pass. The one before may not have reached the last layer, which llama.cpp
/// skips when no logits are wanted.
fn enter_layer(batch: &Batch<'_>, is_decode: bool, model: &OpenModel) {
    let layer = batch.chain.layer % SET_LAYERS;
    if LATEST_LAYER.replace(Some(layer)).is_none_or(|latest| layer < latest) {
        let phase = match batch.tokens() {
            1 => Some(Phase::Generation),
            _ if is_decode => None,
            _ => Some(Phase::Prompts),
        };
        model.monitor.begin_pass(phase, batch.tokens());
    }
}

/// Whether the chain has the last product of the model's last layer. With a LoRA, each product is a chain.
fn is_last(chain: &Chain<'_>, model: &OpenModel) -> bool {
    let banks = model.engine.checkpoint().expert_banks().iter();
    let last = banks.rev().find(|bank| bank.planes().iter().any(|plane| plane.name() == "down"));
    let is_down =
        |weights: Node<'_>| matches!(Name::parse(weights.name()), Some(Name::Experts { plane: "down", .. }));
    last.is_some_and(|bank| bank.layer() == chain.layer) && chain.weights().any(is_down)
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
    let request = Request { batch, workspace, start_waves: &start_waves, monitor: &model.monitor, totals };
    // SAFETY: the caller's promise.
    if unsafe { model.gpus.compute(request) }? {
        return Ok(());
    }
    let waves = start_waves(workspace, &[])?;
    let mut on_cpu = OnCpu::new(batch, workspace);
    for lease in waves {
        // SAFETY: the caller's promise.
        unsafe { on_cpu.compute(&lease?) }?;
    }
    model.monitor.count(|stats| stats.host_expert_pairs += on_cpu.pairs as u64);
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
