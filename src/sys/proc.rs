//! Reading the kernel's text files, in `/proc`, `/sys` and cgroups.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use procfs_core::FromBufRead;
use procfs_core::process::MountInfo;

/// A file that cannot be read is empty. Names in it need not be UTF-8, though `procfs_core` insists on that.
pub(super) fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

pub(super) fn parse<T: FromBufRead>(path: impl AsRef<Path>) -> Option<T> {
    T::from_buf_read(read(path).as_bytes()).ok()
}

/// The number on the line that starts with the word `name`.
///
/// `procfs_core` refuses a `meminfo` or `status` that lacks any of dozens of lines, as a sandbox's does.
pub(super) fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name { words.next()?.parse().ok() } else { None }
    })
}

/// This process's mounts, in the order in which they were made.
pub(super) fn mounts(root: &Path) -> Vec<MountInfo> {
    let parse = |line| {
        let mut mount = MountInfo::from_line(line).ok()?;
        mount.mount_point = unescape(mount.mount_point.to_str()?);
        mount.root = unescape(&mount.root).to_string_lossy().into_owned();
        Some(mount)
    };
    read(root.join("proc/self/mountinfo")).lines().filter_map(parse).collect()
}

/// Undoes mountinfo's octal escapes, such as `\040` for a space.
fn unescape(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        match part.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(part.bytes().skip(3))),
            None => bytes.extend([b'\\'].into_iter().chain(part.bytes())),
        }
    }
    OsString::from_vec(bytes).into()
}
