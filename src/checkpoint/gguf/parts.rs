//! One GGUF file on its own, for a download in which the others may be missing or damaged.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use super::header::{Header, Usage};
use super::{Keys, min_bytes};
use crate::checkpoint::SourceFile;
use crate::error::Result;

/// The file itself, and the other files that it was split into if its name says so.
pub(in crate::checkpoint) fn parts_of(path: &Path) -> Vec<PathBuf> {
    let mut parts = vec![path.to_owned()];
    let Some((stem, count)) = split_name(path) else { return parts };
    // Parts that were merged may have kept the first one's name.
    let is_merged =
        read(path).and_then(|(source, header)| split_count(&source, &header)).is_ok_and(|n| n < 2);
    if !is_merged {
        let name = |number| format!("{stem}{}", split_ending(number, count));
        parts.extend((0..count).map(|number| path.with_file_name(name(number))));
    }
    parts
}

/// Refuses a file whose header does not parse, which does not end where its tensors do, or which is a part
/// whose name does not lead to the other parts.
pub(in crate::checkpoint) fn check_length(path: &Path) -> Result<()> {
    let (source, header) = read(path)?;
    for record in header.tensors.iter().filter(|record| min_bytes(record) > 0) {
        source.check_extent(&record.name, record.offset, min_bytes(record))?;
    }
    source.check_end()?;
    let count = split_count(&source, &header)?;
    if count >= 2 && split_name(path).is_none_or(|(_, named)| named != count) {
        let ending = split_ending(0, count);
        return Err(
            source.invalid(format_args!("it is one of {count} splits; expected a name like *{ending}"))
        );
    }
    Ok(())
}

fn read(path: &Path) -> Result<(SourceFile, Header)> {
    let (mut source, _) = SourceFile::open_to_parse(path)?;
    let header = read_header(&mut source)?;
    Ok((source, header))
}

/// Parses a file's header, and records it as the file's evidence.
pub(in crate::checkpoint) fn read_header(source: &mut SourceFile) -> Result<Header> {
    let file = source.reopen_buffered()?;
    let header = Header::read(source, &mut BufReader::new(file), &mut Usage::default())?;
    source.header = Some(header.evidence.clone());
    Ok(header)
}

fn split_count(source: &SourceFile, header: &Header) -> Result<u16> {
    Ok(Keys::new(&header.keys, source, "split").optional("count")?.unwrap_or(1))
}

/// The first of `count` parts, if `path` is named like a later one.
pub(super) fn first_part(path: &Path, count: u16) -> Option<PathBuf> {
    let (stem, _) = split_name(path).filter(|&(_, named)| named == count)?;
    let first = format!("{stem}{}", split_ending(0, count));
    (path.file_name()? != &*first).then(|| path.with_file_name(first))
}

/// How the name of a split's file ends. `number` counts from 0.
pub(super) fn split_ending(number: u16, count: u16) -> String {
    format!("-{:05}-of-{count:05}.gguf", u32::from(number) + 1)
}

/// The stem and the count of a name such as `model-00002-of-00003.gguf`.
pub(super) fn split_name(path: &Path) -> Option<(&str, u16)> {
    let name = path.file_name()?.to_str()?;
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let count = count.parse().ok()?;
    let number: u16 = rest.rsplit_once('-')?.1.parse().ok()?;
    Some((name.strip_suffix(&split_ending(number.checked_sub(1)?, count))?, count))
}
