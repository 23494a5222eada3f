//! Files in the formats that `sha256sum` writes.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use super::record::{Origin, Record, parse_sha256};
use crate::error::{Error, Result};
use crate::text;

const MAX_BYTES: u64 = 16 << 20;
/// The usual names of a file that lists a folder's digests.
const NAMES: [&str; 8] = [
    "SHA256SUMS",
    "SHA256SUMS.txt",
    "SHA256SUM",
    "sha256sums",
    "sha256sums.txt",
    "sha256sum.txt",
    "checksums.sha256",
    "checksum.sha256",
];
/// What is added to a file's name to name the file that holds its digest.
const EXTENSIONS: [&str; 2] = ["sha256", "sha256sum"];

/// The files in `folder` that list its digests.
pub(super) fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    NAMES.iter().map(|name| folder.join(name)).filter(|path| path.is_file())
}

/// The files that are named after `file`, and hold its digest.
pub(super) fn files_for(file: &Path) -> impl Iterator<Item = PathBuf> {
    EXTENSIONS.iter().map(|extension| file.with_added_extension(extension)).filter(|path| path.is_file())
}

pub(super) struct Sums {
    path: PathBuf,
    lines: Vec<Line>,
}

struct Line {
    sha256: String,
    /// As seen from wherever `sha256sum` was run.
    name: PathBuf,
}

impl Sums {
    /// A digest with no name is taken to be that of `subject`.
    pub fn read(path: &Path, subject: Option<&Path>) -> Result<Self> {
        let text = text::read(path, MAX_BYTES)
            .and_then(text::decode)
            .map_err(|cause| Error::cannot("read", path, &cause))?;
        let mut lines = Vec::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let refuse = |fault: &str| Error::in_checkpoint(path, format_args!("line {number}: {fault}"));
            if line.contains(char::REPLACEMENT_CHARACTER) {
                return Err(refuse(text::NOT_UTF_8));
            }
            lines.push(Line::parse(line, subject).ok_or_else(|| {
                refuse(&format!(
                    "found `{line:.100}`, expected a SHA-256 and a name, as sha256sum writes them"
                ))
            })?);
        }
        Ok(Self { path: path.to_owned(), lines })
    }

    /// A file that is named after its `subject` may still call that by the name which it had before a rename.
    pub fn only_of(mut self, subject: Option<&Path>) -> Self {
        if let ([line], Some(subject)) = (&mut self.lines[..], subject)
            && !self.path.with_file_name(line.name.file_name().unwrap_or_default()).is_file()
        {
            line.name = subject.to_owned();
        }
        self
    }

    /// The record of each file that it names in `folder` or below. Hidden files are left out. So is this
    /// file, which was still being written if it was hashed.
    pub fn records_under(self, folder: &Path, weights: &BTreeSet<PathBuf>) -> Vec<(PathBuf, Record)> {
        let prefix = self.name_of(folder, weights);
        let own_path = self.path.canonicalize().ok();
        let is_visible = |part: Component<'_>| matches!(part, Component::Normal(name) if !name.as_encoded_bytes().starts_with(b"."));
        let mut records = Vec::new();
        for Line { sha256, name } in self.lines {
            let Ok(name) = name.strip_prefix(&prefix) else { continue };
            let file = folder.join(name);
            let is_itself = own_path.is_some() && file.canonicalize().ok() == own_path;
            if weights.contains(&file) || (name.components().all(is_visible) && !is_itself) {
                records.push((file, Record { sha256, place: self.path.clone(), origin: Origin::Sums }));
            }
        }
        records
    }

    /// What the lines call `folder`. That is empty if `sha256sum` was run in it, but it may have been run
    /// anywhere, even on another machine. So this looks at what precedes the names of the `weights`.
    fn name_of(&self, folder: &Path, weights: &BTreeSet<PathBuf>) -> PathBuf {
        let mut prefixes = BTreeSet::new();
        for Line { name, .. } in &self.lines {
            let precedes_weights = |prefix: &&Path| {
                name.strip_prefix(prefix).is_ok_and(|rest| weights.contains(&folder.join(rest)))
            };
            prefixes.extend(name.ancestors().skip(1).filter(precedes_weights).last());
        }
        let real = |path: &Path| Path::new(".").join(path).canonicalize().ok();
        let own_folder = self.path.parent().unwrap_or(folder);
        let leads_there = |prefix: &&&Path| real(&own_folder.join(prefix)) == real(folder);
        if let Some(prefix) = prefixes.iter().find(leads_there) {
            return prefix.to_path_buf();
        }
        // `original/model.safetensors` is another file than `model.safetensors`, if there is such a folder.
        prefixes.retain(|prefix| {
            prefix.is_absolute() || prefix.starts_with("..") || !is_subfolder(folder, prefix)
        });
        if prefixes.len() > 1 && !prefixes.contains(Path::new("")) {
            let real_folder = real(folder).unwrap_or_default();
            prefixes.retain(|prefix| prefix.file_name() == real_folder.file_name());
        }
        // An empty prefix sorts first.
        prefixes.first().map(|prefix| prefix.to_path_buf()).unwrap_or_default()
    }
}

fn is_subfolder(folder: &Path, name: &Path) -> bool {
    !name.as_os_str().is_empty() && folder.join(name).is_dir()
}

impl Line {
    /// Parses `DIGEST  NAME`, `DIGEST *NAME` or `SHA256 (NAME) = DIGEST`.
    fn parse(line: &str, subject: Option<&Path>) -> Option<Self> {
        let is_escaped = line.starts_with('\\');
        let line = line.strip_prefix('\\').unwrap_or(line);
        // OpenSSL writes the second tag.
        let (digest, name) = match line.strip_prefix("SHA256").or_else(|| line.strip_prefix("SHA2-256")) {
            Some(tagged) => {
                let (name, digest) = tagged.rsplit_once('=')?;
                (digest.trim(), name.trim().strip_prefix('(')?.strip_suffix(')')?)
            }
            None => {
                let (digest, name) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
                (digest, name.strip_prefix('*').unwrap_or(name.trim_start()))
            }
        };
        let name = match name {
            // `-` is standard input.
            "" | "-" => subject?.to_owned(),
            _ if is_escaped => unescape(name)?.into(),
            // A backslash in a name would have been escaped, so this one parts folders on Windows.
            _ => name.replace('\\', "/").into(),
        };
        let name = name.components().filter(|part| *part != Component::CurDir).collect();
        Some(Self { sha256: parse_sha256(digest)?, name })
    }
}

fn unescape(name: &str) -> Option<String> {
    let mut plain = String::new();
    let mut characters = name.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            plain.push(character);
            continue;
        }
        plain.push(match characters.next()? {
            '\\' => '\\',
            'n' => '\n',
            'r' => '\r',
            _ => return None,
        });
    }
    Some(plain)
}
