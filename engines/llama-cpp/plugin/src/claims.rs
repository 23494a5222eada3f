//! Which nodes of a graph the plug-in computes.
//!
//! It takes each use of a served weight, and also the rest of a layer's [chain](crate::chain). A layer's experts are
//! then one split, for which each expert is needed once.

use std::sync::{Arc, Once};

use crate::host::devices::Rival;
use crate::host::{Node, Op};
use crate::models::{self, Role};
use crate::{loading, look_ahead, messages, prefer};

/// More nodes than lie between two products in any architecture.
const MAX_DEPTH: usize = 20;

pub fn claims(node: Node<'_>) -> bool {
    if let Some(weight) = loading::offered_weight(node) {
        return loading::takes(node.op(), weight);
    }
    models::note_dense_weights(node);
    if let Some(served) = models::served_by(node) {
        if let Some(ids) = node.source(2) {
            let adjust = move |scores: &[f32], ids: &mut [u32]| prefer::apply_to_guesses(served, scores, ids);
            models::note_routing(&served, ids.extent(0), || {
                look_ahead::Router::behind(ids, Arc::new(adjust))
            });
        }
        prefer::note_product(served, node);
        return true;
    }
    mention_lora(node);
    is_step(node, MAX_DEPTH, false) || is_part_of_sum(node) || is_scale_look_up(node) || prefer::claims(node)
}

/// Whether another device may have a node that it can compute. It would read a served weight through its mapping,
/// or choose experts without [`prefer`].
pub fn leaves(rival: Rival, node: Node<'_>) -> bool {
    match loading::offered_weight(node) {
        Some(weight) => loading::leaves(rival, node.op(), weight),
        None => models::served_by(node).is_none() && prefer::Mark::on(node).is_none(),
    }
}

fn mention_lora(node: Node<'_>) {
    static SAID: Once = Once::new();
    let is_lora = |weight: Node<'_>| weight.name().ends_with("exps.weight.lora_a");
    if node.op() == Op::ExpertProduct && node.source(0).is_some_and(is_lora) && models::is_any_loaded() {
        SAID.call_once(|| {
            messages::say("llama.cpp computes the experts' LoRA itself, so a prompt may read an expert up to three times");
        });
    }
}

/// Whether it is a step of a chain. After the last product a view is none: it belongs to the sum.
fn is_step(node: Node<'_>, depth: usize, is_through_view: bool) -> bool {
    let is_through_view = is_through_view || node.op() == Op::View;
    let follows = |source: Node<'_>| match models::served_by(source).map(|served| served.role) {
        Some(Role::Experts { is_last, .. }) => !(is_last && is_through_view),
        Some(Role::Table(_)) => false,
        None => is_step(source, depth - 1, is_through_view),
    };
    depth > 0
        && matches!(node.op(), Op::RowWise | Op::ExpertBias | Op::View)
        && node.source(0).is_some_and(follows)
}

/// Whether it adds one choice's rows to a chain's sum, or copies those of the only choice.
fn is_part_of_sum(node: Node<'_>) -> bool {
    let term = match node.op() {
        Op::Copy => node.source(0),
        _ => node.source(1).filter(|_| node.op_name() == c"ADD"),
    };
    let rows = term.filter(|term| term.op() == Op::View).and_then(|term| term.source(0));
    let is_product = |rows: Node<'_>| rows.op() == Op::ExpertProduct && models::served_by(rows).is_some();
    rows.is_some_and(|rows| is_product(rows) || is_step(rows, MAX_DEPTH, false))
}

/// A factor for each expert is repeated for each token, and then looked up by the ids.
fn is_scale_look_up(node: Node<'_>) -> bool {
    let Some(source) = node.source(0) else { return false };
    match node.op() {
        Op::GetRows => source.op() == Op::Repeat && is_scale_look_up(source),
        Op::Repeat => {
            let scale = source.owner();
            source.is_host_weight() && scale.name().ends_with("exps.scale")
        }
        _ => false,
    }
}
