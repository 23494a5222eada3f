//! One layer's routed experts: planes and extents.

use std::fmt::Display;

use super::{Extent, SourceFile};
use crate::error::{Error, Result};

pub(super) const MAX_EXPERTS: u64 = 1 << 20;

/// The routed experts of one layer.
///
/// Experts are served as stored. An expert's planes are its projections in the order `gate`, `up`, `down`, each
/// followed by its scales. Fused forms have `gate_up` for the first two, and a model with no gate in any layer has
/// only `up` and `down`.
///
/// | Files | Tensors | Models |
/// |---|---|---|
/// | GGUF | `blk.L.ffn_{gate,up,gate_up,down}_exps.weight`, in any ggml type with an id up to 43. Rows may be padded to whole blocks. | any |
/// | | `blk.L.ffn_{gate,up,down}.E.weight` | early Mixtral files |
/// | safetensors, a tensor for each expert | `experts.E.{gate,up,down}_proj.weight` | Qwen, DeepSeek V2 and V3, GLM, OLMoE, Nemotron-H |
/// | | `experts.E.{w1,w3,w2}.weight` | Mixtral, MiniMax, DeepSeek V4.1 |
/// | safetensors, fused | `experts.{gate_up,down}_proj`, transposed or not | Qwen, Gemma 4, Llama 4 |
/// | | `experts.{gate_up,down}_proj_{blocks,scales}`, where gate and up rows alternate | gpt-oss |
/// | | `experts.{w13,w2}_weight`, where they alternate too | Inkling |
/// | | `experts.{fc1,fc2}.weight` | Aria |
/// | | `{block_sparse_moe,mlp}.{input,output}_linear.weight` | Granite, JetMoE |
/// | | `{moe,feed_forward,block_sparse_moe}.{gate,up,down}_proj`, with three dimensions | Step, Ergo |
///
/// | A tensor's ending, after a dot or an underscore | Its plane, for the gate |
/// |---|---|
/// | none, `weight`, `weight_packed`, `qweight`, `blocks` | `gate` |
/// | `weight_scale`, `weight_scale_inv`, `scale`, `scale_inv`, `scales` | `gate_scale` |
/// | `weight_scale_2`, `scale_2`, `scale2` | `gate_scale_2` |
/// | `weight_global_scale` | `gate_global_scale` |
/// | `input_scale`, `activation_scale` | `gate_input_scale` |
/// | `input_global_scale` | `gate_input_global_scale` |
/// | `qzeros`, `weight_zero_point` | `gate_zero_point` |
/// | `g_idx`, `weight_g_idx` | `gate_group_index` |
///
/// Layers may have different numbers of experts. In a folder, a list or a mapping such as
/// `n_routed_experts_per_layer` states them.
///
/// The companion tensors are biases, norms, stated shapes, GGUF's `ffn_*_exps.scale`, an input scale that some
/// experts lack, a single scale for all the experts of a fused tensor, and ERNIE VL's vision experts. Routers,
/// shared experts, attention's experts and draft layers are dense weights. A GGUF's last blocks are drafts only if
/// they have `nextn` tensors.
#[derive(Debug)]
pub struct ExpertBank {
    layer: u32,
    experts: u32,
    top_k: Option<u32>,
    /// In a chunk bank, how many routed experts share each of these.
    group: Option<u32>,
    planes: Vec<Plane>,
}

/// One projection of a bank, or one of its scales. It has the same size for every expert.
#[derive(Debug)]
pub struct Plane {
    pub(super) name: String,
    pub(super) encoding: String,
    pub(super) shape: Vec<u64>,
    pub(super) experts: u64,
    pub(super) bytes: usize,
    /// Either one extent that holds all experts end to end, or one for each expert.
    pub(super) extents: Vec<Extent>,
}

impl ExpertBank {
    /// `planes` is not empty.
    pub(super) fn new(
        layer: u32,
        top_k: Option<u32>,
        planes: Vec<Plane>,
        files: &[SourceFile],
    ) -> Result<Self> {
        let first = &planes[0];
        if first.experts > MAX_EXPERTS {
            let fault = format_args!("has {} experts, expected at most {MAX_EXPERTS}", first.experts);
            return Err(first.invalid(files, fault));
        }
        if let Some(odd) = planes.iter().find(|plane| plane.experts != first.experts) {
            let fault =
                format!("has {} experts, expected {} as in {}", odd.experts, first.experts, first.tensor());
            return Err(odd.invalid(files, fault));
        }
        let experts = first.experts as u32;
        let top_k = top_k.filter(|&k| k > 0).map(|k| k.min(experts));
        Ok(Self { layer, experts, top_k, group: None, planes })
    }

    /// Makes this the chunk bank of its layer. `group` is what the checkpoint states, if it does.
    pub(super) fn into_chunks(
        mut self,
        routed: &[Self],
        group: Option<u32>,
        files: &[SourceFile],
    ) -> Result<Self> {
        let first = &self.planes[0];
        let chunks = self.experts;
        let Ok(index) = routed.binary_search_by_key(&self.layer, Self::layer) else {
            return Err(first.invalid(files, "holds chunk experts, expected routed experts in its layer too"));
        };
        let experts = routed[index].experts;
        let group = group.unwrap_or((experts / chunks).max(1));
        if chunks.checked_mul(group) != Some(experts) {
            return Err(first.invalid(
                files,
                format_args!(
                    "has {chunks} chunk experts, expected one for every {group} of the {experts} routed ones"
                ),
            ));
        }
        self.group = Some(group);
        Ok(self)
    }

    /// The model's number for the layer, from 0. Dense layers leave gaps.
    pub fn layer(&self) -> u32 {
        self.layer
    }

    /// Expert ids must be below this.
    pub fn experts(&self) -> u32 {
        self.experts
    }

    /// Experts routed for each token, if the checkpoint says.
    pub fn top_k(&self) -> Option<u32> {
        self.top_k
    }

    /// The id in this bank that serves a routed id. In a chunk bank it is the id of the expert's
    /// group, computed in f32 as the model does. In any other it is `id` itself.
    pub fn lookup_id(&self, id: u32) -> u32 {
        self.group.map_or(id, |group| (id as f32 * (1.0 / group as f32)) as u32)
    }

    /// An expert's planes, in the order gate, up, down, each followed by its scales.
    pub fn planes(&self) -> &[Plane] {
        &self.planes
    }

    /// Bytes in all planes of one expert.
    pub fn expert_bytes(&self) -> usize {
        self.planes.iter().map(Plane::bytes).sum()
    }
}

impl Plane {
    /// `gate`, `up`, `down`, or `gate_up` where the checkpoint fuses those two. A scale's name adds
    /// a suffix such as `_scale`, `_scale_2`, `_input_scale`, `_zero_point` or `_group_index` to its projection's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The tensor's name in the checkpoint: expert 0's, if each has its own.
    pub fn tensor(&self) -> &str {
        &self.extents[0].tensor
    }

    /// The stored type as its format names it, such as `IQ2_XXS` or `BF16`.
    pub fn encoding(&self) -> &str {
        &self.encoding
    }

    /// One expert's shape in stored elements, slowest dimension first.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Bytes for one expert.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The tensor that holds an expert's plane, and the plane's offset in that tensor's file.
    pub(crate) fn locate(&self, expert: u32) -> (&Extent, u64) {
        match &self.extents[..] {
            [all] => (all, all.offset + u64::from(expert) * self.bytes as u64),
            each => (&each[expert as usize], each[expert as usize].offset),
        }
    }

    pub(crate) fn extents(&self) -> &[Extent] {
        &self.extents
    }

    pub(super) fn invalid(&self, files: &[SourceFile], fault: impl Display) -> Error {
        files[self.extents[0].file].invalid(format_args!("tensor {} {fault}", self.tensor()))
    }
}
