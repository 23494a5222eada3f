//! Tells a process from its forked children, with no handler and, where it can, no system call.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Mapping;

pub(crate) struct ForkMark {
    process: u32,
    /// Its first byte is 1 here, and 0 in a child. `None` if the kernel cannot zero a page on a fork.
    page: Option<Mapping>,
}

impl ForkMark {
    pub fn new() -> Self {
        Self { process: std::process::id(), page: page_that_forks_zero() }
    }

    /// The process that made it.
    pub fn process(&self) -> u32 {
        self.process
    }

    pub fn is_in_child(&self) -> bool {
        let Some(page) = &self.page else { return std::process::id() != self.process };
        // SAFETY: the page stays mapped until the drop, in children too, and the byte is 0 or 1. The load
        // is atomic so that the compiler cannot carry the value across a fork.
        let is_original = unsafe { AtomicBool::from_ptr(with_exposed_provenance_mut(page.address())) };
        !is_original.load(Ordering::Relaxed)
    }
}

fn page_that_forks_zero() -> Option<Mapping> {
    let mut page = Mapping::new(1).ok()?;
    page.zero_in_forks().ok()?;
    page.bytes_mut()[0] = 1;
    Some(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_child_is_told_that_it_is_one_with_the_page_or_without() {
        for mark in [ForkMark::new(), ForkMark { process: std::process::id(), page: None }] {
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
