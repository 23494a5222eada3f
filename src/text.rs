//! Text files as people save them.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};

/// How long a named pipe may go without a writer.
const WRITER_WAIT_MS: u16 = 1000;

/// All of a regular file or a pipe, unless that is more than `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Before opening, which for a device can have effects.
    let metadata = path.metadata()?;
    let kind = metadata.file_type();
    if !kind.is_file() && !kind.is_fifo() && path != Path::new("/dev/null") {
        let found = if kind.is_dir() { "a folder" } else { "a device or a socket" };
        return Err(io::Error::other(format!("it is {found}, expected a file or a pipe")));
    }
    if metadata.len() > limit {
        return Err(io::Error::other(format!("it has {} bytes, expected at most {limit}", metadata.len())));
    }
    let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    if kind.is_fifo() {
        match poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], WRITER_WAIT_MS) {
            Ok(_) | Err(nix::errno::Errno::EINTR) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
    // From here a read waits for a writer that is slow, and ends at once if there is none.
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    let bytes = read_bounded(file, limit)?;
    if kind.is_fifo() && bytes.is_empty() {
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

/// Decodes UTF-8 or UTF-16 and drops a byte order mark. The error gives the bytes back.
pub fn decode_unicode(bytes: Vec<u8>) -> Result<String, Vec<u8>> {
    // Without a mark, UTF-16 shows in the zero halves of its first two characters.
    let unit = match bytes[..] {
        [0xFF, 0xFE, ..] | [1..0x80, 0, 1..0x80, 0, ..] => Some(u16::from_le_bytes as fn(_) -> _),
        [0xFE, 0xFF, ..] | [0, 1..0x80, 0, 1..0x80, ..] => Some(u16::from_be_bytes as fn(_) -> _),
        _ => None,
    };
    let mut text = match unit {
        None => String::from_utf8(bytes).map_err(|cause| cause.into_bytes())?,
        Some(unit) => {
            let (units, rest) = bytes.as_chunks();
            let text: Result<String, _> = char::decode_utf16(units.iter().copied().map(unit)).collect();
            text.ok().filter(|_| rest.is_empty()).ok_or(bytes)?
        }
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Also takes Latin-1, as a comment may be, and CR alone as a line end.
pub fn decode(bytes: Vec<u8>) -> io::Result<String> {
    let latin_1 = |bytes: Vec<u8>| (!bytes.contains(&0)).then(|| bytes.into_iter().map(char::from).collect());
    let text = decode_unicode(bytes).map_or_else(latin_1, Some).filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| io::Error::other("it is binary, expected text in UTF-8 or UTF-16"))?;
    if text.contains('\n') {
        return Ok(text);
    }
    let mut bytes = text.into_bytes();
    bytes.iter_mut().for_each(|byte| *byte = if *byte == b'\r' { b'\n' } else { *byte });
    String::from_utf8(bytes).map_err(io::Error::other)
}
