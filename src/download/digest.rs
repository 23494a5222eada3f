//! Hashes whole files at the disk's speed, and leaves them out of the page cache.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use sha2::{Digest, Sha256};

use crate::checkpoint::SourceFile;
use crate::error::{Error, Result, error};
use crate::lock::lock;
use crate::sys::Mapping;
use crate::sys::errno::is_direct_io_refusal;
use crate::sys::file::{Access, disable_direct_io, read_at};
use crate::sys::page_cache::drop_cached;
use crate::sys::thread::spawn_scoped;
use crate::text::hex;

/// One file's SHA-256 can use only one core. This many cores keep up with the fastest drives.
const MAX_FILES_AT_ONCE: usize = 8;
/// The kernel cuts a read of this size into several, which keeps the drive's queue filled.
const CHUNK_BYTES: usize = 4 << 20;
/// For each file that is being hashed.
const BUFFERS: usize = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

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
    let jobs = Mutex::new(jobs.into_iter());
    let shared = Shared::default();
    let next_job = || if shared.is_stopped() { None } else { lock(&jobs).next() };
    let cores = thread::available_parallelism().map_or(1, usize::from);

    thread::scope(|scope| {
        let _stop = StopOnDrop(&shared);
        // Nothing is sent. The channel closes when the last thread has dropped its sender.
        let (running, all_ended) = bounded::<()>(0);
        for _ in 0..cores.min(MAX_FILES_AT_ONCE).min(sources.len()) {
            let mut memory = Mapping::new(BUFFERS * CHUNK_BYTES)?;
            let running = running.clone();
            let shared = &shared;
            let work = move || {
                while let Some((source, digest)) = next_job() {
                    digest.get_or_init(|| hash_file(source, memory.bytes_mut(), shared));
                }
                drop(running);
            };
            spawn_scoped(scope, "us-sha256", work).map_err(no_thread)?;
        }
        drop(running);
        while all_ended.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            progress(shared.bytes_done.load(Ordering::Relaxed))?;
        }
        progress(shared.bytes_done.load(Ordering::Relaxed))
    })?;
    Ok(digests.into_iter().map(|digest| digest.into_inner().expect("every job was done")).collect())
}

fn no_thread(cause: io::Error) -> Error {
    error!(Io, "cannot start a thread to hash files: {cause}").caused_by(&cause)
}

#[derive(Default)]
struct Shared {
    bytes_done: AtomicU64,
    is_stopped: AtomicBool,
}

impl Shared {
    fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }
}

/// Stops the threads when their caller leaves early, by an error or by a panic.
struct StopOnDrop<'a>(&'a Shared);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_stopped.store(true, Ordering::Relaxed);
    }
}

/// A buffer, of which the first `len` bytes have been read.
struct Chunk<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

/// Hashes on this thread, while another reads ahead into `memory`.
fn hash_file(source: &SourceFile, memory: &mut [u8], shared: &Shared) -> Result<String> {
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
            .map_err(no_thread)?;
        for chunk in chunks {
            if shared.is_stopped() {
                return Err(error!(Cancelled, "the hashing of {} was stopped", source.path.display()));
            }
            let Chunk { buffer, len } = chunk.map_err(|cause| source.io_error(cause))?;
            hasher.update(&buffer[..len]);
            shared.bytes_done.fetch_add(len as u64, Ordering::Relaxed);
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
