use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use tempfile::TempDir;

use super::descriptor::Descriptor;
use super::pool::PreadPool;
use super::ring::Ring;
use super::*;
use crate::config::DirectIo;
use crate::memory::{Buffer, HostMemory, SystemMemory};
use crate::sys::file::read_at;
use crate::testing::{folder_on_disk, skip};
use crate::time::Timeouts;
use crate::{Checkpoint, RawCheckpoint, RawTable};

/// For reads that can never end, so its length decides nothing.
const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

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
        Files::open(&SystemStorage, &self.checkpoint, 0..1, mode, &mut Vec::new())
    }
}

fn buffer() -> Buffer {
    Buffer::from_pages(SystemMemory.allocate(1 << 16).unwrap(), None)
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
    match Ring::new(4, Timeouts::default().disk) {
        Ok(mut ring) => check_late_fallback(&mut ring),
        Err(cause) => skip(format_args!("io_uring is not available: {cause}")),
    }
}

#[test]
fn the_pool_retries_a_refused_direct_read_through_the_page_cache_if_it_may() {
    check_late_fallback(&mut PreadPool::new(4, 2, Timeouts::default().disk, || ()).unwrap());
}

#[test]
fn the_ring_leaks_and_reports_a_read_that_never_ends() {
    let mut ring = match Ring::new(4, SHORT_TIMEOUT) {
        Ok(ring) => ring,
        Err(cause) => return skip(format_args!("io_uring is not available: {cause}")),
    };
    // A read of an empty pipe waits in the kernel, as one of a dead drive would.
    let (reader, mut writer) = io::pipe().unwrap();
    let mut file = Table::new().files(DirectIo::Off).unwrap().open_now(0).unwrap();
    file.descriptor = Descriptor::permanent(File::from(OwnedFd::from(reader)));
    let mut memory = buffer();
    ring.start(Read::new(file, 0, 99, memory.split_to(4096), 0));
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
    let mut pool = PreadPool::new(1, 1, SHORT_TIMEOUT, stall).unwrap();
    let message = pool.close().unwrap_err().to_string();
    assert_eq!(message, "a read did not end within 20ms; its thread and buffer are leaked");
    // The drop does not wait for the thread, or this would never be reached.
    drop(pool);
    barrier.wait();
}
