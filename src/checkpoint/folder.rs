//! A Hugging Face folder: config.json, and tensors found by name in its safetensors files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::safetensors::{Header, MAX_JSON_BYTES};
use super::{Extent, SourceFile};
use crate::error::{Error, Result, ensure, error};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";

pub(super) struct Folder {
    pub path: PathBuf,
    pub config: ModelConfig,
    /// Tensor name to file name.
    weight_map: BTreeMap<String, String>,
    /// Only files that hold a tensor we asked for are opened.
    opened: BTreeMap<String, (usize, Header)>,
    files: Vec<SourceFile>,
}

pub(super) struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub len: u64,
    pub extent: Extent,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let config_path = path.join("config.json");
        let mut folder = Self {
            path: path.to_owned(),
            config: ModelConfig { json: read_json(&config_path)?, path: config_path },
            weight_map: BTreeMap::new(),
            opened: BTreeMap::new(),
            files: Vec::new(),
        };
        let present = |name| path.join(name).symlink_metadata().is_ok();
        folder.weight_map = if present(INDEX) {
            read_json::<Index>(&path.join(INDEX))?.weight_map
        } else {
            ensure!(
                present(SINGLE_FILE),
                Checkpoint,
                "{}: expected {INDEX} or {SINGLE_FILE} here",
                path.display()
            );
            folder.open_file(SINGLE_FILE)?;
            let names = folder.opened[SINGLE_FILE].1.tensors.keys();
            names.map(|name| (name.clone(), SINGLE_FILE.to_owned())).collect()
        };
        Ok(folder)
    }

    pub fn model_type(&self) -> &str {
        self.config.json["model_type"].as_str().unwrap_or("unknown")
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.weight_map.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.weight_map.contains_key(name)
    }

    pub fn tensor(&mut self, name: &str) -> Result<Tensor> {
        let Some(file_name) = self.weight_map.get(name).cloned() else {
            return Err(error!(Checkpoint, "{}: tensor {name} is missing", self.path.display()));
        };
        self.open_file(&file_name)?;
        let (file, header) = &self.opened[&file_name];
        let source = &self.files[*file];
        let Some(info) = header.tensors.get(name) else {
            return Err(source.invalid(format_args!("tensor {name} is missing, though {INDEX} puts it here")));
        };
        let (offset, len) = header.byte_range(source, name, info)?;
        let extent = Extent { tensor: name.to_owned(), file: *file, offset, len };
        Ok(Tensor { dtype: info.dtype, shape: info.shape.clone(), len, extent })
    }

    /// Reads a tensor whose shape is already known to be small.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        let source = &self.files[tensor.extent.file];
        source.read(&source.reopen_buffered()?, tensor.extent.offset, tensor.len as usize)
    }

    pub fn invalid(&self, tensor: &Tensor, fault: impl fmt::Display) -> Error {
        self.files[tensor.extent.file].invalid(format_args!("tensor {} {fault}", tensor.extent.tensor))
    }

    /// The error for a tensor of the wrong type or shape.
    pub fn mismatch(&self, tensor: &Tensor, expected: impl fmt::Display) -> Error {
        self.invalid(tensor, format_args!("is {} {:?}, expected {expected}", tensor.dtype, tensor.shape))
    }

    pub fn into_files(self) -> Vec<SourceFile> {
        self.files
    }

    fn open_file(&mut self, name: &str) -> Result<()> {
        if !self.opened.contains_key(name) {
            ensure!(
                Path::new(name)
                    .components()
                    .all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
                Checkpoint,
                "{}: it names {name}, expected a file inside its own folder",
                self.path.join(INDEX).display()
            );
            let (source, file) = SourceFile::open(&self.path.join(name))?;
            self.opened.insert(name.to_owned(), (self.files.len(), Header::read(&source, &file)?));
            self.files.push(source);
        }
        Ok(())
    }
}

/// The number after the last `layers.` in a tensor's name.
pub(super) fn layer_number(name: &str) -> Option<u32> {
    name.rsplit_once("layers.")?.1.split('.').next()?.parse().ok()
}

/// config.json. The language model's keys may stand in `text_config` or at the top.
pub(crate) struct ModelConfig {
    pub path: PathBuf,
    pub json: Value,
}

impl ModelConfig {
    /// `None` if the key is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let text = self.json.get("text_config").filter(|text| text.is_object());
        match &text.unwrap_or(&self.json)[key] {
            Value::Null => Ok(None),
            value => {
                T::deserialize(value).map(Some).map_err(|cause| self.invalid(format_args!("{key}: {cause}")))
            }
        }
    }

    pub fn invalid(&self, fault: impl fmt::Display) -> Error {
        error!(Checkpoint, "{}: {fault}", self.path.display())
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let (source, file) = SourceFile::open(path)?;
    if source.size() > MAX_JSON_BYTES {
        return Err(
            source.invalid(format_args!("it has {} bytes, expected at most {MAX_JSON_BYTES}", source.size()))
        );
    }
    let bytes = source.read(&file, 0, source.size() as usize)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(|cause| source.invalid(format_args!("bad JSON: {cause}")))
}
