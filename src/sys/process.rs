//! What this process holds, and the libraries that are loaded in it.

use std::ffi::{CStr, c_void};
use std::fs::{self, File};
use std::path::PathBuf;

use super::file::{descriptors, read_exact_at};
use super::proc::{counter, read};

/// The memory that it has resident, or `None` if that cannot be found.
pub fn resident_bytes() -> Option<u64> {
    Some(counter(&read("/proc/self/status"), "VmRSS:")? << 10)
}

/// The most that it has had resident.
pub fn peak_resident_bytes() -> Option<u64> {
    Some(counter(&read("/proc/self/status"), "VmHWM:")? << 10)
}

/// The regular files that this process has open and that start with `magic`, each opened anew, with its name.
pub fn open_files_starting_with(magic: &[u8]) -> impl Iterator<Item = (PathBuf, File)> {
    descriptors().filter_map(move |path| {
        // The kernel's own files have no size, and reading one might consume it.
        fs::metadata(&path).ok().filter(|status| status.is_file() && status.len() > 0)?;
        let file = File::open(&path).ok()?;
        let mut start = vec![0; magic.len()];
        read_exact_at(&file, &mut start, 0).ok()?;
        (start == magic).then_some((path.read_link().ok()?, file))
    })
}

/// The address of a symbol, or null. With a null `library`, every library that shares its symbols is searched.
///
/// # Safety
/// `library` is null, or a handle from `dlopen` that is still open.
pub unsafe fn symbol(library: *mut c_void, name: &CStr) -> *mut c_void {
    let library = if library.is_null() { libc::RTLD_DEFAULT } else { library };
    // SAFETY: the caller's promise, and the name is a C string.
    unsafe { libc::dlsym(library, name.as_ptr()) }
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
