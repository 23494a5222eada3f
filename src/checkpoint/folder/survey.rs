//! What the files of a folder that has not been downloaded say of themselves.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::header::Header;
use super::{ModelConfig, Weights, find_weights, shards_in};
use crate::checkpoint::SourceFile;
pub use crate::checkpoint::gguf::{StoredTensor, Survey};
use crate::error::Result;

impl Survey {
    /// Reads the header of a safetensors file of `size` bytes from `reader`. `path` must exist, and stands for it in
    /// messages.
    pub fn of_safetensors(path: &Path, size: u64, reader: &mut dyn Read) -> Result<Self> {
        let (mut source, _) = SourceFile::open(path)?;
        source.status.size = size;
        let header = Header::of_stream(source, reader)?;
        let mut tensors: Vec<StoredTensor> = header.stored_tensors()?;
        tensors.sort_by_key(|tensor| tensor.range.start);
        let whole_bytes = tensors.iter().map(|tensor| tensor.range.end).max().unwrap_or(size);
        Ok(Self { tensors, whole_bytes, split: None })
    }

    /// The keys and values that transformers keeps for one token of a folder's model, at 16 bits each.
    pub fn cache_bytes_per_token(folder: &Path) -> Result<u64> {
        let config = ModelConfig::read(&folder.join("config.json"))?;
        let size = |key| config.hint::<u32>(key).map(f64::from);
        let count_attending = |kinds: Vec<String>| {
            kinds.iter().filter(|kind| ["attention", "full_attention"].contains(&kind.as_str())).count()
        };
        let attending = config.hint("layer_types").map(|kinds| count_attending(kinds) as f64);
        let layers = attending.or(size("num_hidden_layers")).unwrap_or(0.0);
        let heads = size("num_attention_heads").unwrap_or(1.0).max(1.0);
        let head = size("head_dim").unwrap_or(size("hidden_size").unwrap_or(0.0) / heads);
        let plain = 2.0 * size("num_key_value_heads").unwrap_or(heads) * head;
        let latent = size("kv_lora_rank").map(|rank| rank + size("qk_rope_head_dim").unwrap_or(0.0));
        Ok((2.0 * layers * latent.unwrap_or(plain)) as u64)
    }

    /// The safetensors files of a folder. If it has an index, they need not exist.
    pub fn files_of(folder: &Path) -> Result<Vec<PathBuf>> {
        Ok(match find_weights(folder, &ModelConfig::read(&folder.join("config.json"))?)? {
            Weights::File(file) => vec![file],
            Weights::Index { .. } => shards_in(folder)?.into_iter().collect(),
        })
    }
}
