//! What this process holds: threads, descriptors and memory. A test that looks at these needs the
//! process to itself, so it starts with `rerun_in_child`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::support::wait_until;

/// One thread, as /proc showed it at one moment.
#[derive(Debug, PartialEq)]
pub struct Thread {
    pub id: i32,
    pub name: String,
    pub is_asleep: bool,
    /// How often it has left a CPU, whether to sleep or because it was preempted.
    pub context_switches: u64,
    /// Bit `n - 1` stands for signal `n`.
    blocked_signals: u64,
}

impl Thread {
    /// `None` if the thread has ended.
    fn read(id: i32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/self/task/{id}/status")).ok()?;
        let count = |name| field(&status, name).map_or(0, |count| count.parse::<u64>().unwrap());
        Some(Self {
            id,
            name: field(&status, "Name:")?.to_owned(),
            is_asleep: field(&status, "State:")?.starts_with('S'),
            context_switches: count("voluntary_ctxt_switches:") + count("nonvoluntary_ctxt_switches:"),
            blocked_signals: field(&status, "SigBlk:")
                .map_or(0, |mask| u64::from_str_radix(mask, 16).unwrap()),
        })
    }

    pub fn blocks(&self, signal: i32) -> bool {
        self.blocked_signals & (1 << (signal - 1)) != 0
    }
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

pub fn threads() -> Vec<Thread> {
    let entries = fs::read_dir("/proc/self/task").unwrap().flatten();
    entries.filter_map(|entry| Thread::read(entry.file_name().to_str().unwrap().parse().unwrap())).collect()
}

/// The threads that the library has started. The `iou-wrk` threads, which the kernel adds and
/// removes as the disk's load changes, are not among them.
pub fn library_threads() -> Vec<Thread> {
    threads().into_iter().filter(|thread| thread.name.starts_with("us-")).collect()
}

/// A thread that has been joined is still listed for a moment, so this waits for it to go.
#[track_caller]
pub fn assert_library_threads_at_most(count: usize) {
    wait_until(&format!("the library has at most {count} threads"), || library_threads().len() <= count);
}

pub fn descriptor_count() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// A figure of /proc/self/status.
pub fn status_mib(name: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    field(&status, name).unwrap().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

/// The size of all mappings but the C library's heap and the main stack, which seldom shrink.
pub fn mapped_bytes() -> u64 {
    let address = |hex| u64::from_str_radix(hex, 16).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines()
        .filter(|line| !line.ends_with("[heap]") && !line.ends_with("[stack]"))
        .map(|line| line.split(' ').next().unwrap().split_once('-').unwrap())
        .map(|(start, end)| address(end) - address(start))
        .sum()
}

/// The bytes that Rust code has allocated and not freed.
pub fn heap_bytes() -> usize {
    ALLOCATOR.live_bytes.load(Relaxed)
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator { live_bytes: AtomicUsize::new(0) };

struct CountingAllocator {
    live_bytes: AtomicUsize,
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.live_bytes.fetch_add(layout.size(), Relaxed);
        // SAFETY: our caller has made the same promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.live_bytes.fetch_add(layout.size(), Relaxed);
        // SAFETY: our caller has made the same promises.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.live_bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: our caller has made the same promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}
