//! Which files a checkpoint should have, and whether each is as long as its header says. Nothing here needs
//! the checkpoint to open, or to hold anything that is served.

use std::collections::BTreeSet;
use std::io::ErrorKind::PermissionDenied;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use walkdir::{DirEntry, WalkDir};

use super::folder::{self, INDEX, SINGLE_FILE, json};
use super::gguf;
use crate::error::{Error, Result};

/// The most files and folders in a checkpoint's folder.
const MAX_ENTRIES: usize = 1 << 17;
const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";

/// The files of a checkpoint. A file that should exist is listed even if it does not.
pub(crate) struct Inventory {
    /// The checkpoint's folder, or the one that holds its file. Every path here starts with it.
    pub folder: PathBuf,
    pub weights: BTreeSet<PathBuf>,
    /// The rest of a checkpoint that is a folder. `None` if the checkpoint is a file.
    pub others: Option<BTreeSet<PathBuf>>,
}

impl Inventory {
    pub fn of(path: &Path) -> Result<Self> {
        path.symlink_metadata().map_err(|cause| Error::cannot("open", path, &cause))?;
        if path.is_dir() {
            return Self::of_folder(path);
        }
        Ok(Self { weights: gguf::parts_of(path).into_iter().collect(), ..Self::of_one(path) })
    }

    /// One weights file, without any other parts of its checkpoint.
    pub fn of_one(path: &Path) -> Self {
        Self {
            folder: path.parent().unwrap_or(Path::new("")).to_owned(),
            weights: [path.to_owned()].into(),
            others: None,
        }
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        let mut weights = BTreeSet::new();
        let mut others = BTreeSet::new();
        for path in files_under(folder)? {
            if has_extension(&path, "safetensors") {
                weights.insert(path);
            } else if !has_extension(&path, "gguf") {
                others.insert(path);
            } else if !weights.contains(&path) {
                weights.extend(gguf::parts_of(&path));
                check_count(folder, weights.len())?;
            }
        }
        let index = folder.join(INDEX);
        let is_single = weights.contains(&folder.join(SINGLE_FILE));
        let is_sharded = others.contains(&index) || weights.iter().any(|path| is_shard_in(folder, path));
        if !is_sharded && weights.is_empty() {
            let fault = format!("it has no weights, expected {INDEX}, or safetensors or GGUF files");
            return Err(Error::in_checkpoint(folder, fault));
        }
        if is_single || is_sharded {
            others.insert(folder.join(CONFIG));
        }
        if is_sharded && !is_single {
            others.insert(index);
        }
        // An index beside a single file is not used. If one cannot be read, `check_format` reports that.
        if !is_single {
            weights.extend(folder::shards_in(folder).unwrap_or_default());
        }
        others.retain(|path| !weights.contains(path));
        Ok(Self { folder: folder.to_owned(), weights, others: Some(others) })
    }

    /// Whether a checkpoint is opened from this file, though it holds no weights.
    pub fn is_metadata(&self, path: &Path) -> bool {
        [INDEX, CONFIG, TOKENIZER].iter().any(|name| path == self.folder.join(name))
    }

    /// Refuses weights or metadata that do not parse, or are cut short. Any other file passes.
    pub fn check_format(&self, path: &Path) -> Result<()> {
        if self.weights.contains(path) {
            super::check_not_downloading(path)?;
            let is_safetensors =
                has_extension(path, "safetensors") || (self.others.is_some() && !has_extension(path, "gguf"));
            if is_safetensors { folder::check_length(path) } else { gguf::check_length(path) }
        } else if path == self.folder.join(INDEX) {
            folder::shards_in(&self.folder).map(drop)
        } else if path == self.folder.join(CONFIG) {
            folder::ModelConfig::read(path).map(drop)
        } else if path == self.folder.join(TOKENIZER) {
            json::parse::<IgnoredAny>(path, &json::read(path)?).map(drop)
        } else {
            Ok(())
        }
    }
}

fn check_count(folder: &Path, files: usize) -> Result<()> {
    if files > MAX_ENTRIES {
        let fault = format!("it has more than {MAX_ENTRIES} files, expected one checkpoint");
        return Err(Error::in_checkpoint(folder, fault));
    }
    Ok(())
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

/// Whether it is named like `model-00001-of-00002.safetensors`, and lies in `folder` itself.
fn is_shard_in(folder: &Path, path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_numbered = name.starts_with("model") && name.contains("-of-") && name.ends_with(".safetensors");
    is_numbered && path.parent() == Some(folder)
}

/// Everything at any depth that is not hidden and not a folder. Links to folders are not followed.
fn files_under(root: &Path) -> Result<Vec<PathBuf>> {
    let is_visible = |entry: &DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
    let mut files = Vec::new();
    for (entry, count) in WalkDir::new(root).min_depth(1).into_iter().filter_entry(is_visible).zip(1..) {
        check_count(root, count)?;
        match entry.map_err(|cause| (cause.path().unwrap_or(root).to_owned(), cause.into_io_error())) {
            Ok(entry) => files.extend(Some(entry.into_path()).filter(|path| !path.is_dir())),
            // It passes over such as lost+found, where the checkpoint has a volume to itself.
            Err((folder, Some(cause))) if folder == root || cause.kind() != PermissionDenied => {
                return Err(Error::cannot("list", &folder, &cause));
            }
            Err(_) => {}
        }
    }
    Ok(files)
}
