//! The settings of the expert store.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

use super::by_name;
use crate::error::{Error, Result};

/// The `[experts]` table. Its default leaves every choice to [`MemoryConfig::total`](crate::MemoryConfig::total).
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExpertConfig {
    /// Slots for each layer. A layer with fewer experts gets one for each. Left out, there are as many as the
    /// memory allows.
    pub slots: Option<usize>,
    /// The MiB that slots and staging take together. Beside `slots`, it is only a ceiling.
    pub cache_mib: Option<u64>,
    /// How the expert to evict is chosen.
    pub policy: Policy,
    /// Whether layers have their own slots, or share a pool. Left out, it is `layer` if `slots` is given, and
    /// otherwise `pool`.
    pub sharing: Option<Sharing>,
    /// MiB of page-locked host memory that caches experts for a GPU's slots, in addition to `cache_mib`.
    pub host_cache_mib: u64,
    /// How a slot's planes lie in memory.
    pub layout: SlotLayout,
    /// Whether each slot's `up` plane follows its `gate` plane in one array, and likewise for their scales.
    pub join_gate_up: bool,
    /// The layers whose experts are served, if not all. An empty list serves none.
    pub layers: Option<Vec<u32>>,
    /// A file to which the routing of all acquires is written, as a trace.
    pub record: Option<PathBuf>,
    /// Under llama.cpp: whether served experts are computed on the CPU even if their layer is on a GPU.
    pub cpu_only: bool,
    /// Under llama.cpp: the MiB of each GPU that hold the most used experts. Left out, it is what is free there.
    pub gpu_cache_mib: Option<u64>,
    /// Under llama.cpp: the fewest tokens of a batch for which experts are sent to the GPU. Left out, it is measured.
    pub gpu_min_tokens: Option<usize>,
    /// From [`Adapter::max_slots`](super::Adapter::max_slots).
    #[serde(skip)]
    pub(crate) max_slots: Option<usize>,
    /// From [`Adapter::appends_to_record`](super::Adapter::appends_to_record).
    #[serde(skip)]
    pub(crate) appends_to_record: bool,
}

/// How the expert to evict is chosen. The bytes served never depend on it, and a later release may
/// have another default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Policy {
    /// The least likely to be routed to soon, going by the routing so far.
    #[default]
    Forecast,
    /// The least recently used, and among those of one acquire the lowest id.
    Lru,
}

/// Which layers draw on the same slots.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sharing {
    /// Each layer has its own.
    Layer,
    /// Layers whose experts have the same types and shapes put theirs in one pool, which gets
    /// top-k spare slots besides.
    Pool,
}

/// How a slot's planes lie in memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SlotLayout {
    /// `Padded` on the host if neither `slots` nor `join_gate_up` is set, and otherwise `Packed`.
    #[default]
    Auto,
    /// Each plane of all the slots is one [array](crate::SlotArray). A miss is copied from staging, unless its
    /// planes are whole sectors of their file and a free slot takes it.
    Packed,
    /// Each slot has room for the sectors around its planes, so a miss is never copied. There are no arrays: take
    /// each plane's address from [`Lease::planes`](crate::Lease::planes). It is aligned as the plane is in its
    /// file. This is for the host only.
    Padded,
}

impl ExpertConfig {
    pub(crate) fn is_pooled(&self) -> bool {
        self.sharing.map_or(self.slots.is_none(), |sharing| sharing == Sharing::Pool)
    }

    /// The setting that says how many slots there are, if the memory figure does not.
    pub(crate) fn sized_by(&self) -> Option<String> {
        let by_slots = self.slots.map(|slots| format!("experts.slots = {slots}"));
        by_slots.or_else(|| self.cache_mib.map(|mib| format!("experts.cache_mib = {mib}")))
    }

    pub(crate) fn serves_layer(&self, layer: u32) -> bool {
        self.layers.as_ref().is_none_or(|layers| layers.contains(&layer))
    }
}

impl fmt::Display for SlotLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Packed => "packed",
            Self::Padded => "padded",
        })
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        by_name("experts.policy", text)
    }
}

impl FromStr for Sharing {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        by_name("experts.sharing", text)
    }
}
