//! A Hugging Face folder: config.json, and the tensors of its safetensors files.

mod config;
mod header;
mod index;
pub(super) mod json;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;

pub(crate) use config::ModelConfig;
use header::{Layout, Shape};
use index::{INDEX, Layouts, Listed, Listing};
use safetensors::Dtype;

use super::{Extent, MAX_BANKS, SourceFile, decimal};
use crate::error::{Error, Result, ensure, error};

const SINGLE_FILE: &str = "model.safetensors";

/// A tensor's position in the folder's listing.
pub(super) type TensorId = usize;

/// An opened folder. It borrows its tensors' names from the text of the index.
pub(super) struct Folder<'a> {
    pub path: &'a Path,
    pub config: ModelConfig,
    pub files: Vec<SourceFile>,
    tensors: Vec<Listed<'a>>,
    /// For each listed file, its index in `files` and its tensors' layouts, or why it could not be read.
    listed_files: Vec<Result<(usize, Layouts)>>,
    /// See [`Listing::strays`].
    strays: HashMap<String, usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Tensor<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: Shape,
    pub len: u64,
    file: usize,
    offset: u64,
}

impl Tensor<'_> {
    pub fn extent(&self) -> Extent {
        Extent { tensor: self.name.to_owned(), file: self.file, offset: self.offset, len: self.len }
    }
}

/// The text of the folder's index, or `None` if it has a single file instead.
pub(super) fn read_index(folder: &Path) -> Result<Option<String>> {
    // A dangling link counts as present, so that the refusal says that it is dangling.
    let present = |name| folder.join(name).symlink_metadata().is_ok();
    if present(INDEX) {
        return json::read(&folder.join(INDEX)).map(Some);
    }
    ensure!(present(SINGLE_FILE), Checkpoint, "{}: expected {INDEX} or {SINGLE_FILE} here", folder.display());
    Ok(None)
}

impl<'a> Folder<'a> {
    pub fn open(path: &'a Path, config: ModelConfig, index: Option<&'a str>) -> Result<Self> {
        let listing = match index {
            Some(index) => Listing::of_index(path, index)?,
            None => Listing::of_file(&path.join(SINGLE_FILE))?,
        };
        let mut files = Vec::new();
        let listed_files = listing.files.into_iter().map(|file| {
            let (source, layouts) = file?;
            files.push(source);
            Ok((files.len() - 1, layouts))
        });
        let listed_files = listed_files.collect();
        Ok(Self { path, config, files, tensors: listing.tensors, listed_files, strays: listing.strays })
    }

    /// All tensors, in no particular order.
    pub fn names(&self) -> impl Iterator<Item = (TensorId, &str)> {
        self.tensors.iter().map(|tensor| &*tensor.name).enumerate()
    }

    pub fn name(&self, id: TensorId) -> &str {
        &self.tensors[id].name
    }

    /// The tensors under `layers.L.{module}`, for each layer L but a draft one. A layer may have one such module.
    pub fn modules(&self, module: &str) -> Result<BTreeMap<u32, Module<'_>>> {
        let mut modules = BTreeMap::new();
        for (id, name) in self.names().filter(|(_, name)| name.contains(module) && !is_draft(name)) {
            let Some((before, member)) = name.split_once(module) else { continue };
            let Some(layer) = layer_number(before) else { continue };
            let prefix = &name[..before.len() + module.len()];
            let found = modules.entry(layer).or_insert_with(|| Module {
                folder: self,
                prefix,
                members: BTreeMap::new(),
            });
            if found.prefix != prefix {
                return Err(self.refuse(format_args!(
                    "layer {layer} has tensors under both {} and {prefix}, expected one table",
                    found.prefix
                )));
            }
            found.members.insert(member, id);
            self.check_modules(modules.len(), prefix)?;
        }
        Ok(modules)
    }

    /// Refuses too many modules, which bounds the cost of grouping tensors by module.
    pub fn check_modules(&self, count: usize, prefix: &str) -> Result<()> {
        if count > MAX_BANKS {
            return Err(self.refuse(format_args!("it has more than {MAX_BANKS} modules like {prefix}")));
        }
        Ok(())
    }

    pub fn tensor(&self, id: TensorId) -> Result<Tensor<'_>> {
        let Listed { name, file, position } = &self.tensors[id];
        let (file, layout) = match &self.listed_files[*file] {
            Ok((file, layouts)) => (*file, &layouts[*position]),
            Err(cause) => {
                return Err(Error::new(cause.kind(), format_args!("{cause}; it should hold tensor {name}")));
            }
        };
        let invalid =
            |fault: &dyn fmt::Display| self.files[file].invalid(format_args!("tensor {name} {fault}"));
        let duplicate = self.strays.get(&**name).and_then(|&file| self.listed_files[file].as_ref().ok());
        match (layout, duplicate.map(|(file, _)| &self.files[*file].path)) {
            (None, _) => Err(invalid(&format_args!("is missing, though {INDEX} puts it here"))),
            (Some(Err(fault)), _) => Err(invalid(fault)),
            (_, Some(duplicate)) => Err(invalid(&format_args!("has a duplicate in {}", duplicate.display()))),
            (&Some(Ok(Layout { dtype, shape, offset, len })), None) => {
                Ok(Tensor { name, dtype, shape, len, file, offset })
            }
        }
    }

    /// Reads a tensor whose shape is already known to be small.
    pub fn read(&self, tensor: &Tensor<'_>) -> Result<Vec<u8>> {
        let source = &self.files[tensor.file];
        source.read(&source.reopen_buffered()?, tensor.offset, tensor.len as usize)
    }

    pub fn invalid(&self, tensor: &Tensor<'_>, fault: impl fmt::Display) -> Error {
        self.files[tensor.file].invalid(format_args!("tensor {} {fault}", tensor.name))
    }

    /// The error for a tensor of the wrong type or shape.
    pub fn mismatch(&self, tensor: &Tensor<'_>, expected: impl fmt::Display) -> Error {
        self.invalid(tensor, format_args!("is {} {:?}, expected {expected}", tensor.dtype, tensor.shape))
    }

    /// The error for a tensor that should not be there. If the tensor is damaged too, that is reported.
    pub fn unexpected(&self, id: TensorId, fault: impl fmt::Display) -> Error {
        self.tensor(id).map_or_else(|damage| damage, |tensor| self.invalid(&tensor, fault))
    }

    pub fn missing(&self, name: impl fmt::Display) -> Error {
        self.refuse(format_args!("tensor {name} is missing"))
    }

    /// The error for a fault of the folder as a whole.
    pub fn refuse(&self, fault: impl fmt::Display) -> Error {
        error!(Checkpoint, "{}: {fault}", self.path.display())
    }
}

/// The tensors whose names start with one prefix.
pub(super) struct Module<'a> {
    folder: &'a Folder<'a>,
    pub prefix: &'a str,
    /// Keyed by the part of the name after `prefix`.
    pub members: BTreeMap<&'a str, TensorId>,
}

impl<'a> Module<'a> {
    pub fn optional(&self, member: &str) -> Result<Option<Tensor<'a>>> {
        self.members.get(member).map(|&id| self.folder.tensor(id)).transpose()
    }

    pub fn tensor(&self, member: &str) -> Result<Tensor<'a>> {
        self.optional(member)?.ok_or_else(|| self.folder.missing(format_args!("{}{member}", self.prefix)))
    }
}

/// Whether a name is that of a layer for speculative decoding, which the application loads itself.
pub(super) fn is_draft(name: &str) -> bool {
    name.split('.').any(|part| part == "mtp" || part.starts_with("mtp_"))
}

/// The number after the last `layers.` in a tensor's name.
pub(super) fn layer_number(name: &str) -> Option<u32> {
    decimal(name.rsplit_once("layers.")?.1.split('.').next()?)
}
