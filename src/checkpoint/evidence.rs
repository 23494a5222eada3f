//! What is recorded about a file, so that a later change to it is noticed.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};

use sha2::{Digest, Sha256};

use super::SourceFile;
use crate::sys::file::{FileStatus, read_at};
use crate::text::hex;

/// No drive asks for a coarser alignment of direct reads.
const BLOCK: usize = 64 << 10;
const MAX_READ: usize = 16 * BLOCK;

/// A header as it was parsed.
#[derive(Debug, Clone)]
pub(super) struct HeaderEvidence {
    /// Where the payload starts.
    pub base: u64,
    /// Where it ends, if the size of every tensor is known.
    pub end: Option<u64>,
    /// The digest covers this many bytes from the start of the file.
    pub len: u64,
    pub digest: [u8; 32],
    /// Finds the base of whatever header the file has now, if that can be parsed.
    pub find_base: fn(&SourceFile, &mut dyn Read) -> Option<u64>,
}

impl HeaderEvidence {
    /// A phrase for each field that has changed. `size` is the file's size now.
    pub fn changes(&self, source: &SourceFile, file: &File, size: u64) -> io::Result<Vec<String>> {
        let mut reader = AlignedReader::new(file, size, self.len);
        let mut hasher = Sha256::new();
        let mut left = self.len.min(size) as usize;
        while left > 0 {
            let bytes = reader.next(left)?;
            if bytes.is_empty() {
                break;
            }
            hasher.update(bytes);
            left -= bytes.len();
        }
        let digest: [u8; 32] = hasher.finalize().into();
        if digest == self.digest {
            // The base follows from these same bytes.
            return Ok(Vec::new());
        }
        let base = (self.find_base)(source, &mut AlignedReader::new(file, size, self.len));
        let moved = base.filter(|&base| base != self.base).map(|base| change("header base", self.base, base));
        Ok(moved.into_iter().chain([change("header SHA-256", hex(&self.digest), hex(&digest))]).collect())
    }
}

/// A digest of a few stretches of a file, spread evenly over its `size`. Another checkpoint of the same size
/// and with the same header differs in those too.
pub(super) fn sample_digest(file: &File, size: u64) -> io::Result<[u8; 32]> {
    const STRETCHES: u64 = 4;
    const STRETCH_BYTES: usize = 4096;
    let mut hasher = Sha256::new();
    let mut reader = AlignedReader::new(file, size, STRETCH_BYTES as u64);
    let spacing = size / STRETCHES;
    for stretch in 0..STRETCHES {
        reader.seek_to_block_of(stretch * spacing + spacing / 2);
        hasher.update(reader.next(STRETCH_BYTES)?);
    }
    Ok(hasher.finalize().into())
}

/// A phrase for each field of a file's status that has changed.
pub(super) fn status_changes(before: &FileStatus, now: &FileStatus) -> Vec<String> {
    let mut changes = Vec::new();
    let numbers = [
        ("device", before.device, now.device),
        ("inode", before.inode, now.inode),
        ("size", before.size, now.size),
    ];
    for (field, from, to) in numbers {
        if from != to {
            changes.push(change(field, from, to));
        }
    }
    let seconds = |(whole, nanos): (i64, i64)| format!("{whole}.{nanos:09}");
    for (field, from, to) in [("mtime", before.mtime, now.mtime), ("ctime", before.ctime, now.ctime)] {
        if from != to {
            changes.push(change(field, seconds(from), seconds(to)));
        }
    }
    changes
}

fn change(field: &str, from: impl Display, to: impl Display) -> String {
    format!("its {field} changed from {from} to {to}")
}

/// Reads a file from its start in a way that a descriptor opened for direct I/O allows.
struct AlignedReader<'a> {
    file: &'a File,
    size: u64,
    offset: u64,
    /// One block longer than a read, so that an aligned stretch can be found in it.
    memory: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl<'a> AlignedReader<'a> {
    fn new(file: &'a File, size: u64, expected: u64) -> Self {
        let read = (expected.clamp(1, MAX_READ as u64) as usize).next_multiple_of(BLOCK);
        Self { file, size, offset: 0, memory: vec![0; read + BLOCK], unread: 0..0 }
    }

    fn seek_to_block_of(&mut self, offset: u64) {
        self.offset = offset - offset % BLOCK as u64;
        self.unread = 0..0;
    }

    /// Up to `max_len` bytes, and none at the end of the file.
    fn next(&mut self, max_len: usize) -> io::Result<&[u8]> {
        // A direct read at the end of the file would be misaligned.
        while self.unread.is_empty() && self.offset < self.size {
            let start = self.memory.as_ptr().addr().wrapping_neg() % BLOCK;
            let end = start + self.memory.len() - BLOCK;
            match read_at(self.file, &mut self.memory[start..end], self.offset) {
                Ok(0) => break,
                Ok(len) => {
                    self.unread = start..start + len;
                    self.offset += len as u64;
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        let start = self.unread.start;
        self.unread.start += max_len.min(self.unread.len());
        Ok(&self.memory[start..self.unread.start])
    }
}

impl Read for AlignedReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = self.next(out.len())?;
        out[..bytes.len()].copy_from_slice(bytes);
        Ok(bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::Checkpoint;
    use crate::tooling::synth::DeepSeek;

    #[test]
    fn a_header_is_checked_on_direct_and_buffered_descriptors() {
        let folder = crate::testing::folder_on_disk();
        let path = folder.path().join("model.gguf");
        DeepSeek::small().blueprint().write(&path, true, &mut |_| true).unwrap();
        let checkpoint = Checkpoint::open(&path).unwrap();
        let source = &checkpoint.files()[0];
        let direct = source.reopen(crate::sys::file::Access::Direct).unwrap().ok();
        if direct.is_none() {
            crate::testing::skip(
                "the file system has no direct I/O, so only a buffered descriptor is checked",
            );
        }
        let files: Vec<File> = direct.into_iter().chain([source.reopen_buffered().unwrap()]).collect();
        for file in &files {
            source.verify(file).unwrap();
        }

        // Inside the token map, several blocks into the header.
        File::options().write(true).open(&path).unwrap().write_all_at(&[0xAA], 400_000).unwrap();
        // As if the edit had left no trace in the file's status, which a write through a mapping may do.
        let (mut untouched, _) = SourceFile::open(&path).unwrap();
        untouched.header = source.header.clone();
        for file in &files {
            untouched.check_identity(file).unwrap();
            let message = untouched.verify(file).unwrap_err().to_string();
            assert!(message.contains("model.gguf: its header SHA-256 changed from "), "{message}");
        }
    }

    #[test]
    fn the_aligned_reader_gives_a_file_that_ends_inside_a_block() {
        let content: Vec<u8> = (0..2 * MAX_READ + 77).map(|at| (at % 251) as u8).collect();
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&content, 0).unwrap();
        for expected in [0, 100_000, u64::MAX] {
            let mut read = Vec::new();
            AlignedReader::new(&file, content.len() as u64, expected).read_to_end(&mut read).unwrap();
            assert!(read == content);
        }
    }
}
