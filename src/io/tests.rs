use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use crossbeam::channel::bounded;
use tempfile::TempDir;

use super::descriptor::Descriptor;
use super::file::OpenFile;
use super::pool::PreadPool;
use super::ring::Ring;
use super::*;
use crate::config::DirectIo;
use crate::memory::{Buffer, HostMemory, SystemMemory};
use crate::sys::file::read_at;
use crate::testing::{folder_on_disk, skip};
use crate::time::{Clock, SystemClock, Timeouts};
use crate::{Checkpoint, RawCheckpoint, RawTable};

/// For reads that can never end, so its length decides nothing.
const SHORT_TIMEOUT: Duration = Duration::from_millis(20);
const HOUR: Duration = Duration::from_secs(3600);

struct Table {
    checkpoint: Checkpoint,
    bytes: Vec<u8>,
    _folder: TempDir,
}

impl Table {
    fn new() -> Self {
        let folder = folder_on_disk();
        let path = folder.path().join("table");
        let bytes = Vec::from_iter((0..=250).cycle().take(1 << 20));
        std::fs::write(&path, &bytes).unwrap();
        let checkpoint =
            RawCheckpoint::new().table(RawTable::new(0, 64).extent(&path, 0, 100)).open().unwrap();
        Self { checkpoint, bytes, _folder: folder }
    }

    fn files(&self, mode: DirectIo) -> Result<Files> {
        Files::open(&SystemStorage, &self.checkpoint, 0..1, &[], mode, None, &mut Vec::new())
    }
}

fn buffer() -> Buffer {
    Buffer::from_pages(SystemMemory.allocate(1 << 16).unwrap(), None)
}

/// A read of an empty pipe waits in the kernel, as one of a dead drive would.
fn file_that_reads(pipe: io::PipeReader) -> OpenFile {
    let mut file = Table::new().files(DirectIo::Off).unwrap().open_now(0).unwrap();
    file.descriptor = Descriptor::permanent(File::from(OwnedFd::from(pipe)));
    file
}

/// Reads 99 bytes from each of the offsets 1 to 4. Each read's tag is its offset.
fn misaligned_reads(disk: &mut dyn Disk, files: &Files) -> Vec<(Read, Result<()>)> {
    for offset in 1..=4 {
        disk.start(Read::new(files.open_now(0).unwrap(), offset as u64, 99, buffer(), offset));
    }
    let mut ended = Vec::new();
    while ended.len() < 4 {
        disk.advance(&mut ended).unwrap();
    }
    ended
}

/// The refusal is the kernel's own, of a read that starts inside a sector.
fn check_late_fallback(disk: &mut dyn Disk) {
    let table = Table::new();
    let Ok(required) = table.files(DirectIo::Required) else {
        return skip("the file system has no direct I/O");
    };
    if read_at(&required.open_now(0).unwrap().descriptor.file, buffer().host_mut(), 1).is_ok() {
        return skip("the file system accepts a misaligned direct read");
    }
    for (_, outcome) in misaligned_reads(disk, &required) {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains("table at byte") && message.contains("Invalid argument"), "{message}");
    }
    for (read, outcome) in misaligned_reads(disk, &table.files(DirectIo::Auto).unwrap()) {
        outcome.unwrap();
        assert_eq!(read.buffer.host()[..99], table.bytes[read.tag..][..99]);
    }
}

#[test]
fn the_ring_retries_a_refused_direct_read_through_the_page_cache_if_it_may() {
    match Ring::new(4, Timeouts::default().disk, Arc::new(SystemClock)) {
        Ok(mut ring) => check_late_fallback(&mut ring),
        Err(cause) => skip(format_args!("io_uring is not available: {cause}")),
    }
}

#[test]
fn the_pool_retries_a_refused_direct_read_through_the_page_cache_if_it_may() {
    check_late_fallback(
        &mut PreadPool::new(1, 4, 2, Timeouts::default().disk, Arc::new(SystemClock), || ()).unwrap(),
    );
}

#[test]
fn the_ring_leaks_and_reports_a_read_that_never_ends() {
    let mut ring = match Ring::new(4, SHORT_TIMEOUT, Arc::new(SystemClock)) {
        Ok(ring) => ring,
        Err(cause) => return skip(format_args!("io_uring is not available: {cause}")),
    };
    let (reader, mut writer) = io::pipe().unwrap();
    let mut memory = buffer();
    ring.start(Read::new(file_that_reads(reader), 0, 99, memory.split_to(4096), 0));
    ring.advance(&mut Vec::new()).unwrap();

    let message = ring.close().unwrap_err().to_string();
    assert_eq!(message, "1 reads did not end within 20ms; their buffers are leaked");
    drop(ring);
    assert!(!memory.reclaim(), "the read's buffer was freed");
    // The kernel may now write, and finds the buffer and the descriptor alive.
    writer.write_all(&[1; 99]).unwrap();
}

#[test]
fn the_pool_leaks_and_reports_a_thread_that_never_ends() {
    let barrier = Arc::new(Barrier::new(2));
    let in_thread = barrier.clone();
    let stall = move || {
        in_thread.wait();
    };
    let mut pool = PreadPool::new(1, 1, 1, SHORT_TIMEOUT, Arc::new(SystemClock), stall).unwrap();
    let message = pool.close().unwrap_err().to_string();
    assert_eq!(message, "a read did not end within 20ms; its thread and buffer are leaked");
    // The drop does not wait for the thread, or this would never be reached.
    drop(pool);
    barrier.wait();
}

/// The clock of a process that is stopped for an hour as soon as it has looked at the time twice. `resume` runs
/// when it goes on.
struct StoppedForAnHour<F> {
    looks: AtomicU32,
    resume: F,
}

impl<F: Fn() + Send + Sync> Clock for StoppedForAnHour<F> {
    fn now(&self) -> Instant {
        let looks = self.looks.fetch_add(1, Relaxed);
        if looks == 2 {
            (self.resume)();
        }
        Instant::now() + if looks == 0 { Duration::ZERO } else { HOUR }
    }
}

#[test]
fn a_stop_of_the_process_is_no_timeout_for_the_ring() {
    let (reader, writer) = io::pipe().unwrap();
    let resume = move || (&writer).write_all(&[1; 99]).unwrap();
    let clock = Arc::new(StoppedForAnHour { looks: AtomicU32::new(0), resume });
    let mut ring = match Ring::new(4, HOUR / 2, clock) {
        Ok(ring) => ring,
        Err(cause) => return skip(format_args!("io_uring is not available: {cause}")),
    };
    ring.start(Read::new(file_that_reads(reader), 0, 99, buffer(), 0));
    ring.advance(&mut Vec::new()).unwrap();
    ring.close().unwrap();
}

#[test]
fn a_stop_of_the_process_is_no_timeout_for_the_pool() {
    let barrier = Arc::new(Barrier::new(2));
    let meet = move || {
        barrier.wait();
    };
    let clock = Arc::new(StoppedForAnHour { looks: AtomicU32::new(0), resume: meet.clone() });
    PreadPool::new(1, 1, 1, HOUR / 2, clock, meet).unwrap().close().unwrap();
}

#[test]
fn a_pool_whose_thread_cannot_start_fails_without_waiting_for_it() {
    // SAFETY: it only asks.
    if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } < 0 {
        return skip("seccomp is not available");
    }
    let (result, results) = bounded(1);
    std::thread::spawn(move || {
        forbid_new_threads();
        result.send(PreadPool::new(1, 4, 2, HOUR, Arc::new(SystemClock), || ()).err()).unwrap();
    });
    let error = results.recv_timeout(HOUR / 60).expect("it waits for its timeout").unwrap();
    assert!(error.to_string().contains("cannot start a thread of io.pread_threads"), "{error}");
    assert_eq!(error.raw_os_error(), Some(libc::EAGAIN));
}

/// Makes the calling thread's attempts to start another fail, as they do at a container's limit.
fn forbid_new_threads() {
    let op = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut program = [
        op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        op(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_clone as u32, 2),
        op(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_clone3 as u32, 1),
        op(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        op(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EAGAIN as u32, 0),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the kernel copies the filter, which is alive during the call.
    let status =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &raw const filter) };
    assert_eq!(status, 0);
}
