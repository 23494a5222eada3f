//! A GGUF model, in one file or split: its keys and its tensors by name.

mod context;
mod files;
mod header;
mod keys;
mod outline;
mod parts;
mod rows;
mod survey;
mod types;

use std::collections::BTreeMap;
use std::fmt;

pub use context::ContextShape;
use header::{TensorRecord, Usage, Value};
pub(super) use keys::Keys;
pub use outline::GgufOutline;
pub(super) use parts::{check_length, parts_of};
pub(super) use rows::{JOINED, JOINED_STEM, RowTensor};
pub use survey::{StoredTensor, Survey};
pub(super) use types::GgmlType;

use super::{Extent, SourceFile};
use crate::error::{Error, Result};

pub(super) struct Gguf {
    pub architecture: String,
    pub files: Vec<SourceFile>,
    /// Each file's tensors, by ascending offset.
    records: Vec<Vec<TensorRecord>>,
    /// Each file's alignment of its tensors.
    alignments: Vec<u64>,
    locations: BTreeMap<String, Location>,
    values: BTreeMap<String, Value>,
    usage: Usage,
}

/// Where a tensor is in [`Gguf::records`]. A tensor is checked only if it is served.
#[derive(Clone, Copy)]
struct Location {
    file: usize,
    index: usize,
    /// Of the tensors before it in its file, the one that ends last.
    farthest: Option<TensorEnd>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TensorEnd {
    offset: u64,
    /// The tensor's index among its file's records.
    index: usize,
}

pub(super) struct Tensor {
    /// All are positive, and the fastest-varying comes first.
    pub dims: Vec<u64>,
    pub kind: GgmlType,
    pub extent: Extent,
}

impl Gguf {
    /// The keys that start with `prefix` and a dot.
    pub fn keys<'a>(&'a self, prefix: &'a str) -> Keys<'a> {
        Keys::new(&self.values, &self.files[0], prefix)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.locations.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.locations.contains_key(name)
    }

    /// The unchecked dimensions of a tensor that is not served.
    pub fn dims(&self, name: &str) -> Option<&[u64]> {
        self.locations.get(name).map(|location| &self.records[location.file][location.index].dims[..])
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let Some(&Location { file, index, farthest }) = self.locations.get(name) else {
            return Err(self.invalid(format_args!("tensor {name} is missing")));
        };
        let source = &self.files[file];
        let records = &self.records[file];
        let TensorRecord { dims, offset, .. } = &records[index];
        if let Some(end) = farthest {
            source.check_apart(&records[end.index].name, end.offset, name, *offset)?;
        }
        let (kind, len) = self.layout(file, index)?;
        source.check_extent(name, *offset, len)?;
        if let Some(next) = records.get(index + 1) {
            source.check_apart(name, offset + len, &next.name, next.offset)?;
        }
        Ok(Tensor {
            dims: dims.clone(),
            kind,
            extent: Extent { tensor: name.to_owned(), file, offset: *offset, len },
        })
    }

    /// A tensor's type and its bytes. Where forks disagree on a type's id, the room that the tensor takes decides.
    fn layout(&self, file: usize, index: usize) -> Result<(GgmlType, u64)> {
        let source = &self.files[file];
        let TensorRecord { name, dims, type_id, offset } = &self.records[file][index];
        let next = self.records[file].get(index + 1);
        let room = next.map_or(source.size(), |next| next.offset).saturating_sub(*offset);
        let sized = |kind: GgmlType| Some((kind, kind.tensor_bytes(dims)?));
        let fills_room =
            |len: u64| len == room || len.checked_next_multiple_of(self.alignments[file]) == Some(room);
        let mut fitting = GgmlType::contested(*type_id).filter_map(sized).filter(|&(_, len)| fills_room(len));
        if let (Some(only), None) = (fitting.next(), fitting.next()) {
            return Ok(only);
        }

        let invalid = |fault: fmt::Arguments<'_>| source.invalid(format_args!("tensor {name} {fault}"));
        let Some(kind) = GgmlType::of(*type_id) else {
            // Too little room for any layout is damage. So is a last tensor that falls short of one.
            let lengths = GgmlType::contested(*type_id).filter_map(sized).map(|(_, len)| len);
            let needed = if next.is_some() { lengths.min() } else { lengths.max() }.unwrap_or(1);
            source.check_extent(name, *offset, needed)?;
            if let Some(next) = next {
                source.check_apart(name, offset + needed, &next.name, next.offset)?;
            }
            return Err(invalid(format_args!("has the unknown ggml type {type_id}")).unserved_form());
        };
        sized(kind).ok_or_else(|| {
            let error = invalid(format_args!(
                "has dimensions {dims:?}, expected positive ones with rows of whole {} blocks of {}",
                kind.name, kind.elements
            ));
            if kind.may_have_short_blocks(dims, room) { error.unserved_form() } else { error }
        })
    }

    pub fn names_from(&self, start: String) -> impl Iterator<Item = &str> {
        let names = self.locations.range(start.clone()..).map(|(name, _)| name.as_str());
        names.take_while(move |name| name.starts_with(&start))
    }

    /// The tensors that go with `{stem}.weight`, such as `{stem}.bias` or `{stem}_scale.weight`.
    pub fn siblings<'a>(&'a self, stem: &'a str) -> impl Iterator<Item = &'a str> {
        let all = [".", "_scale", "_zero", "_bias"]
            .into_iter()
            .flat_map(move |more| self.names_from(format!("{stem}{more}")));
        all.filter(move |name| &name[stem.len()..] != ".weight")
    }

    /// A tensor beside a table's weight may change its values, so the table is not served if one is not `known`.
    pub fn refuse_siblings(&self, stem: &str, known: Option<&str>) -> Result<()> {
        match self.siblings(stem).find(|&name| Some(name) != known) {
            None => Ok(()),
            Some(name) => {
                Err(self.invalid(format_args!("tensor {name} is no part of a known form")).unserved_form())
            }
        }
    }

    /// The error for a tensor of the wrong type or shape.
    pub fn mismatch(&self, tensor: &Tensor, expected: impl fmt::Display) -> Error {
        let Tensor { dims, kind, extent } = tensor;
        self.files[extent.file]
            .invalid(format_args!("tensor {} is {} {dims:?}, expected {expected}", extent.tensor, kind.name))
    }

    pub fn invalid(&self, fault: impl fmt::Display) -> Error {
        self.files[0].invalid(fault)
    }
}

/// A lower bound on a tensor's size that holds in every fork of ggml. If the size is unknown, it is 1
/// byte, or 0 for an empty tensor.
fn min_bytes(record: &TensorRecord) -> u64 {
    known_bytes(record).unwrap_or(if record.dims.contains(&0) { 0 } else { 1 })
}

/// A tensor's size, if every fork of ggml agrees on it.
fn known_bytes(record: &TensorRecord) -> Option<u64> {
    GgmlType::of(record.type_id).filter(|kind| !kind.differs_between_forks())?.tensor_bytes(&record.dims)
}
