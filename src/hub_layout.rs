//! Where the Hugging Face client keeps what it downloads.
//!
//! In its cache, a model's folder has `snapshots/REVISION/NAME`, which is a link to `blobs/ETAG`. That may be a link
//! in turn, to `blobs/XX/HASH` in a store that repositories share. The last name looks like a SHA-256, but is a Xet
//! hash.

use std::env;
use std::path::{Path, PathBuf};

/// The folder that a model has in the cache, if it has been downloaded.
pub fn model_folder(owner: &str, name: &str) -> Option<PathBuf> {
    let under =
        |variable, rest| Some(Path::new(&env::var_os(variable).filter(|path| !path.is_empty())?).join(rest));
    let cache = under("HF_HUB_CACHE", "")
        .or_else(|| under("HF_HOME", "hub"))
        .or_else(|| under("XDG_CACHE_HOME", "huggingface/hub"))
        .or_else(|| under("HOME", ".cache/huggingface/hub"))?;
    Some(cache.join(format!("models--{owner}--{name}"))).filter(|folder| folder.is_dir())
}

/// The folder of a model's snapshots.
pub fn snapshots(model: &Path) -> PathBuf {
    model.join("snapshots")
}

/// The snapshot of its main branch.
pub fn main_snapshot(model: &Path) -> Option<PathBuf> {
    Some(snapshots(model).join(std::fs::read_to_string(model.join("refs/main")).ok()?.trim()))
}

/// The folder of the blobs, if `folder` is a snapshot.
pub(crate) fn blobs_of(folder: &Path) -> Option<PathBuf> {
    folder.parent()?.ends_with("snapshots").then(|| folder.join("../../blobs"))
}

/// The ETag, if `path` is one of a model's blobs.
pub(crate) fn blob_name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str().filter(|_| path.parent().is_some_and(|folder| folder.ends_with("blobs")))
}

/// Where a download with `--local-dir FOLDER` keeps its records and unfinished files.
pub(crate) fn download_records(folder: &Path) -> PathBuf {
    folder.join(".cache/huggingface/download")
}
