//! The digests that the Hugging Face client leaves beside what it downloads.
//!
//! It records each file's ETag. That is the SHA-256 of a large file, and the git object id of a small one.

use std::iter::successors;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::record::{Origin, Record, parse_sha256};
use crate::{hub_layout, text};

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;
const MAX_METADATA_BYTES: u64 = 4096;
/// The client allows this for file systems with coarse times.
const MTIME_SLACK_SECONDS: f64 = 1.0;

/// The records of a file, and of each link on the way to its contents.
pub(super) fn records_of(path: &Path) -> Vec<Record> {
    let follow = |link: &PathBuf| in_real_folder(&link.parent()?.join(link.read_link().ok()?));
    let steps = successors(in_real_folder(path), follow).take(MAX_LINKS);
    steps.filter_map(|step| in_cache(&step).or_else(|| in_local_dir(&step))).collect()
}

/// The same file by an absolute path, in which only the last part can be a link.
fn in_real_folder(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

fn in_cache(path: &Path) -> Option<Record> {
    let sha256 = parse_sha256(hub_layout::blob_name(path)?)?;
    Some(Record { sha256, place: path.to_owned(), origin: Origin::Hub })
}

/// `FOLDER/NAME` is described by `FOLDER/.cache/huggingface/download/NAME.metadata`, where the name may have
/// folders of its own. The lines are the commit, the ETag and the time of the download.
fn in_local_dir(path: &Path) -> Option<Record> {
    let place = path.ancestors().skip(1).find_map(|folder| {
        let name = path.strip_prefix(folder).ok()?.with_added_extension("metadata");
        let place = hub_layout::download_records(folder).join(name);
        place.is_file().then_some(place)
    })?;
    let text = text::read(&place, MAX_METADATA_BYTES).and_then(text::decode).ok()?;
    let mut lines = text.lines().map(str::trim).skip(1);
    let sha256 = parse_sha256(lines.next()?)?;
    // The client ignores an outdated record. We compare all the same, because a plain copy of the folder
    // outdates every record, and so does whatever damages a file.
    let downloaded = lines.next().and_then(|line| line.parse::<f64>().ok());
    let is_outdated =
        modified(path).zip(downloaded).is_some_and(|(modified, at)| modified - MTIME_SLACK_SECONDS > at);
    Some(Record { sha256, place, origin: if is_outdated { Origin::HubOutdated } else { Origin::Hub } })
}

/// In seconds since 1970.
fn modified(path: &Path) -> Option<f64> {
    Some(path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs_f64())
}
