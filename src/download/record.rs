//! A statement of one file's SHA-256.

use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::checkpoint::SourceFile;
use crate::text::hex;

/// The Hub keeps no larger file in git itself.
const MAX_GIT_FILE_BYTES: u64 = 16 << 20;

pub(super) struct Record {
    /// In lower-case hexadecimal.
    pub sha256: String,
    /// The file that makes the statement.
    pub place: PathBuf,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Sums,
    Hub,
    /// The Hugging Face client made the record, and the file was written to after that.
    HubOutdated,
}

impl Record {
    /// Whether it agrees with a file whose digest is `sha256`.
    pub fn matches(&self, source: &SourceFile, sha256: &str) -> bool {
        self.sha256 == sha256 || (self.origin != Origin::Sums && has_git_id(source, &self.sha256))
    }

    pub fn describe_mismatch(&self, sha256: &str) -> String {
        let remark =
            if self.origin == Origin::HubOutdated { "; it was modified after its download" } else { "" };
        format!("its SHA-256 is {sha256}, expected {} as in {}{remark}", self.sha256, self.place.display())
    }
}

/// `text` in lower case, if it has the form of a SHA-256.
pub(super) fn parse_sha256(text: &str) -> Option<String> {
    let is_digest = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_digest.then(|| text.to_ascii_lowercase())
}

/// Whether this is the file's object id in a git repository that uses SHA-256. Such an id has the form of
/// the file's own digest, but covers a prefix too.
fn has_git_id(source: &SourceFile, id: &str) -> bool {
    let size = source.size();
    if size > MAX_GIT_FILE_BYTES {
        return false;
    }
    let contents = source.reopen_buffered().and_then(|file| source.read(&file, 0, size as usize));
    let prefixed = Sha256::new_with_prefix(format!("blob {size}\0"));
    contents.is_ok_and(|contents| hex(&prefixed.chain_update(contents).finalize()) == id)
}
