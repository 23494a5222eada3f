//! Merged `ffn_*_exps` tensors in any GGUF model.

use std::collections::BTreeSet;

use super::gguf::Gguf;
use super::{ExpertBank, Plane};
use crate::error::Result;

pub(super) fn banks(gguf: &Gguf) -> Result<Vec<ExpertBank>> {
    let setting = |key: &str| gguf.integer::<u32>(&format!("{}.{key}", gguf.architecture));
    // DeepSeek's published file uses Hugging Face's key names. Some models list a top-k for each
    // layer; it only sizes staging, so it is then left unknown.
    let top_k =
        ["expert_used_count", "num_experts_per_tok"].into_iter().find_map(|key| setting(key).ok().flatten());
    let first_draft_layer = match setting("nextn_predict_layers")? {
        Some(drafts) => setting("block_count")?.map(|blocks| blocks.saturating_sub(drafts)),
        None => None,
    };
    let layers: BTreeSet<u32> = gguf.tensors.keys().filter_map(|name| routed_layer(name)).collect();
    layers
        .into_iter()
        .filter(|&layer| first_draft_layer.is_none_or(|draft| layer < draft))
        .map(|layer| ExpertBank::new(layer, top_k, planes(gguf, layer)?, gguf.path()))
        .collect()
}

fn routed_layer(tensor: &str) -> Option<u32> {
    let (layer, projection) =
        tensor.strip_prefix("blk.")?.strip_suffix("_exps.weight")?.split_once(".ffn_")?;
    ["gate", "up", "gate_up", "down"].contains(&projection).then(|| layer.parse().ok())?
}

fn tensor_name(layer: u32, projection: &str) -> String {
    format!("blk.{layer}.ffn_{projection}_exps.weight")
}

fn planes(gguf: &Gguf, layer: u32) -> Result<Vec<Plane>> {
    let gated = |name: &String| name.ends_with(".ffn_gate_exps.weight");
    let projections: &[&str] = if gguf.tensors.contains_key(&tensor_name(layer, "gate_up")) {
        &["gate_up", "down"]
    } else if gguf.tensors.keys().any(gated) {
        &["gate", "up", "down"]
    } else {
        // Some models have no gate in any layer.
        &["up", "down"]
    };
    let plane = |&name: &&'static str| {
        let tensor = gguf.tensor(&tensor_name(layer, name))?;
        let ([columns, rows, experts] | [columns, rows, experts, 1]) = tensor.dims[..] else {
            return Err(gguf.mismatch(&tensor, "dimensions [columns, rows, experts]"));
        };
        Ok(Plane {
            name,
            encoding: tensor.kind.name.to_owned(),
            shape: [rows, columns],
            experts,
            bytes: (tensor.len / experts) as usize,
            extent: tensor.extent,
        })
    };
    projections.iter().map(plane).collect()
}
