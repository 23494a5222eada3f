//! The settings of the expert store.

use std::str::FromStr;

use serde::Deserialize;

use super::by_name;
use crate::error::{Error, Result};

/// The `[experts]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ExpertConfig {
    /// Slots for each layer. A layer with fewer experts gets one for each.
    pub slots: usize,
    /// A ceiling on slots and staging together, in MiB.
    pub cache_mib: u64,
    /// How the expert to evict is chosen.
    #[serde(default)]
    pub policy: Policy,
    /// Whether layers have their own slots, or share a pool.
    #[serde(default)]
    pub sharing: Sharing,
    /// MiB of page-locked host memory that caches experts for a GPU's slots, in addition to `cache_mib`.
    #[serde(default)]
    pub host_cache_mib: u64,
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sharing {
    /// Each layer has its own.
    #[default]
    Layer,
    /// Layers whose experts have the same types and shapes put theirs in one pool, which gets
    /// top-k spare slots besides.
    Pool,
}

impl ExpertConfig {
    /// Both numbers must be non-zero. They have no defaults, because they decide how much memory
    /// the engine takes from the application.
    pub fn new(slots: usize, cache_mib: u64) -> Self {
        Self { slots, cache_mib, policy: Policy::default(), sharing: Sharing::default(), host_cache_mib: 0 }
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
