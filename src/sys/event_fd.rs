//! Waking a thread that sleeps on file descriptors.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{self, EfdFlags};
use nix::sys::time::TimeSpec;

use crate::error::{Result, error};

/// Longer timeouts are cut to this, so that they cannot overflow the kernel's type.
const MAX_SLEEP: Duration = Duration::from_secs(3600);

/// A descriptor that is readable from `raise` until `clear`.
#[derive(Debug)]
pub(crate) struct EventFd(eventfd::EventFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        eventfd::EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map(Self)
            .map_err(|cause| error!(Io, "cannot create an eventfd: {cause}").caused_by(&cause.into()))
    }

    pub fn raise(&self) {
        // This fails only if the counter is full, and then it is raised already.
        let _ = self.0.write(1);
    }

    pub fn clear(&self) {
        // This fails only if it is clear already.
        let _ = self.0.read();
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until either descriptor is readable, and says whether the first is. It may wake early.
pub(crate) fn wait_readable(
    first: BorrowedFd<'_>,
    second: Option<BorrowedFd<'_>>,
    timeout: Option<Duration>,
) -> bool {
    let mut fds = [first, second.unwrap_or(first)].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    let timeout = timeout.map(|timeout| TimeSpec::from(timeout.min(MAX_SLEEP)));
    let count = if second.is_some() { 2 } else { 1 };
    ppoll(&mut fds[..count], timeout, None).is_ok() && fds[0].any() == Some(true)
}
