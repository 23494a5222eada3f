//! Which nodes of a graph the plug-in computes.
//!
//! It takes each use of a served weight, and also the nodes between a layer's first product and its last. A layer's
//! experts are then one split, for which each expert is needed once.

use std::sync::Once;

use crate::host::devices::Rival;
use crate::host::{Node, Op};
use crate::models::{self, Role};
use crate::{loading, look_ahead, messages};

/// More nodes than lie between two products in any architecture.
const MAX_DEPTH: usize = 20;

pub fn claims(node: Node<'_>) -> bool {
    if let Some(weight) = loading::offered_weight(node) {
        return loading::takes(node.op(), weight);
    }
    models::note_dense_weights(node);
    if let Some(served) = models::served_by(node) {
        if let Some(ids) = node.source(2) {
            models::note_routing(&served, ids.extent(0), || look_ahead::Router::behind(ids));
        }
        return true;
    }
    mention_lora(node);
    is_between_products(node, MAX_DEPTH) || is_scale_look_up(node)
}

/// Whether another device may have a node that it can compute. It would read a served weight through its mapping.
pub fn leaves(rival: Rival, node: Node<'_>) -> bool {
    match loading::offered_weight(node) {
        Some(weight) => loading::leaves(rival, node.op(), weight),
        None => models::served_by(node).is_none(),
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

fn is_between_products(node: Node<'_>, depth: usize) -> bool {
    let follows = |source: Node<'_>| match models::served_by(source).map(|served| served.role) {
        Some(Role::Experts { is_last, .. }) => !is_last,
        Some(Role::Table(_)) => false,
        None => is_between_products(source, depth - 1),
    };
    depth > 0
        && matches!(node.op(), Op::RowWise | Op::ExpertBias | Op::View)
        && node.source(0).is_some_and(follows)
}

/// A factor for each expert is repeated for each token, and then looked up by the ids.
fn is_scale_look_up(node: Node<'_>) -> bool {
    let Some(source) = node.source(0) else { return false };
    match node.op() {
        Op::GetRows => source.op() == Op::Repeat && is_scale_look_up(source),
        Op::Repeat => {
            let scale = source.owner();
            let name = scale.name();
            source.is_host_weight() && name.ends_with("exps.scale") && !name.contains("ffn_down")
        }
        _ => false,
    }
}
