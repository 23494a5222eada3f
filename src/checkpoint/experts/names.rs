//! What the name of an expert's tensor in safetensors says about it.

use super::Projection;
use crate::checkpoint::decimal;

pub(super) const CHUNKS: &str = ".chunk_experts.";
const ROUTED: &str = ".experts.";
const GRANITE: &str = ".block_sparse_moe.";
/// MLX's stacked experts. They are looked for only to say that they are not served.
const MLX: &str = ".switch_mlp.";

/// Each family's names, in the order of [`Projection::ALL`].
const SPELLINGS: [[Option<&str>; 4]; 3] = [
    [Some("gate_proj"), Some("up_proj"), Some("gate_up_proj"), Some("down_proj")],
    [Some("w1"), Some("w3"), None, Some("w2")],
    [None, None, Some("input_linear"), Some("output_linear")],
];

/// One of a projection's tensors. The variants sort as a slot's planes do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Weight,
    Scale,
    Scale2,
    /// Stands in for `Scale2`, but divides where that multiplies.
    GlobalScale,
    InputScale,
    InputGlobalScale,
}

impl Part {
    /// What a plane's name adds to its projection's.
    pub fn suffix(self) -> &'static str {
        ["", "_scale", "_scale_2", "_global_scale", "_input_scale", "_input_global_scale"][self as usize]
    }

    pub fn concerns_activations(self) -> bool {
        self >= Self::InputScale
    }
}

pub(super) enum Role {
    /// `expert` is `None` for a tensor that holds all of them.
    Plane { expert: Option<u32>, projection: Projection, part: Part },
    /// A bias or the like, which the application loads itself.
    Companion,
    /// An unrecognised part of a projection. The weight may be useless without it.
    Unknown,
}

/// The start of a tensor's name, if that is a module of routed experts.
pub(super) fn module_of(name: &str) -> Option<&str> {
    let through = |marker: &str| name.find(marker).map(|at| &name[..at + marker.len()]);
    let granite = || through(GRANITE).filter(|module| split(&name[module.len()..]).is_some());
    through(ROUTED).or_else(|| through(CHUNKS)).or_else(|| through(MLX)).or_else(granite)
}

/// Whether a module's tensors are in a form that is not served, however they are named.
pub(super) fn is_unsupported(module: &str) -> bool {
    module.ends_with(MLX)
}

/// `member` is a tensor's name after its module.
pub(super) fn role(member: &str) -> Role {
    let Some(Member { expert, projection, suffix, .. }) = split(member) else {
        let belongs_to_an_expert = member.starts_with(|first: char| first.is_ascii_digit());
        return if belongs_to_an_expert { Role::Unknown } else { Role::Companion };
    };
    let part = match suffix.get(1..).unwrap_or_default() {
        "" | "weight" | "weight_packed" | "blocks" => Part::Weight,
        "weight_scale" | "weight_scale_inv" | "scale" | "scale_inv" | "scales" => Part::Scale,
        "weight_scale_2" | "scale_2" => Part::Scale2,
        "weight_global_scale" => Part::GlobalScale,
        "input_scale" | "activation_scale" => Part::InputScale,
        "input_global_scale" => Part::InputGlobalScale,
        "bias" | "weight_shape" => return Role::Companion,
        _ => return Role::Unknown,
    };
    Role::Plane { expert, projection, part }
}

/// A tensor's name after its module, in pieces, so that a missing sibling can be named.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub expert: Option<u32>,
    pub projection: Projection,
    /// Empty, or from the dot or underscore after the projection.
    pub suffix: &'a str,
    family: usize,
}

pub(super) fn split(member: &str) -> Option<Member<'_>> {
    let numbered = member.split_once('.').and_then(|(number, rest)| Some((decimal(number)?, rest)));
    let (expert, rest) = numbered.map_or((None, member), |(expert, rest)| (Some(expert), rest));
    SPELLINGS.iter().enumerate().find_map(|(family, spellings)| {
        spellings.iter().zip(Projection::ALL).find_map(|(spelling, projection)| {
            let suffix = rest.strip_prefix((*spelling)?)?;
            (suffix.is_empty() || suffix.starts_with(['.', '_'])).then_some(Member {
                expert,
                projection,
                suffix,
                family,
            })
        })
    })
}

impl std::fmt::Display for Member<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(expert) = self.expert {
            write!(f, "{expert}.")?;
        }
        let spelling = SPELLINGS[self.family][self.projection as usize];
        write!(f, "{}{}", spelling.unwrap_or(self.projection.name()), self.suffix)
    }
}
