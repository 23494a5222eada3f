//! The settings for memory.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

use super::optional_size;

/// The `[memory]` table. In TOML, `memory = "8GiB"` is short for `memory.total = "8GiB"`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MemoryConfig {
    /// All that the engine may use, on the host and on a GPU together. It divides that among expert slots,
    /// staging and the row cache, as far as other settings leave those open. Experts are then served even without
    /// an `[experts]` table.
    #[serde(deserialize_with = "optional_size")]
    pub total: Option<u64>,
    /// A plan for more host bytes than this is refused.
    #[serde(deserialize_with = "optional_size")]
    pub host_budget: Option<u64>,
    /// A plan for more device bytes than this is refused.
    #[serde(deserialize_with = "optional_size")]
    pub device_budget: Option<u64>,
    /// The node for threads and host memory, instead of the one nearest the GPU or drive.
    pub numa_node: Option<usize>,
    /// Whether the pinned backend's tables are locked against swapping. Most GPU drivers lock them whatever this says.
    pub lock: bool,
    /// Whether the expert slots shrink when memory runs short, and grow again when there is room. That is the default
    /// only where the figure is for a whole process, in llama.cpp and transformers.
    pub elastic: Option<bool>,
    #[serde(skip)]
    pub(crate) ceiling: Option<Ceiling>,
}

/// What the planner adds for an engine whose process is measured while it runs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Ceiling {
    /// For the whole process.
    pub figure: Option<u64>,
    /// The engine's [`MemoryConfig::total`] is what it starts with. It may grow to this.
    pub most_bytes: u64,
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self {
            total: None,
            host_budget: None,
            device_budget: None,
            numa_node: None,
            lock: true,
            elastic: None,
            ceiling: None,
        }
    }
}

pub(super) fn size_or_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<MemoryConfig, D::Error> {
    deserializer.deserialize_any(SizeOrTable)
}

struct SizeOrTable;

impl<'de> Visitor<'de> for SizeOrTable {
    type Value = MemoryConfig;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size such as \"8 GiB\", or a table")
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<MemoryConfig, E> {
        let total = u64::try_from(bytes).map_err(|_| E::invalid_value(Unexpected::Signed(bytes), &self))?;
        Ok(MemoryConfig { total: Some(total), ..MemoryConfig::default() })
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<MemoryConfig, E> {
        Ok(MemoryConfig { total: optional_size(StrDeserializer::new(text))?, ..MemoryConfig::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<MemoryConfig, A::Error> {
        MemoryConfig::deserialize(MapAccessDeserializer::new(table))
    }
}
