//! Experts in any GGUF model: merged `ffn_*_exps` and `ffn_*_chexps` tensors, or one for each expert.

use std::collections::BTreeMap;

use super::shapes::Storage;
use super::{BankId, Projection};
use crate::checkpoint::gguf::{Gguf, Tensor};
use crate::checkpoint::{Contents, ExpertBank, Plane, decimal};
use crate::error::Result;

/// What the names of a bank's tensors say.
#[derive(Default)]
struct Found {
    projections: Vec<Projection>,
    /// The largest id, if each expert has tensors of its own.
    last_expert: Option<u32>,
}

pub(in crate::checkpoint) fn add_banks(gguf: &Gguf, contents: &mut Contents) -> Result<()> {
    let mut found = BTreeMap::<BankId, Found>::new();
    for (id, projection, expert) in gguf.names().filter_map(parse) {
        let bank = found.entry(id).or_default();
        bank.projections.push(projection);
        bank.last_expert = bank.last_expert.max(expert);
    }
    if found.is_empty() {
        return Ok(());
    }
    let keys = gguf.keys(&gguf.architecture);
    // DeepSeek's published file uses Hugging Face's key names. Some models list a top-k for each
    // layer; it only sizes staging, so it is then left unknown.
    let hint = |names: [&str; 2]| names.into_iter().find_map(|key| keys.optional::<u32>(key).ok().flatten());
    let top_k = hint(["expert_used_count", "num_experts_per_tok"]);
    let stated_experts = hint(["expert_count", "n_routed_experts"]).unwrap_or(0);
    if let Some(drafts) = keys.optional::<u32>("nextn_predict_layers")?
        && let Some(blocks) = keys.optional::<u32>("block_count")?
    {
        // DeepSeek V4's files count a draft block that they do not have.
        let is_draft = |layer| gguf.names_from(format!("blk.{layer}.nextn.")).next().is_some();
        found.retain(|id, _| id.layer < blocks.saturating_sub(drafts) || !is_draft(id.layer));
    }
    let gated =
        contents.implies_gates() || found.values().any(|bank| bank.projections.contains(&Projection::Gate));

    let mut routed = Vec::new();
    let mut chunks = Vec::new();
    for (id, bank) in found {
        let projections = Projection::required(bank.projections.contains(&Projection::GateUp), gated);
        let plane = |&projection: &Projection| match bank.last_expert {
            None => merged_plane(gguf, id, projection),
            Some(last) => separate_plane(gguf, id, projection, last.max(stated_experts.saturating_sub(1))),
        };
        let planes = projections.iter().map(plane).collect::<Result<Vec<_>>>()?;
        Storage { padded: true, ..Storage::default() }
            .sizes(&projections.iter().copied().zip(&planes).collect::<Vec<_>>(), &gguf.files)?;
        for extent in planes.iter().flat_map(Plane::extents) {
            let stem = extent.tensor.trim_end_matches(".weight");
            contents.companions.extend(gguf.siblings(stem).map(str::to_owned));
        }
        let bank = ExpertBank::new(id.layer, top_k, planes, &gguf.files)?;
        if id.chunks {
            chunks.push(bank.into_chunks(&routed, keys.optional("experts_per_group")?, &gguf.files)?);
        } else {
            routed.push(bank);
        }
    }
    contents.set_banks(routed, chunks);
    Ok(())
}

/// What the name of a GGUF tensor that holds all of a layer's experts says about it.
#[derive(Debug, Clone, Copy)]
pub struct GgufExperts {
    /// The model's number for the layer.
    pub layer: u32,
    /// Whether they are its chunk experts.
    pub chunk_experts: bool,
    /// `gate`, `up`, `gate_up` or `down`.
    pub plane: &'static str,
}

impl GgufExperts {
    /// `None` for any other tensor.
    pub fn named(tensor: &str) -> Option<Self> {
        let (id, projection, None) = parse(tensor)? else { return None };
        Some(Self { layer: id.layer, chunk_experts: id.chunks, plane: projection.name() })
    }
}

/// The bank and the projection that a tensor's name gives, and its expert unless it holds them all.
fn parse(tensor: &str) -> Option<(BankId, Projection, Option<u32>)> {
    let (layer, rest) = tensor.strip_prefix("blk.")?.strip_suffix(".weight")?.split_once(".ffn_")?;
    let (name, chunks, expert) = match (rest.rsplit_once('_'), rest.split_once('.')) {
        (Some((name, "exps")), _) => (name, false, None),
        (Some((name, "chexps")), _) => (name, true, None),
        (_, Some((name, expert))) => (name, false, Some(decimal(expert)?)),
        _ => return None,
    };
    let projection = Projection::ALL.into_iter().find(|projection| projection.name() == name)?;
    Some((BankId { chunks, layer: decimal(layer)? }, projection, expert))
}

fn merged_plane(gguf: &Gguf, id: BankId, projection: Projection) -> Result<Plane> {
    let ending = if id.chunks { "chexps" } else { "exps" };
    let tensor = gguf.tensor(&format!("blk.{}.ffn_{}_{ending}.weight", id.layer, projection.name()))?;
    let experts = match tensor.dims[..] {
        [_, _, experts] | [_, _, experts, 1] => experts,
        // ggml drops trailing ones, and a small model may have one chunk expert.
        [_, _] if id.chunks => 1,
        _ => return Err(gguf.mismatch(&tensor, "dimensions [columns, rows, experts]")),
    };
    Ok(Plane { experts, bytes: (tensor.extent.len / experts) as usize, ..plane_of(projection, tensor) })
}

fn separate_plane(gguf: &Gguf, id: BankId, projection: Projection, last_expert: u32) -> Result<Plane> {
    let tensor = |expert| gguf.tensor(&format!("blk.{}.ffn_{}.{expert}.weight", id.layer, projection.name()));
    let first = tensor(0)?;
    if first.dims.len() != 2 {
        return Err(gguf.mismatch(&first, "dimensions [columns, rows]"));
    }
    let kind = first.kind;
    let dims = first.dims.clone();
    let mut plane = plane_of(projection, first);
    for expert in 1..=last_expert {
        let next = tensor(expert)?;
        if next.kind.id != kind.id || next.dims != dims {
            return Err(gguf.mismatch(&next, format_args!("{} {dims:?} as in {}", kind.name, plane.tensor())));
        }
        plane.extents.push(next.extent);
        plane.experts += 1;
    }
    Ok(plane)
}

/// A plane in which the whole tensor is one expert. The tensor has at least two dimensions.
fn plane_of(projection: Projection, tensor: Tensor) -> Plane {
    Plane {
        name: projection.name().into(),
        encoding: tensor.kind.name.into(),
        shape: vec![tensor.dims[1], tensor.dims[0]],
        experts: 1,
        bytes: tensor.extent.len as usize,
        extents: vec![tensor.extent],
    }
}
