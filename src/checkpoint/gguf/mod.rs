//! A GGUF model, in one file or split: its keys and its tensors by name.

mod header;
mod types;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use header::{Header, TensorRecord, Value};
pub(crate) use types::GgmlType;

use super::{Extent, SourceFile};
use crate::error::{Error, Result};

pub(super) struct Gguf {
    pub architecture: String,
    pub files: Vec<SourceFile>,
    pub tensors: BTreeMap<String, Placed>,
    keys: BTreeMap<String, Value>,
}

/// A tensor as listed. It is checked only if it is served.
pub(super) struct Placed {
    file: usize,
    record: TensorRecord,
    /// Where the next tensor of its file starts.
    limit: Option<u64>,
}

pub(super) struct Tensor {
    /// Fastest first, and all positive.
    pub dims: Vec<u64>,
    pub kind: GgmlType,
    pub len: u64,
    pub extent: Extent,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let mut gguf = Self {
            architecture: String::new(),
            files: Vec::new(),
            tensors: BTreeMap::new(),
            keys: BTreeMap::new(),
        };
        gguf.keys = gguf.add_file(path)?;
        let count = gguf.integer::<u16>("split.count")?.unwrap_or(1);
        for number in 1..count {
            let keys = gguf.add_file(&gguf.split_path(number, count)?)?;
            if !matches!(keys.get("split.no"), Some(&Value::Integer(no)) if no == number.into()) {
                return Err(
                    gguf.files[usize::from(number)].invalid(format_args!("expected split.no to be {number}"))
                );
            }
        }
        let key = "general.architecture";
        gguf.architecture = gguf.text(key)?.ok_or_else(|| gguf.missing(key))?.to_owned();
        Ok(gguf)
    }

    fn split_path(&self, number: u16, count: u16) -> Result<PathBuf> {
        let ending = |number: u16| format!("-{:05}-of-{count:05}.gguf", number + 1);
        match self.path().to_str().and_then(|first| first.strip_suffix(&ending(0))) {
            Some(stem) => Ok(format!("{stem}{}", ending(number)).into()),
            None => {
                Err(self
                    .invalid(format_args!("it is one of {count} splits; expected the first, *{}", ending(0))))
            }
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<BTreeMap<String, Value>> {
        let (source, file) = SourceFile::open(path)?;
        let Header { keys, mut tensors } = Header::read(&source, file)?;
        tensors.sort_by_key(|record| (record.offset, !record.dims.contains(&0)));
        let mut limit = None;
        for record in tensors.into_iter().rev() {
            let (name, offset) = (record.name.clone(), record.offset);
            if let Some(twin) = self.tensors.insert(name, Placed { file: self.files.len(), record, limit }) {
                return Err(source.invalid(format_args!("tensor {} is listed twice", twin.record.name)));
            }
            limit = Some(offset);
        }
        self.files.push(source);
        Ok(keys)
    }

    pub fn path(&self) -> &Path {
        &self.files[0].path
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        match self.keys.get(key) {
            None => Ok(None),
            Some(Value::Text(text)) => Ok(Some(text)),
            Some(_) => Err(self.invalid(format_args!("key {key} is not a string"))),
        }
    }

    /// Converters disagree on integer widths, so any is accepted whose value fits.
    pub fn integer<T: TryFrom<i128>>(&self, key: &str) -> Result<Option<T>> {
        match self.keys.get(key) {
            None => Ok(None),
            Some(&Value::Integer(value)) => self.narrow(key, value).map(Some),
            Some(_) => Err(self.invalid(format_args!("key {key} is not an integer"))),
        }
    }

    pub fn integers<T: TryFrom<i128>>(&self, key: &str) -> Result<Vec<T>> {
        match self.keys.get(key).ok_or_else(|| self.missing(key))? {
            Value::Integers(kind, bytes) => {
                bytes.chunks_exact(kind.bytes).map(|value| self.narrow(key, kind.decode(value))).collect()
            }
            _ => Err(self.invalid(format_args!("key {key} is not an array of integers"))),
        }
    }

    fn narrow<T: TryFrom<i128>>(&self, key: &str, value: i128) -> Result<T> {
        let expected = std::any::type_name::<T>();
        T::try_from(value)
            .map_err(|_| self.invalid(format_args!("key {key} holds {value}, expected a {expected}")))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let Some(Placed { file, record, limit }) = self.tensors.get(name) else {
            return Err(self.invalid(format_args!("tensor {name} is missing")));
        };
        let (source, dims) = (&self.files[*file], &record.dims);
        let Some(kind) = GgmlType::known().find(|kind| kind.id == record.type_id) else {
            return Err(
                source.invalid(format_args!("tensor {name} has the unknown ggml type {}", record.type_id))
            );
        };
        let len = dims
            .iter()
            .try_fold(1u64, |elements, &dim| elements.checked_mul(dim))
            .filter(|&elements| {
                elements > 0 && dims.first().is_some_and(|row| row.is_multiple_of(kind.elements))
            })
            .and_then(|elements| (elements / kind.elements).checked_mul(kind.bytes));
        let Some(len) = len else {
            return Err(source.invalid(format_args!(
                "tensor {name} has dimensions {dims:?}, expected positive ones with rows of whole {} blocks of {}",
                kind.name, kind.elements
            )));
        };
        source.check_extent(name, record.offset, len)?;
        if let Some(limit) = limit.filter(|&limit| record.offset + len > limit) {
            return Err(source.invalid(format_args!(
                "tensor {name} ends at byte {}, but the next tensor starts at {limit}",
                record.offset + len
            )));
        }
        let extent = Extent { tensor: name.to_owned(), file: *file, offset: record.offset, len };
        Ok(Tensor { dims: dims.clone(), kind, len, extent })
    }

    /// The error for a tensor of the wrong type or shape.
    pub fn mismatch(&self, tensor: &Tensor, expected: impl fmt::Display) -> Error {
        let Tensor { dims, kind, extent, .. } = tensor;
        self.files[extent.file]
            .invalid(format_args!("tensor {} is {} {dims:?}, expected {expected}", extent.tensor, kind.name))
    }

    pub fn missing(&self, key: &str) -> Error {
        self.invalid(format_args!("key {key} is missing"))
    }

    pub fn invalid(&self, fault: impl fmt::Display) -> Error {
        self.files[0].invalid(fault)
    }
}
