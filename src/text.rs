//! Text files as people save them.

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::Path;

use crate::sys::file::{is_pipe, open_sequential};

/// What a reader says of text that [`decode`] had to replace.
pub const NOT_UTF_8: &str = "a byte here is not UTF-8; save the file as UTF-8";
/// How long a named pipe may go without a writer.
const WRITER_WAIT_MS: u16 = 1000;

pub(crate) fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// All of a regular file or a pipe, unless that is more than `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Before opening, which for a device can have effects.
    let metadata = path.metadata()?;
    let kind = metadata.file_type();
    if !kind.is_file() && !is_pipe(kind) && path != Path::new("/dev/null") {
        let found = if kind.is_dir() { "a folder" } else { "a device or a socket" };
        return Err(io::Error::other(format!("it is {found}, expected a file or a pipe")));
    }
    if metadata.len() > limit {
        return Err(io::Error::other(format!("it has {} bytes, expected at most {limit}", metadata.len())));
    }
    let file = open_sequential(path, WRITER_WAIT_MS)?;
    let bytes = read_bounded(file, limit)?;
    if is_pipe(kind) && bytes.is_empty() {
        return Err(io::Error::other("it is a pipe that nothing was written to"));
    }
    Ok(bytes)
}

/// All of `source`, unless that is more than `limit` bytes.
pub fn read_bounded(mut source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.by_ref().take(limit).read_to_end(&mut bytes)?;
    // Apart from the rest, because one byte more could double the allocation.
    if source.take(1).read_to_end(&mut Vec::new())? > 0 {
        return Err(io::Error::other(format!("it has more than {limit} bytes, expected at most that")));
    }
    Ok(bytes)
}

/// Decodes UTF-8, or UTF-16 with a byte order mark. It drops the mark, and ends every line with LF.
///
/// An invalid byte becomes U+FFFD, so that one in a comment does no harm. The caller's parser must
/// refuse that character in a value.
pub fn decode(bytes: Vec<u8>) -> io::Result<String> {
    let (text, _) = to_text(bytes)?;
    if !text.contains('\r') {
        return Ok(text);
    }
    // The first is what a second conversion to CRLF leaves.
    Ok(["\r\r\n", "\r\n", "\r"].into_iter().fold(text, |text, line_end| text.replace(line_end, "\n")))
}

/// For JSON, which has no comments: refuses an invalid byte wherever it is.
pub fn decode_strictly(bytes: Vec<u8>) -> io::Result<String> {
    match to_text(bytes)? {
        (text, false) => Ok(text),
        (_, true) => Err(io::Error::other("it has bytes that are not valid text; save it as UTF-8")),
    }
}

/// The text, and whether it had invalid bytes.
fn to_text(mut bytes: Vec<u8>) -> io::Result<(String, bool)> {
    // Decoding invalid bytes can allocate four times the input, so first free any spare capacity.
    bytes.shrink_to_fit();
    let (text, _, has_invalid_bytes) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(io::Error::other("it is binary, or UTF-16 with no byte order mark; save it as UTF-8"));
    }
    let text = match text {
        Cow::Owned(text) => text,
        // The input is valid UTF-8 and may be large, so reuse its memory instead of copying it.
        Cow::Borrowed(text) => {
            let mark_len = bytes.len() - text.len();
            bytes.drain(..mark_len);
            String::from_utf8(bytes).map_err(io::Error::other)?
        }
    };
    Ok((text, has_invalid_bytes))
}
