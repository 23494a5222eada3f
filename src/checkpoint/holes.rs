//! Warns of files that have their full size and not all their contents, as an unfinished download has.

use std::ops::Range;

use super::SourceFile;
use crate::error::Result;
use crate::sys::file::Access;
use crate::sys::holes::find_holes;

/// Any further files are only counted.
const MAX_NAMED_FILES: usize = 8;

pub(super) fn warnings(files: &[SourceFile]) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    let mut unnamed = 0;
    for source in files {
        // A downloader may still be writing to it, so a change is no error here.
        let file = source.open_path(Access::Buffered)?.map_err(|cause| source.io_error(cause))?;
        let Some(fault) = describe_holes(&find_holes(&file, source.size()), source.size()) else { continue };
        if warnings.len() < MAX_NAMED_FILES {
            warnings.push(format!("{}; check it with `understage verify`", source.invalid(fault)));
        } else {
            unnamed += 1;
        }
    }
    if unnamed > 0 {
        warnings.push(format!("{unnamed} more file(s) of this checkpoint look partly downloaded"));
    }
    Ok(warnings)
}

pub(crate) fn bytes_in(holes: &[Range<u64>]) -> u64 {
    holes.iter().map(|hole| hole.end - hole.start).sum()
}

/// What is wrong with a file of `size` bytes, if it has any holes.
pub(crate) fn describe_holes(holes: &[Range<u64>], size: u64) -> Option<String> {
    let (first, bytes) = (holes.first()?.start, bytes_in(holes));
    Some(format!(
        "it looks partly downloaded: at least {bytes} of its {size} bytes are holes, which read as zeros, \
         the first at byte {first}"
    ))
}
