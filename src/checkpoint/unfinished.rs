//! Says so when a checkpoint does not open because it is still being downloaded.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::hub_layout;

/// A downloader may give a file its full size before it writes the header.
pub(super) const STARTS_WITH_ZEROS: &str =
    "it starts with zeros, expected a header; is its download still in progress?";
/// What downloaders add to a file's name while they write it, or to the name of their record of it.
const ENDINGS: [&str; 6] = ["incomplete", "part", "partial", "aria2", "crdownload", "downloadInProgress"];
/// The most entries that are looked at in each folder.
const MAX_ENTRIES: usize = 4096;

/// Adds to the refusal of `checkpoint`, if a downloader's unfinished file is found.
pub(super) fn explain(error: Error, checkpoint: &Path) -> Error {
    let Some(found) = error.path().and_then(|faulty| find(faulty, checkpoint)) else { return error };
    let message = format_args!(
        "{error}; the download looks incomplete or still in progress, given {}",
        found.display()
    );
    Error::new(error.kind(), message).following(&error)
}

/// Refuses a file that aria2 has not finished. That writes in place, and may fill the file with zeros first.
pub(crate) fn check_not_downloading(path: &Path) -> Result<()> {
    let record = path.with_added_extension("aria2");
    if record.exists() {
        return Err(Error::in_checkpoint(
            path,
            format_args!("its download is unfinished, given {}", record.display()),
        ));
    }
    Ok(())
}

fn find(faulty: &Path, checkpoint: &Path) -> Option<PathBuf> {
    if is_unfinished(faulty) && faulty.exists() {
        return Some(faulty.to_owned());
    }
    let mut beside = ENDINGS.iter().map(|ending| faulty.with_added_extension(ending));
    if let Some(path) = beside.find(|path| path.exists()) {
        return Some(path);
    }
    // Hugging Face's tools move a file into place only when it is whole, so they cannot explain a damaged one.
    if faulty.is_file() {
        return None;
    }
    let root = if checkpoint.is_dir() { checkpoint } else { checkpoint.parent()? };
    let own_folder = checkpoint.is_dir().then(|| root.to_owned());
    // A GGUF may lie in a folder of the download.
    let records = root.ancestors().take(2).flat_map(|top| {
        let subfolder = root.strip_prefix(top).unwrap_or(Path::new(""));
        hub_layout::blobs_of(top).into_iter().chain([hub_layout::download_records(top).join(subfolder)])
    });
    own_folder.into_iter().chain(records).find_map(|folder| {
        let entries = folder.read_dir().ok()?.take(MAX_ENTRIES).flatten();
        entries.map(|entry| entry.path()).find(|path| is_unfinished(path))
    })
}

fn is_unfinished(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ENDINGS.iter().any(|known| ending == *known))
}
