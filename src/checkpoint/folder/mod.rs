//! A Hugging Face folder: config.json, and the tensors of its safetensors files.

mod config;
mod header;
mod index;
pub(super) mod json;
pub(crate) mod survey;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) use config::ModelConfig;
use half::bf16;
pub(super) use header::check_length;
use header::{Layout, Shape};
pub(super) use index::{INDEX, shards_in};
use index::{Layouts, Listed, Listing};
use safetensors::Dtype;

use super::{Extent, MAX_BANKS, SourceFile, decimal};
use crate::error::{Error, Result};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
/// In config.json, it names the file to use instead of the usual two.
const WEIGHTS_KEY: &str = "transformers_weights";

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
    pub fn is_scalar(&self) -> bool {
        self.shape.iter().all(|&dim| dim == 1)
    }

    pub fn extent(&self) -> Extent {
        Extent { tensor: self.name.to_owned(), file: self.file, offset: self.offset, len: self.len }
    }
}

/// Where a folder's tensors are listed.
pub(super) enum Weights {
    File(PathBuf),
    Index { path: PathBuf, text: String },
}

/// Chooses as transformers does. Saving twice into one folder may leave both a single file and an index.
pub(super) fn find_weights(folder: &Path, config: &ModelConfig) -> Result<Weights> {
    // A dangling link counts as present, so that the refusal says that it is dangling.
    let present = |name: &&str| folder.join(name).symlink_metadata().is_ok();
    let path = match config.hint::<String>(WEIGHTS_KEY) {
        Some(name) => folder.join(index::inside(&name).ok_or_else(|| {
            config.invalid(format_args!("{WEIGHTS_KEY} is {name:?}, expected a file inside its own folder"))
        })?),
        None => folder.join([SINGLE_FILE, INDEX].into_iter().find(present).ok_or_else(|| {
            Error::in_checkpoint(folder, format_args!("expected {INDEX} or {SINGLE_FILE} here"))
        })?),
    };
    if path.extension().is_some_and(|extension| extension == "json") {
        return Ok(Weights::Index { text: json::read(&path)?, path });
    }
    Ok(Weights::File(path))
}

impl<'a> Folder<'a> {
    pub fn open(path: &'a Path, config: ModelConfig, weights: &'a Weights) -> Result<Self> {
        let listing = match weights {
            Weights::Index { path: index, text } => Listing::of_index(path, index, text)?,
            Weights::File(file) => Listing::of_file(file)?,
        };
        let mut files = Vec::new();
        let listed_files = listing.files.into_iter().map(|file| {
            let (source, layouts) = file?;
            files.push(source);
            Ok((files.len() - 1, layouts))
        });
        let listed_files = listed_files.collect();
        Ok(Self { path, config, files, tensors: listing.tensors, listed_files })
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
                return Err(Error::new(cause.kind(), format_args!("{cause}; it should hold tensor {name}"))
                    .following(cause));
            }
        };
        let invalid =
            |fault: &dyn fmt::Display| self.files[file].invalid(format_args!("tensor {name} {fault}"));
        match layout {
            None => Err(invalid(&format_args!("is missing, though {INDEX} puts it here"))),
            Some(Err(fault)) => Err(invalid(fault)),
            &Some(Ok(Layout { dtype, shape, offset, len })) => {
                Ok(Tensor { name, dtype, shape, len, file, offset })
            }
        }
    }

    /// `None` if the tensor is damaged or missing.
    pub fn shape(&self, id: TensorId) -> Option<&[u64]> {
        let Listed { file, position, .. } = self.tensors[id];
        let (_, layouts) = self.listed_files[file].as_ref().ok()?;
        Some(&layouts[position].as_ref()?.as_ref().ok()?.shape)
    }

    pub fn first_unreadable_file(&self) -> Option<&Error> {
        self.listed_files.iter().find_map(|file| file.as_ref().err())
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

    /// The error for a tensor of a form that is not served. If the tensor is damaged, that is reported instead.
    pub fn unserved(&self, id: TensorId, fault: impl fmt::Display) -> Error {
        self.tensor(id).map_or_else(|damage| damage, |tensor| self.invalid(&tensor, fault).unserved_form())
    }

    pub fn missing(&self, name: impl fmt::Display) -> Error {
        self.refuse(format_args!("tensor {name} is missing"))
    }

    /// The error for a fault of the folder as a whole.
    pub fn refuse(&self, fault: impl fmt::Display) -> Error {
        Error::in_checkpoint(self.path, fault)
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

    /// One finite and positive BF16 or F32 value.
    pub fn scale(&self, member: &str) -> Result<f32> {
        let folder = self.folder;
        let tensor = &self.tensor(member)?;
        let bytes = if tensor.is_scalar() { folder.read(tensor)? } else { Vec::new() };
        let scale = match (tensor.dtype, &bytes[..]) {
            (Dtype::BF16, &[a, b]) => bf16::from_le_bytes([a, b]).to_f32(),
            (Dtype::F32, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]),
            _ => return Err(folder.mismatch(tensor, "one BF16 or F32 value")),
        };
        if !(scale.is_finite() && scale > 0.0) {
            return Err(folder.invalid(tensor, format_args!("is {scale}, expected a finite positive scale")));
        }
        Ok(scale)
    }

    pub fn tensor(&self, member: &str) -> Result<Tensor<'a>> {
        self.optional(member)?.ok_or_else(|| self.folder.missing(format_args!("{}{member}", self.prefix)))
    }
}

/// Whether a name is that of a layer for speculative decoding, which the application loads itself.
pub(super) fn is_draft(name: &str) -> bool {
    name.split('.').any(|part| part == "mtp" || part.starts_with("mtp_"))
}

/// Whether a tensor scales a module's input. Quantisers give tables one too, whose inputs are ids.
pub(super) fn is_input_scale(name: &str) -> bool {
    name.ends_with("input_scale")
}

/// The number after the last `layers.` in a tensor's name.
pub(super) fn layer_number(name: &str) -> Option<u32> {
    decimal(name.rsplit_once("layers.")?.1.split('.').next()?)
}
