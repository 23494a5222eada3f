//! Gives pages of private memory back to the kernel, while their addresses stay valid.

use std::io;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use rustix::mm::{Advice, MlockFlags, madvise, mlock_with};
use rustix::param::page_size;

/// Frees the whole pages among these addresses, and returns theirs. They read as zeros afterwards.
///
/// # Safety
/// The addresses are private, anonymous memory whose contents nothing needs.
pub unsafe fn discard(addresses: Range<usize>) -> io::Result<Range<usize>> {
    let pages = addresses.start.next_multiple_of(page_size())..addresses.end - addresses.end % page_size();
    if pages.is_empty() {
        return Ok(addresses.end..addresses.end);
    }
    // SAFETY: the caller's promise.
    unsafe { madvise(with_exposed_provenance_mut(pages.start), pages.len(), Advice::LinuxDontNeed) }?;
    Ok(pages)
}

/// Fills memory with zeros, which take no room until they are overwritten.
///
/// # Safety
/// As for [`discard`].
pub unsafe fn zero_lazily(addresses: Range<usize>) {
    // SAFETY: the caller's promise.
    unsafe {
        let freed = discard(addresses.clone()).unwrap_or(addresses.end..addresses.end);
        for rest in [addresses.start..freed.start, freed.end..addresses.end] {
            with_exposed_provenance_mut::<u8>(rest.start).write_bytes(0, rest.len());
        }
    }
}

/// What the C library's `mlock` does, for a library that stands in for that function.
pub fn c_mlock(start: *const std::ffi::c_void, len: usize) -> i32 {
    // SAFETY: locking changes no contents.
    match unsafe { mlock_with(start.cast_mut(), len, MlockFlags::empty()) } {
        Ok(()) => 0,
        Err(cause) => {
            nix::errno::Errno::set_raw(cause.raw_os_error());
            -1
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_given_bytes_become_zeros() {
        for range in [3..10, 5..5, 100..page_size() + 1, 1..5 * page_size() + 7] {
            let mut bytes = vec![1u8; 6 * page_size()];
            let start = bytes.as_mut_ptr().expose_provenance();
            // SAFETY: the range lies in the vector.
            unsafe { zero_lazily(start + range.start..start + range.end) };
            assert!(bytes.iter().enumerate().all(|(at, &byte)| (byte == 0) == range.contains(&at)));
        }
    }
}
