//! Whether a checkpoint has a model's dense weights too, and what running those takes.

use super::folder::Folder;
use super::gguf::Gguf;

#[derive(Debug, Clone, Copy)]
pub(crate) enum WholeModel {
    /// The sizes are those of llama.cpp's F16 cache of keys and values, and of its f32 logits.
    Gguf {
        cache_bytes_per_token: u64,
        logit_bytes_per_token: u64,
    },
    Folder,
}

impl WholeModel {
    pub(super) fn in_folder(folder: &Folder) -> Option<Self> {
        has_attention(folder.names().map(|(_, name)| name)).then_some(Self::Folder)
    }

    /// A key that is missing, or has a value for each layer, counts as 0.
    pub(super) fn in_gguf(gguf: &Gguf) -> Option<Self> {
        let keys = gguf.keys(&gguf.architecture);
        let number = |key| keys.optional::<u32>(key).ok().flatten().map(u64::from);
        let heads = number("attention.head_count").unwrap_or(0);
        let usual_length = number("embedding_length").and_then(|width| width.checked_div(heads)).unwrap_or(0);
        let lengths =
            ["attention.key_length", "attention.value_length"].map(|key| number(key).unwrap_or(usual_length));
        let layers =
            number("block_count").unwrap_or(0) / number("full_attention_interval").unwrap_or(1).max(1);
        let factors =
            [layers, number("attention.head_count_kv").unwrap_or(heads), lengths[0] + lengths[1], 2];
        let vocabulary = gguf.dims("token_embd.weight").and_then(|dims| dims.get(1).copied()).unwrap_or(0);
        has_attention(gguf.names()).then_some(Self::Gguf {
            cache_bytes_per_token: factors.into_iter().fold(1, u64::saturating_mul),
            logit_bytes_per_token: vocabulary.saturating_mul(4),
        })
    }
}

fn has_attention<'a>(mut tensors: impl Iterator<Item = &'a str>) -> bool {
    tensors.any(|name| name.contains("attn") || name.contains("attention"))
}
