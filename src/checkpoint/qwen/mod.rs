//! Qwen's per-layer embedding (PLE) tables.

mod geometry;
pub(super) mod gguf;
pub(super) mod safetensors;
mod shards;

pub(crate) use geometry::Geometry;
