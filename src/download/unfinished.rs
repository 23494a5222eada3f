//! Keeps an engine from serving a download that shows signs of being unfinished.

use std::collections::BTreeMap;

use super::{check_cancel, digest, records};
use crate::checkpoint::{Checkpoint, Extent, Inventory, SourceFile, check_not_downloading};
use crate::error::{Error, Result};
use crate::request::CancelToken;
use crate::sys::holes::find_holes;

/// Refuses a file with such a sign, unless it has the digest that is recorded for it. It reads no contents
/// otherwise. It returns the files that their digests have cleared.
pub(crate) fn refuse_unfinished<'a>(
    checkpoint: &'a Checkpoint,
    served: impl Iterator<Item = &'a Extent>,
    cancel: Option<&CancelToken>,
) -> Result<Vec<&'a SourceFile>> {
    let mut by_file: BTreeMap<usize, Vec<&Extent>> = BTreeMap::new();
    served.for_each(|extent| by_file.entry(extent.file).or_default().push(extent));
    let mut cleared = Vec::new();
    for (file, tensors) in by_file {
        let source = &checkpoint.files()[file];
        // Opening the checkpoint has looked for holes, and usually found none.
        let holes = if checkpoint.warnings().is_empty() { Ok(()) } else { check_holes(source, &tensors) };
        let signs =
            holes.and_then(|()| check_not_downloading(&source.path)).and_then(|()| source.check_end());
        let Err(sign) = signs else { continue };
        if !has_recorded_digest(source, cancel)? {
            let advice = format_args!("{sign}; check it with `understage verify`");
            return Err(Error::new(sign.kind(), advice).following(&sign));
        }
        cleared.push(source);
    }
    Ok(cleared)
}

fn check_holes(source: &SourceFile, tensors: &[&Extent]) -> Result<()> {
    let holes = find_holes(&source.reopen_buffered()?, source.size());
    for Extent { tensor, offset, len, .. } in tensors {
        let next = holes.get(holes.partition_point(|hole| hole.end <= *offset));
        if let Some(hole) = next.filter(|hole| hole.start < offset + len) {
            let first = hole.start.max(*offset);
            return Err(source.invalid(format_args!(
                "it looks partly downloaded: tensor {tensor} has a hole at byte {first}, which would read as zeros"
            )));
        }
    }
    Ok(())
}

/// A file system that compresses, and `cp --sparse`, store real zeros as holes.
fn has_recorded_digest(source: &SourceFile, cancel: Option<&CancelToken>) -> Result<bool> {
    let records = records::collect(&Inventory::of_one(&source.path), None)?.into_values().flatten();
    let records: Vec<_> = records.collect();
    if records.is_empty() {
        return Ok(false);
    }
    tracing::warn!("{} may be partly downloaded, so all of it is read for its digest", source.path.display());
    let sha256 = digest::hash_files(&[source], &mut |_| check_cancel(cancel))?.remove(0)?;
    Ok(records.iter().all(|record| record.matches(source, &sha256)))
}
