//! Tells whether a checkpoint's files were downloaded whole.

mod digest;
mod hub;
mod record;
mod records;
mod report;
mod sums;
mod unfinished;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use record::Record;
pub use report::{DownloadReport, FileReport, Verdict};
pub(crate) use unfinished::refuse_unfinished;

use crate::checkpoint::{Inventory, SourceFile, bytes_in, describe_holes};
use crate::error::{Error, Result, ensure};
use crate::request::CancelToken;
use crate::sys::holes::find_holes;

/// How [`verify_download`] works.
#[derive(Default)]
#[must_use]
pub struct VerifyOptions<'a> {
    sha256sums: Option<PathBuf>,
    cancel: Option<&'a CancelToken>,
    progress: Option<&'a mut dyn FnMut(u64, u64)>,
}

impl<'a> VerifyOptions<'a> {
    /// Compares with whatever is recorded beside the checkpoint.
    pub fn new() -> Self {
        Self::default()
    }

    /// Compares with this output of `sha256sum`, in place of any beside the checkpoint. It must name at least
    /// one of the weights files.
    pub fn sha256sums(mut self, path: impl AsRef<Path>) -> Self {
        self.sha256sums = Some(path.as_ref().to_owned());
        self
    }

    /// Gives up when `token` is cancelled.
    pub fn cancel_on(mut self, token: &'a CancelToken) -> Self {
        self.cancel = Some(token);
        self
    }

    /// Is told, on the calling thread and several times a second, how many bytes have been hashed, and how
    /// many there are in all.
    pub fn progress(mut self, report: &'a mut dyn FnMut(u64, u64)) -> Self {
        self.progress = Some(report);
        self
    }
}

impl fmt::Debug for VerifyOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerifyOptions").field("sha256sums", &self.sha256sums).finish_non_exhaustive()
    }
}

/// Hashes the files of a Hugging Face folder or a GGUF, without filling the page cache, and compares them
/// with the SHA-256 that the Hugging Face cache, a `--local-dir` download or a `sha256sum` file records. It
/// also finds holes, and files that are missing or cut short. The checkpoint need not be one that opens.
///
/// A bad file is no error: see [`DownloadReport::is_whole`].
pub fn verify_download(
    checkpoint: impl AsRef<Path>,
    mut options: VerifyOptions<'_>,
) -> Result<DownloadReport> {
    let inventory = Inventory::of(checkpoint.as_ref())?;
    let mut files = Vec::new();
    for (path, records) in records::collect(&inventory, options.sha256sums.as_deref())? {
        check_cancel(options.cancel)?;
        let is_weights = inventory.weights.contains(&path);
        let is_dangling = !path.exists();
        if is_weights || is_dangling || !records.is_empty() || inventory.is_metadata(&path) {
            let found = Found::at(&path, &inventory);
            // A small file that shows no fault and has no record gains nothing from a digest.
            let is_suspect =
                found.as_ref().map_or(true, |found| !found.holes.is_empty() || found.damage.is_some());
            if is_weights || is_suspect || !records.is_empty() {
                files.push(Candidate { path, records, found });
            }
        }
    }

    let sources: Vec<_> = files.iter().filter_map(|file| Some(&file.found.as_ref().ok()?.source)).collect();
    let total = sources.iter().map(|source| source.size()).fold(0, u64::saturating_add);
    let mut digests = digest::hash_files(&sources, &mut |done| {
        if let Some(report) = &mut options.progress {
            report(done, total);
        }
        check_cancel(options.cancel)
    })?
    .into_iter();
    let judge = |file: Candidate| match file.found {
        Ok(found) => found.judge(digests.next().expect("each file that opened was hashed"), &file.records),
        Err(cause) => FileReport::unreadable(file.path, &cause),
    };
    Ok(DownloadReport { files: files.into_iter().map(judge).collect() })
}

fn check_cancel(token: Option<&CancelToken>) -> Result<()> {
    let is_cancelled = token.is_some_and(CancelToken::is_cancelled);
    ensure!(!is_cancelled, Cancelled, "the check of the download was cancelled");
    Ok(())
}

/// A file that the report will list.
struct Candidate {
    path: PathBuf,
    records: Vec<Record>,
    found: Result<Found>,
}

/// What is known of a file before it is hashed.
struct Found {
    source: SourceFile,
    holes: Vec<Range<u64>>,
    /// What is wrong with its header or its length.
    damage: Option<Error>,
}

impl Found {
    fn at(path: &Path, inventory: &Inventory) -> Result<Self> {
        let (source, file) = SourceFile::open(path)?;
        Ok(Self {
            holes: find_holes(&file, source.size()),
            damage: inventory.check_format(path).err(),
            source,
        })
    }

    fn judge(self, digest: Result<String>, records: &[Record]) -> FileReport {
        let Self { source, holes, damage } = self;
        let bytes = source.size();
        let hole_bytes = bytes_in(&holes);
        let sha256 = match digest {
            Ok(sha256) => sha256,
            Err(cause) => {
                return FileReport { bytes, hole_bytes, ..FileReport::unreadable(source.path, &cause) };
            }
        };
        let mismatched = records.iter().find(|record| !record.matches(&source, &sha256));
        let verdict = if mismatched.is_some() {
            Verdict::Mismatch
        } else if !records.is_empty() {
            // The bytes are the right ones, even if the file system stores some of their zeros as holes.
            Verdict::Match
        } else if hole_bytes > 0 {
            Verdict::Holes
        } else if damage.is_some() {
            Verdict::Damaged
        } else {
            Verdict::NoRecord
        };
        let faults = [
            mismatched.map(|record| source.invalid(record.describe_mismatch(&sha256))),
            describe_holes(&holes, bytes).map(|fault| source.invalid(fault)),
            damage,
        ];
        let problems = if verdict.is_bad() {
            faults.iter().flatten().map(Error::to_string).collect()
        } else {
            Vec::new()
        };
        let record = mismatched.or(records.first());
        FileReport {
            path: source.path,
            verdict,
            problems,
            bytes,
            hole_bytes,
            sha256: Some(sha256),
            recorded_sha256: record.map(|record| record.sha256.clone()),
            recorded_in: record.map(|record| record.place.clone()),
        }
    }
}
