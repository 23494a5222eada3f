//! Tells a process from its forked children, with no handler and, where it can, no system call.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};

pub(crate) struct ForkMark {
    process: u32,
    /// Set, in a page that children get zeroed. `None` if the kernel refused that.
    flag: Option<NonNull<AtomicBool>>,
}

// SAFETY: the page belongs to no thread, and holds only an atomic.
unsafe impl Send for ForkMark {}
// SAFETY: as for `Send`.
unsafe impl Sync for ForkMark {}

impl ForkMark {
    pub fn new() -> Self {
        Self { process: std::process::id(), flag: flag_that_forks_clear() }
    }

    /// The process that made it.
    pub fn process(&self) -> u32 {
        self.process
    }

    pub fn is_in_child(&self) -> bool {
        match self.flag {
            // SAFETY: the page stays mapped until the drop, in children too.
            Some(flag) => !unsafe { flag.as_ref() }.load(Ordering::Relaxed),
            None => std::process::id() != self.process,
        }
    }
}

/// Not [`super::Pages`], which the simulator holds to the memory plan and the order of unwinding.
fn flag_that_forks_clear() -> Option<NonNull<AtomicBool>> {
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel chooses the address, and nothing else refers to the new page.
    unsafe {
        let page = mmap_anonymous(None, NonZeroUsize::MIN, access, MapFlags::MAP_PRIVATE).ok()?;
        if madvise(page, 1, MmapAdvise::MADV_WIPEONFORK).is_err() {
            let _ = munmap(page, 1);
            return None;
        }
        page.cast().write(AtomicBool::new(true));
        Some(page.cast())
    }
}

impl Drop for ForkMark {
    fn drop(&mut self) {
        if let Some(flag) = self.flag {
            // SAFETY: our own page, which nothing can borrow any more.
            let _ = unsafe { munmap(flag.cast(), 1) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_child_is_told_that_it_is_one_with_the_page_or_without() {
        for mark in [ForkMark::new(), ForkMark { process: std::process::id(), flag: None }] {
            let mut status = 0;
            // SAFETY: the child takes no lock before it exits, and `status` outlives the wait.
            unsafe {
                match libc::fork() {
                    0 => libc::_exit(if mark.is_in_child() { 7 } else { 1 }),
                    child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
                }
            }
            assert_eq!((libc::WEXITSTATUS(status), mark.is_in_child()), (7, false));
        }
    }
}
