//! Hashes whole files at the disk's speed, and leaves them out of the page cache.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, unbounded};
use sha2::{Digest, Sha256};

use crate::checkpoint::SourceFile;
use crate::error::{Result, error};
use crate::sys::Mapping;
use crate::sys::errno::is_direct_io_refusal;
use crate::sys::file::{Access, disable_direct_io, read_at};
use crate::sys::page_cache::drop_cached;
use crate::sys::thread::spawn_scoped;
use crate::text::hex;
use crate::workers::{self, Advance, PROGRESS_INTERVAL};

/// One file's SHA-256 can use only one core. This many cores keep up with the fastest drives.
const MAX_FILES_AT_ONCE: usize = 8;
/// The kernel cuts a read of this size into several, which keeps the drive's queue filled.
const CHUNK_BYTES: usize = 4 << 20;
/// For each file that is being hashed.
const BUFFERS: usize = 4;

/// Each file's digest, or why it could not be read. `progress` is called on this thread with the bytes that
/// are done: at the start, at intervals and at the end. An error from it stops the work.
pub(super) fn hash_files(
    sources: &[&SourceFile],
    progress: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<Vec<Result<String>>> {
    progress(0)?;
    let digests: Vec<OnceLock<Result<String>>> = sources.iter().map(|_| OnceLock::new()).collect();
    // The largest go first, so that the threads finish together.
    let mut jobs: Vec<_> = sources.iter().zip(&digests).collect();
    jobs.sort_by_key(|(source, _)| Reverse(source.size()));
    let threads =
        thread::available_parallelism().map_or(1, usize::from).min(MAX_FILES_AT_ONCE).min(jobs.len());
    let memory = (0..threads).map(|_| Mapping::new(BUFFERS * CHUNK_BYTES)).collect::<Result<_>>()?;
    let hash = |mut memory: Mapping, (source, digest): (&&SourceFile, &OnceLock<_>), advance: Advance<'_>| {
        digest.get_or_init(|| hash_file(source, memory.bytes_mut(), advance));
        advance(0).map(|()| memory)
    };
    let (mut done, mut reported_at) = (0, Instant::now());
    workers::run("the hashing", memory, jobs.into_iter(), hash, &mut |bytes| {
        done += bytes as u64;
        if reported_at.elapsed() < PROGRESS_INTERVAL {
            return Ok(());
        }
        reported_at = Instant::now();
        progress(done)
    })?;
    progress(done)?;
    Ok(digests.into_iter().map(|digest| digest.into_inner().expect("every job was done")).collect())
}

/// A buffer, of which the first `len` bytes have been read.
struct Chunk<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

/// Hashes on this thread, while another reads ahead into `memory`.
fn hash_file(source: &SourceFile, memory: &mut [u8], advance: Advance<'_>) -> Result<String> {
    let mut reader = Reader::open(source)?;
    let mut hasher = Sha256::new();
    thread::scope(|scope| -> Result<()> {
        let (give_back, empty_buffers) = unbounded();
        let (hand_over, chunks) = unbounded();
        for buffer in memory.chunks_mut(CHUNK_BYTES) {
            let _ = give_back.send(buffer);
        }
        let reader = &mut reader;
        spawn_scoped(scope, "us-read-ahead", move || reader.run(&empty_buffers, &hand_over))
            .map_err(|cause| error!(Io, "cannot start a thread to read ahead: {cause}").caused_by(&cause))?;
        for chunk in chunks {
            let Chunk { buffer, len } = chunk.map_err(|cause| source.io_error(cause))?;
            hasher.update(&buffer[..len]);
            advance(len)?;
            let _ = give_back.send(buffer);
        }
        Ok(())
    })?;
    // A downloader may still be writing to it.
    source.check_identity(&reader.file)?;
    Ok(hex(&hasher.finalize()))
}

/// Reads a file from its start to its end, with direct I/O if the file system allows it.
struct Reader {
    file: File,
    access: Access,
    offset: u64,
    size: u64,
}

impl Reader {
    fn open(source: &SourceFile) -> Result<Self> {
        let (file, access) = match source.reopen(Access::Direct)? {
            Ok(file) => (file, Access::Direct),
            Err(_) => (source.reopen_buffered()?, Access::Buffered),
        };
        Ok(Self { file, access, offset: 0, size: source.size() })
    }

    /// Ends with the file, after an error, or when the other ends of the channels are dropped.
    fn run<'a>(&mut self, empty_buffers: &Receiver<&'a mut [u8]>, chunks: &Sender<io::Result<Chunk<'a>>>) {
        while self.offset < self.size {
            let Ok(buffer) = empty_buffers.recv() else { return };
            let chunk = self.read(buffer).map(|len| Chunk { buffer, len });
            let has_failed = chunk.is_err();
            if chunks.send(chunk).is_err() || has_failed {
                return;
            }
        }
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match read_at(&self.file, buffer, self.offset) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => {
                    if self.access == Access::Buffered {
                        drop_cached(&self.file, self.offset, len);
                    }
                    self.offset += len as u64;
                    return Ok(len);
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if self.access == Access::Direct && is_direct_io_refusal(&cause) => {
                    disable_direct_io(&self.file)?;
                    self.access = Access::Buffered;
                }
                Err(cause) => return Err(cause),
            }
        }
    }
}
