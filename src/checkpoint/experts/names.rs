//! What the name of an expert's tensor in safetensors says about it.

use Stacking::{Either, Stacked, StackedOrDense};

use super::Projection;
use crate::checkpoint::decimal;

pub(super) const CHUNKS: &str = ".chunk_experts.";
const ROUTED: &str = ".experts.";
/// MLX's stacked experts. They are looked for only to say that they are not served.
const MLX: &str = ".switch_mlp.";
/// Modules that hold nothing but experts and what belongs to them.
const OWN_MODULES: [&str; 3] = [ROUTED, CHUNKS, MLX];

/// How one family names its experts.
pub(super) struct Rule {
    module: &'static str,
    /// In the order of [`Projection::ALL`]. A projection that the family lacks is empty.
    spellings: [&'static str; 4],
    pub stacking: Stacking,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stacking {
    /// A tensor holds one expert, whose number comes before the projection, or all of them.
    Either,
    Stacked,
    /// A dense layer has the same names, so only a tensor of three dimensions holds experts.
    StackedOrDense,
}

const USUAL: [&str; 4] = ["gate_proj", "up_proj", "gate_up_proj", "down_proj"];
const NUMBERED: [&str; 4] = ["w1", "w3", "", "w2"];
const LINEAR: [&str; 4] = ["", "", "input_linear", "output_linear"];

/// The first rule that fits a name is used. A new family is a new row.
#[rustfmt::skip]
static RULES: [Rule; 12] = [
    Rule { module: ROUTED, spellings: USUAL, stacking: Either },
    // Inkling. It comes before the next row, whose `w2` is the start of its `w2_weight`.
    Rule { module: ROUTED, spellings: ["", "", "w13_weight", "w2_weight"], stacking: Stacked },
    // Mixtral and DeepSeek V4.
    Rule { module: ROUTED, spellings: NUMBERED, stacking: Either },
    Rule { module: ROUTED, spellings: LINEAR, stacking: Either },
    // Aria.
    Rule { module: ROUTED, spellings: ["", "", "fc1", "fc2"], stacking: Stacked },
    // Grovemoe.
    Rule { module: CHUNKS, spellings: USUAL, stacking: Either },
    Rule { module: CHUNKS, spellings: NUMBERED, stacking: Either },
    // Granite.
    Rule { module: ".block_sparse_moe.", spellings: LINEAR, stacking: Stacked },
    Rule { module: ".block_sparse_moe.", spellings: USUAL, stacking: StackedOrDense },
    // JetMoE.
    Rule { module: ".mlp.", spellings: LINEAR, stacking: StackedOrDense },
    // Step.
    Rule { module: ".moe.", spellings: USUAL, stacking: StackedOrDense },
    // Ergo.
    Rule { module: ".feed_forward.", spellings: USUAL, stacking: StackedOrDense },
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
    ZeroPoint,
    /// For each column, the group whose scale it has.
    GroupIndex,
}

impl Part {
    /// What a plane's name adds to its projection's.
    pub fn suffix(self) -> &'static str {
        [
            "",
            "_scale",
            "_scale_2",
            "_global_scale",
            "_input_scale",
            "_input_global_scale",
            "_zero_point",
            "_group_index",
        ][self as usize]
    }

    pub fn concerns_activations(self) -> bool {
        matches!(self, Self::InputScale | Self::InputGlobalScale)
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

/// The start of a tensor's name, if that may be a module of routed experts.
pub(super) fn module_of(name: &str) -> Option<&str> {
    let through = |marker: &str| name.find(marker).map(|at| &name[..at + marker.len()]);
    let shared = |rule: &'static Rule| {
        through(rule.module).filter(|module| rule.split(&name[module.len()..]).is_some())
    };
    let module = OWN_MODULES.into_iter().find_map(through).or_else(|| RULES.iter().find_map(shared))?;
    // JetMoE's attention has experts too.
    (!module.split('.').any(|part| part.ends_with("attention") || part.ends_with("_attn"))).then_some(module)
}

/// Whether every name that starts with `module` belongs to it.
pub(super) fn holds_only_experts(module: &str) -> bool {
    OWN_MODULES.iter().any(|marker| module.ends_with(marker))
}

/// Whether a module's tensors are in a form that is not served, however they are named.
pub(super) fn is_unsupported(module: &str) -> bool {
    module.ends_with(MLX)
}

/// `member` is a tensor's name after its module.
pub(super) fn role(module: &str, member: &str) -> Role {
    let Some(Member { expert, projection, suffix, .. }) = split(module, member) else {
        let belongs_to_an_expert = member.starts_with(|first: char| first.is_ascii_digit());
        return if belongs_to_an_expert { Role::Unknown } else { Role::Companion };
    };
    let part = match suffix.get(1..).unwrap_or_default() {
        "" | "weight" | "weight_packed" | "blocks" | "qweight" => Part::Weight,
        "weight_scale" | "weight_scale_inv" | "scale" | "scale_inv" | "scales" => Part::Scale,
        "weight_scale_2" | "scale_2" | "scale2" => Part::Scale2,
        "weight_global_scale" => Part::GlobalScale,
        "input_scale" | "activation_scale" => Part::InputScale,
        "input_global_scale" => Part::InputGlobalScale,
        "qzeros" | "weight_zero_point" => Part::ZeroPoint,
        "g_idx" | "weight_g_idx" => Part::GroupIndex,
        "bias" | "weight_shape" | "original_shape" | "input_amax" | "input_zero_point" => {
            return Role::Companion;
        }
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
    pub rule: &'static Rule,
}

pub(super) fn split<'a>(module: &str, member: &'a str) -> Option<Member<'a>> {
    RULES.iter().filter(|rule| module.ends_with(rule.module)).find_map(|rule| rule.split(member))
}

impl Rule {
    fn split<'a>(&'static self, member: &'a str) -> Option<Member<'a>> {
        let numbered = member.split_once('.').and_then(|(number, rest)| Some((decimal(number)?, rest)));
        let numbered = numbered.filter(|_| self.stacking == Either);
        let (expert, rest) = numbered.map_or((None, member), |(expert, rest)| (Some(expert), rest));
        let mut spellings =
            self.spellings.iter().zip(Projection::ALL).filter(|(spelling, _)| !spelling.is_empty());
        spellings.find_map(|(spelling, projection)| {
            let suffix = rest.strip_prefix(spelling)?;
            let is_whole = suffix.is_empty() || suffix.starts_with(['.', '_']);
            is_whole.then_some(Member { expert, projection, suffix, rule: self })
        })
    }
}

impl std::fmt::Display for Member<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(expert) = self.expert {
            write!(f, "{expert}.")?;
        }
        let spelling = self.rule.spellings[self.projection as usize];
        write!(f, "{}{}", if spelling.is_empty() { self.projection.name() } else { spelling }, self.suffix)
    }
}
