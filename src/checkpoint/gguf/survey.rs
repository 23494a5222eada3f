//! What one file's header says, read from a stream, for a file that has not been downloaded.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use super::header::{Header, Usage};
use super::parts::{split_ending, split_name};
use super::{GgmlType, GgufOutline, Keys};
use crate::checkpoint::SourceFile;
use crate::error::Result;

/// The tensors of one file, unchecked.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// By ascending offset.
    pub tensors: Vec<StoredTensor>,
    /// The size that the file has when it is whole.
    pub whole_bytes: u64,
    /// What it says of the whole model, if it is a part of a split GGUF.
    pub split: Option<Split>,
}

/// A tensor as a header lists it.
#[derive(Debug, Clone)]
pub struct StoredTensor {
    /// Its name in the checkpoint.
    pub name: String,
    /// In the order of the file's format.
    pub dims: Vec<u64>,
    /// Its type's name, such as `Q4_K`. It is empty if the type is unknown.
    pub encoding: String,
    /// ggml's number for the type, in a GGUF.
    pub type_id: u32,
    /// From the start of the file, with any padding after it.
    pub range: Range<u64>,
}

/// The keys of a split GGUF. One that is missing counts as 0.
#[derive(Debug, Clone, Copy)]
pub struct Split {
    /// How many files there are.
    pub parts: u16,
    /// The tensors in all of them.
    pub tensors: u64,
    /// The model's layers.
    pub layers: u32,
}

impl GgufOutline {
    /// Reads the header of a file of `size` bytes from `reader`. `path` must exist, and stands for it in messages.
    pub fn survey(path: &Path, size: u64, reader: &mut dyn Read) -> Result<Survey> {
        let (mut source, _) = SourceFile::open(path)?;
        source.status.size = size;
        let mut header = Header::read(&source, reader, &mut Usage::default())?;
        let keys = |prefix| Keys::new(&header.keys, &source, prefix);
        let architecture = keys("general").text("architecture")?.unwrap_or_default();
        let split = Split {
            parts: keys("split").optional("count")?.unwrap_or(0),
            tensors: keys("split").optional("tensors.count")?.unwrap_or(0),
            layers: keys(architecture).optional("block_count")?.unwrap_or(0),
        };

        header.tensors.sort_by_key(|record| record.offset);
        let mut tensors: Vec<StoredTensor> = Vec::new();
        for record in header.tensors.into_iter().rev() {
            let kind = GgmlType::of(record.type_id);
            let own_end = || record.offset.checked_add(kind?.tensor_bytes(&record.dims)?);
            let end = tensors.last().map(|next| next.range.start).or_else(own_end);
            tensors.push(StoredTensor {
                range: record.offset..end.unwrap_or(size.max(record.offset)),
                encoding: kind.map_or("", |kind| kind.name).into(),
                type_id: record.type_id,
                name: record.name,
                dims: record.dims,
            });
        }
        tensors.reverse();
        let whole_bytes = tensors.last().map_or(header.evidence.len, |last| last.range.end);
        Ok(Survey { tensors, whole_bytes, split: (split.parts > 1).then_some(split) })
    }

    /// The names of all the files that a name such as `model-00002-of-00003.gguf` implies. Any other implies itself.
    pub fn part_names(name: &str) -> Vec<String> {
        match split_name(Path::new(name)) {
            Some((stem, count @ 1..)) => {
                let start = &name[..name.rfind('/').map_or(0, |slash| slash + 1) + stem.len()];
                (0..count).map(|number| format!("{start}{}", split_ending(number, count))).collect()
            }
            _ => vec![name.into()],
        }
    }
}
