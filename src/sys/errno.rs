//! What the kernel's error numbers mean for a read.

use std::io;

/// Whether the read was stopped from outside, and should be issued again.
pub(crate) fn is_interrupted(error: &io::Error) -> bool {
    // io_uring cancels the reads of a thread that exits, as the caller of an inline pipeline may.
    matches!(error.raw_os_error(), Some(libc::EINTR | libc::ECANCELED))
}

/// Whether the read may work if it is issued again, but may also never work.
pub(crate) fn is_retryable(error: &io::Error) -> bool {
    // Some drives answer EAGAIN when their queue is full. io_uring answers EFAULT if the thread that submitted
    // a read has exited by the time that the read has to be continued.
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EFAULT))
}

/// Whether the file system refused the read because it is direct.
pub(crate) fn is_direct_io_refusal(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EFAULT))
}
