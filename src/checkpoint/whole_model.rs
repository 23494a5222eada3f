//! Whether a checkpoint has a model's dense weights too, and what running those takes.

use super::folder::Folder;
use super::gguf::{ContextShape, Gguf};

#[derive(Debug, Clone, Copy)]
pub(crate) enum WholeModel {
    Gguf(ContextShape),
    Folder,
}

impl WholeModel {
    pub(super) fn in_folder(folder: &Folder) -> Option<Self> {
        has_attention(folder.names().map(|(_, name)| name)).then_some(Self::Folder)
    }

    pub(super) fn in_gguf(gguf: &Gguf) -> Option<Self> {
        has_attention(gguf.names()).then(|| Self::Gguf(ContextShape::of(&gguf.keys(&gguf.architecture))))
    }
}

fn has_attention<'a>(mut tensors: impl Iterator<Item = &'a str>) -> bool {
    tensors.any(|name| name.contains("attn") || name.contains("attention"))
}
