//! What is recorded about a file, so that a later change to it is noticed.

use std::fmt::Display;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};

use sha2::{Digest, Sha256};

use super::SourceFile;

/// No drive asks for a coarser alignment of direct reads.
const BLOCK: usize = 64 << 10;
const MAX_READ: usize = 16 * BLOCK;

/// A header as it was parsed.
#[derive(Debug, Clone)]
pub(super) struct HeaderEvidence {
    /// Where the payload starts.
    pub base: u64,
    /// The digest covers this many bytes from the start of the file.
    pub len: u64,
    pub digest: [u8; 32],
    /// Finds the base of whatever header the file has now, if that can be parsed.
    pub find_base: fn(&SourceFile, &mut dyn Read) -> Option<u64>,
}

impl HeaderEvidence {
    /// A phrase for each field that has moved. `size` is the file's size now.
    pub fn changes(&self, source: &SourceFile, file: &File, size: u64) -> io::Result<Vec<String>> {
        let mut reader = AlignedReader::new(file, size, self.len);
        let (mut hasher, mut left) = (Sha256::new(), self.len.min(size) as usize);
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

/// A phrase for each field of a file's status that has moved.
pub(super) fn status_changes(before: &Metadata, now: &Metadata) -> Vec<String> {
    let numbers = |of: &Metadata| [("device", of.dev()), ("inode", of.ino()), ("size", of.len())];
    let times =
        |of: &Metadata| [("mtime", (of.mtime(), of.mtime_nsec())), ("ctime", (of.ctime(), of.ctime_nsec()))];
    let seconds = |(whole, nanos): (i64, i64)| format!("{whole}.{nanos:09}");
    let numbers = numbers(before).into_iter().zip(numbers(now)).filter(|(from, to)| from != to);
    let times = times(before).into_iter().zip(times(now)).filter(|(from, to)| from != to);
    numbers
        .map(|((field, from), (_, to))| change(field, from, to))
        .chain(times.map(|((field, from), (_, to))| change(field, seconds(from), seconds(to))))
        .collect()
}

fn change(field: &str, from: impl Display, to: impl Display) -> String {
    format!("its {field} changed from {from} to {to}")
}

fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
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

    /// Up to `most` bytes, and none at the end of the file.
    fn next(&mut self, most: usize) -> io::Result<&[u8]> {
        // A direct read at the end of the file would be misaligned.
        while self.unread.is_empty() && self.offset < self.size {
            let start = self.memory.as_ptr().addr().wrapping_neg() % BLOCK;
            let end = start + self.memory.len() - BLOCK;
            match self.file.read_at(&mut self.memory[start..end], self.offset) {
                Ok(0) => break,
                Ok(len) => (self.unread, self.offset) = (start..start + len, self.offset + len as u64),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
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
    use nix::fcntl::OFlag;

    use super::*;
    use crate::Checkpoint;
    use crate::tooling::synth::DeepSeek;

    #[test]
    fn a_header_is_checked_on_direct_and_buffered_descriptors() {
        // Beside the test binary, because /tmp often has no direct I/O.
        let folder = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let path = folder.path().join("model.gguf");
        DeepSeek::small().blueprint().write(&path, true, &mut |_| true).unwrap();
        let checkpoint = Checkpoint::open(&path).unwrap();
        let source = &checkpoint.files()[0];
        let direct = source.reopen(OFlag::O_DIRECT).unwrap().ok();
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
