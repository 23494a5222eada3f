//! A GGUF model, in one file or split: its keys and its tensors by name.

mod header;
mod keys;
mod types;

use std::collections::BTreeMap;
use std::fmt;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use header::{Header, TensorRecord, Usage, Value};
pub(super) use keys::Keys;
use types::GgmlType;

use super::{Extent, MAX_WIDTH, SourceFile};
use crate::codec::Codec;
use crate::error::{Error, Result};

pub(super) struct Gguf {
    pub architecture: String,
    pub files: Vec<SourceFile>,
    /// Each file's tensors, by ascending offset.
    records: Vec<Vec<TensorRecord>>,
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

/// A tensor that holds a table's rows.
pub(super) struct RowTensor {
    pub codec: Codec,
    pub width: usize,
    pub rows: u64,
    pub tensor: Tensor,
}

impl RowTensor {
    pub fn row_bytes(&self) -> usize {
        self.codec.row_bytes(self.width)
    }

    /// The part that holds `count` rows from `first`, which must exist.
    pub fn slice(&self, first: u64, count: u64) -> Extent {
        let whole = self.tensor.extent.clone();
        let row_bytes = self.row_bytes() as u64;
        Extent { offset: whole.offset + first * row_bytes, len: count * row_bytes, ..whole }
    }
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let mut gguf = Self {
            architecture: String::new(),
            files: Vec::new(),
            records: Vec::new(),
            locations: BTreeMap::new(),
            values: BTreeMap::new(),
            usage: Usage::default(),
        };
        gguf.values = gguf.add_file(path)?;
        if let Some(count @ 2..) = gguf.keys("split").optional::<u16>("count")? {
            gguf.add_splits(count)?;
        }
        let general = gguf.keys("general");
        let architecture = general.text("architecture")?.ok_or_else(|| general.missing("architecture"))?;
        gguf.architecture = architecture.to_owned();
        Ok(gguf)
    }

    fn add_splits(&mut self, count: u16) -> Result<()> {
        for number in 1..count {
            let values = self.add_file(&self.split_path(number, count)?)?;
            let keys = Keys::new(&values, &self.files[usize::from(number)], "split");
            for (key, expected) in [("no", number), ("count", count)] {
                let actual: u16 = keys.integer(key)?;
                keys.require(actual == expected, key, format_args!("is {actual}"), expected)?;
            }
        }
        let keys = self.keys("split");
        let found = self.locations.len();
        let number: u16 = keys.optional("no")?.unwrap_or(0);
        keys.require(number == 0, "no", format_args!("is {number}"), 0)?;
        let stated = keys.optional("tensors.count")?.unwrap_or(found);
        let expected = format_args!("the {found} that the {count} files hold");
        keys.require(stated == found, "tensors.count", format_args!("is {stated}"), expected)
    }

    fn split_path(&self, number: u16, count: u16) -> Result<PathBuf> {
        let ending = |number: u16| format!("-{:05}-of-{count:05}.gguf", number + 1);
        let first = &self.files[0].path;
        match first.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(0))) {
            Some(stem) => Ok(first.with_file_name(format!("{stem}{}", ending(number)))),
            None => {
                Err(self
                    .invalid(format_args!("it is one of {count} splits; expected the first, *{}", ending(0))))
            }
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<BTreeMap<String, Value>> {
        let (mut source, file) = SourceFile::open(path)?;
        let Header { keys, mut tensors, evidence } =
            Header::read(&source, &mut BufReader::new(file), &mut self.usage)?;
        source.header = Some(evidence);
        // An empty tensor sorts before others at its offset, so that it is not taken to overlap them.
        tensors.sort_by_key(|record| (record.offset, !record.dims.contains(&0)));
        let mut farthest = None;
        for (index, record) in tensors.iter().enumerate() {
            let location = Location { file: self.files.len(), index, farthest };
            if let Some(duplicate) = self.locations.insert(record.name.clone(), location) {
                let first = self.files.get(duplicate.file).unwrap_or(&source).path.display();
                return Err(
                    source.invalid(format_args!("tensor {} is listed twice, first in {first}", record.name))
                );
            }
            let end = TensorEnd { offset: record.offset.saturating_add(min_bytes(record)), index };
            farthest = farthest.max(Some(end));
        }
        self.files.push(source);
        self.records.push(tensors);
        Ok(keys)
    }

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
        let TensorRecord { dims, type_id, offset, .. } = &records[index];
        let Some(kind) = GgmlType::of(*type_id) else {
            return Err(source.invalid(format_args!("tensor {name} has the unknown ggml type {type_id}")));
        };
        let Some(len) = kind.tensor_bytes(dims) else {
            return Err(source.invalid(format_args!(
                "tensor {name} has dimensions {dims:?}, expected positive ones with rows of whole {} blocks of {}",
                kind.name, kind.elements
            )));
        };
        source.check_extent(name, *offset, len)?;
        if let Some(end) = farthest {
            source.check_apart(&records[end.index].name, end.offset, name, *offset)?;
        }
        if let Some(next) = records.get(index + 1) {
            source.check_apart(name, offset + len, &next.name, next.offset)?;
        }
        Ok(Tensor {
            dims: dims.clone(),
            kind,
            extent: Extent { tensor: name.to_owned(), file, offset: *offset, len },
        })
    }

    /// A tensor of at least `min_rows` rows that can be decoded, `width` values wide if that is known.
    pub fn row_tensor(&self, name: &str, width: Option<u64>, min_rows: u64) -> Result<RowTensor> {
        let tensor = self.tensor(name)?;
        let Some(codec) = Codec::ggml(tensor.kind.name) else {
            return Err(self.mismatch(&tensor, "a type whose rows can be decoded, such as F16, Q8_0 or Q4_K"));
        };
        if tensor.dims[0] > MAX_WIDTH {
            return Err(self.mismatch(&tensor, format_args!("rows of at most {MAX_WIDTH} values")));
        }
        let width = width.unwrap_or(tensor.dims[0]);
        match tensor.dims[..] {
            [columns, rows] | [columns, rows, 1] | [columns, rows, 1, 1]
                if columns == width && rows >= min_rows =>
            {
                Ok(RowTensor { codec, width: width as usize, rows, tensor })
            }
            _ => Err(self.mismatch(&tensor, format_args!("[{width}, {min_rows}] or more rows"))),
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
    let kind = GgmlType::of(record.type_id).filter(|kind| !kind.differs_between_forks());
    let if_unknown = if record.dims.contains(&0) { 0 } else { 1 };
    kind.and_then(|kind| kind.tensor_bytes(&record.dims)).unwrap_or(if_unknown)
}
