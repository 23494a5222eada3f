//! What a process holds.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::proc::{counter, read};

/// A process's resident memory.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Residence {
    pub bytes: u64,
    /// The pages of files among those that are not locked, such as its code. The kernel counts them as available.
    pub unlocked_file_bytes: u64,
}

impl Residence {
    /// `process` is a number, or `self`. It gives `None` if the figures cannot be found.
    pub fn of(process: impl std::fmt::Display) -> Option<Self> {
        let status = read(format!("/proc/{process}/status"));
        let bytes = |name| counter(&status, name).map(|kib| kib << 10);
        let [of_files, locked] = ["RssFile:", "VmLck:"].map(|name| bytes(name).unwrap_or(0));
        Some(Self { bytes: bytes("VmRSS:")?, unlocked_file_bytes: of_files.saturating_sub(locked) })
    }
}

/// The memory that this process has resident, or `None` if that cannot be found.
pub fn resident_bytes() -> Option<u64> {
    Residence::of("self").map(|residence| residence.bytes)
}

/// The most that it has had resident.
pub fn peak_resident_bytes() -> Option<u64> {
    Some(counter(&read("/proc/self/status"), "VmHWM:")? << 10)
}

/// The processor time that all its threads have used.
pub(crate) fn processor_time() -> Duration {
    clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

/// Runs a function when the process exits, or before the library that has it is unloaded.
pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: the C library calls it while its code is still loaded.
    unsafe { libc::atexit(function) };
}

/// How much more host memory this process could take, by the kernel's and its cgroups' accounts.
pub fn free_bytes() -> Option<u64> {
    super::available::available_host_memory().map(|available| available.bytes)
}

/// Whether a cgroup allows this process less memory than the machine has.
pub fn is_confined() -> bool {
    super::available::Gauge::find().is_confined()
}

/// Gives the pages that the allocator holds, and nothing uses, back to the kernel.
pub fn release_free_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
