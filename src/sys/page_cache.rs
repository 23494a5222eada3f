//! Advice to the kernel's page cache.

use std::fs::File;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// Drops `len` bytes of a file from the page cache, but for pages that are dirty or mapped. A `len` of 0 is
/// the rest of the file.
pub(crate) fn drop_cached(file: &File, offset: u64, len: usize) {
    // This is only advice, so it may fail.
    let _ = posix_fadvise(file, offset as i64, len as i64, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}
