//! Warns of files that have their full size and not all their contents, as an unfinished download has.

use super::SourceFile;
use crate::error::Result;
use crate::sys::file::Access;
use crate::sys::holes::{Holes, find_holes};

/// Any further files are only counted.
const MAX_NAMED_FILES: usize = 8;

pub(super) fn warnings(files: &[SourceFile]) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    let mut unnamed = 0;
    for source in files {
        // A downloader may still be writing to it, so a change is no error here.
        let file = source.open_path(Access::Buffered)?.map_err(|cause| source.io_error(cause))?;
        let Some(holes) = find_holes(&file, source.size()) else { continue };
        if warnings.len() < MAX_NAMED_FILES {
            let fault = describe_holes(holes, source.size());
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

/// What is wrong with a file of `size` bytes that has these holes.
pub(crate) fn describe_holes(holes: Holes, size: u64) -> String {
    let Holes { first, bytes } = holes;
    format!(
        "it looks partly downloaded: at least {bytes} of its {size} bytes are holes, which read as zeros, \
         the first at byte {first}"
    )
}
