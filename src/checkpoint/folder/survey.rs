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
        let mut tensors = header.stored_tensors()?;
        tensors.sort_by_key(|tensor| tensor.range.start);
        let whole_bytes = tensors.iter().map(|tensor| tensor.range.end).max().unwrap_or(size);
        Ok(Self { tensors, whole_bytes, split: None })
    }

    /// The safetensors files of a folder. If it has an index, they need not exist.
    pub fn files_of(folder: &Path) -> Result<Vec<PathBuf>> {
        Ok(match find_weights(folder, &ModelConfig::read(&folder.join("config.json"))?)? {
            Weights::File(file) => vec![file],
            Weights::Index { .. } => shards_in(folder)?.into_iter().collect(),
        })
    }
}
