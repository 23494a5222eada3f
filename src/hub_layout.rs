//! Where the Hugging Face client keeps what it downloads.
//!
//! In its cache, a model's folder has `snapshots/REVISION/NAME`, which is a link to `blobs/ETAG`. That may be a link
//! in turn, to `blobs/XX/HASH` in a store that repositories share. The last name looks like a SHA-256, but is a Xet
//! hash.

use std::env;
use std::path::{Path, PathBuf};

/// The path in a variable. As in the client, it may start with `~`.
fn path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|path| !path.is_empty())?);
    match (path.strip_prefix("~"), env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Some(Path::new(&home).join(rest)),
        _ => Some(path),
    }
}

/// The folder in which the user's programs keep their caches.
fn caches() -> Option<PathBuf> {
    path_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// A folder for Understage's own records, beside the client's. It need not exist.
pub(crate) fn own_folder(name: &str) -> Option<PathBuf> {
    Some(caches().filter(|path| path.is_absolute())?.join("understage").join(name))
}

fn home() -> Option<PathBuf> {
    path_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// The cache, which need not exist.
pub fn cache() -> Option<PathBuf> {
    path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))
}

/// Where logging in stores the token.
pub fn token_file() -> Option<PathBuf> {
    path_in("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))
}

/// The folder that a model has in the cache, if it has been downloaded.
pub fn model_folder(owner: &str, name: &str) -> Option<PathBuf> {
    Some(cache()?.join(format!("models--{owner}--{name}"))).filter(|folder| folder.is_dir())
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
