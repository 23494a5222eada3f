//! What the check of a download found.

use std::fmt;
use std::path::PathBuf;

use crate::error::Error;

/// The result of [`verify_download`](crate::verify_download).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DownloadReport {
    /// Every weights file, and each other file that has a recorded digest or is bad, sorted by path.
    pub files: Vec<FileReport>,
}

impl DownloadReport {
    /// Whether no file is bad. That includes files with [no record](Verdict::NoRecord) to compare with.
    pub fn is_whole(&self) -> bool {
        !self.files.iter().any(|file| file.verdict.is_bad())
    }
}

/// One file of a download.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FileReport {
    /// The file, with links left unresolved.
    pub path: PathBuf,
    /// Whether it is good.
    pub verdict: Verdict,
    /// Sentences that name the file and say what is wrong with it. It is empty unless the file is bad.
    pub problems: Vec<String>,
    /// Its size, or 0 if it cannot be opened.
    pub bytes: u64,
    /// How many of those were found to be holes, or space that was reserved and never written.
    pub hole_bytes: u64,
    /// Its digest in lower-case hexadecimal, unless it cannot be read.
    pub sha256: Option<String>,
    /// The digest that it was compared with. Of several, this is one that differs, if any does.
    pub recorded_sha256: Option<String>,
    /// The file that holds that record, or has it as its name.
    pub recorded_in: Option<PathBuf>,
}

impl FileReport {
    pub(super) fn unreadable(path: PathBuf, cause: &Error) -> Self {
        Self {
            path,
            verdict: Verdict::Unreadable,
            problems: vec![cause.to_string()],
            bytes: 0,
            hole_bytes: 0,
            sha256: None,
            recorded_sha256: None,
            recorded_in: None,
        }
    }
}

/// What was found of one file. It is displayed as its name in snake case, such as `no_record`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It has the digest that is recorded. Any holes in it are zeros that belong there.
    Match,
    /// There is no digest to compare with, and nothing else is wrong.
    NoRecord,
    /// Its digest differs from one that is recorded.
    Mismatch,
    /// It has holes, and there is no digest to compare with.
    Holes,
    /// Its header does not parse or does not fit its length, or aria2 has not finished it, and there is no digest to compare with.
    Damaged,
    /// It is missing, or could not be read to its end, or changed while it was read.
    Unreadable,
}

impl Verdict {
    /// Whether the file needs to be downloaded again.
    pub fn is_bad(self) -> bool {
        !matches!(self, Self::Match | Self::NoRecord)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Match => "match",
            Self::NoRecord => "no_record",
            Self::Mismatch => "mismatch",
            Self::Holes => "holes",
            Self::Damaged => "damaged",
            Self::Unreadable => "unreadable",
        })
    }
}
