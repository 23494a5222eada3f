//! How failures, and panics, reach C.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use understage::{Error, ErrorKind, Rejected};
use understage_status::*;

use crate::text::c_string;

/// How a call ended. A number keeps its meaning for good, and later releases may add more.
#[repr(u32)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum understage_status {
    UNDERSTAGE_OK = 0,
    /// A null or misaligned pointer, a bad `struct_size`, or a number that names nothing.
    UNDERSTAGE_ERROR_ARGUMENT = 1,
    /// The checkpoint is damaged, inconsistent or in a form that is not served.
    UNDERSTAGE_ERROR_CHECKPOINT = 2,
    /// A setting or pipeline is wrong.
    UNDERSTAGE_ERROR_CONFIG = 3,
    /// The request is wrong. No row was written.
    UNDERSTAGE_ERROR_REQUEST = 4,
    /// The engine has no room now. Take a completion or free a lease, then try again.
    UNDERSTAGE_ERROR_BUSY = 5,
    /// The request was cancelled.
    UNDERSTAGE_ERROR_CANCELLED = 6,
    /// The memory plan is over its budget, or the slots cannot hold the experts asked for.
    UNDERSTAGE_ERROR_CAPACITY = 7,
    /// A file could not be opened or read.
    UNDERSTAGE_ERROR_IO = 8,
    /// Direct I/O is required, and the file system does not provide it.
    UNDERSTAGE_ERROR_DIRECT_IO = 9,
    /// A row holds a code that has no finite value.
    UNDERSTAGE_ERROR_INVALID_ROW = 10,
    /// CUDA is missing, or a call to it failed.
    UNDERSTAGE_ERROR_DEVICE = 11,
    /// The engine has shut down or failed.
    UNDERSTAGE_ERROR_STOPPED = 12,
    /// A wait ended without a completion. The request goes on, and still owns its destination.
    UNDERSTAGE_ERROR_NOT_READY = 13,
    /// A bug in this library. Free the handles that the call was given.
    UNDERSTAGE_ERROR_INTERNAL = 14,
    /// The ticket's completion has been taken already, or the engine never gave that ticket.
    UNDERSTAGE_ERROR_UNKNOWN_TICKET = 15,
}

#[derive(Debug)]
pub(crate) struct Failure {
    status: understage_status,
    message: CString,
    errno: Option<c_int>,
    path: Option<CString>,
    is_temporary: bool,
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(status: understage_status, message: impl Display) -> Self {
        Self {
            status,
            message: c_string(message.to_string().as_bytes()),
            errno: None,
            path: None,
            is_temporary: false,
        }
    }

    pub fn argument(message: impl Display) -> Self {
        Self::new(UNDERSTAGE_ERROR_ARGUMENT, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Checkpoint => UNDERSTAGE_ERROR_CHECKPOINT,
            ErrorKind::Config => UNDERSTAGE_ERROR_CONFIG,
            ErrorKind::Request => UNDERSTAGE_ERROR_REQUEST,
            ErrorKind::Busy => UNDERSTAGE_ERROR_BUSY,
            ErrorKind::Cancelled => UNDERSTAGE_ERROR_CANCELLED,
            ErrorKind::Capacity => UNDERSTAGE_ERROR_CAPACITY,
            ErrorKind::Io => UNDERSTAGE_ERROR_IO,
            ErrorKind::DirectIo => UNDERSTAGE_ERROR_DIRECT_IO,
            ErrorKind::InvalidRow => UNDERSTAGE_ERROR_INVALID_ROW,
            ErrorKind::Device => UNDERSTAGE_ERROR_DEVICE,
            ErrorKind::Stopped => UNDERSTAGE_ERROR_STOPPED,
            _ => UNDERSTAGE_ERROR_INTERNAL,
        };
        let path = error.path().map(|path| c_string(path.as_os_str().as_bytes()));
        Self {
            errno: error.raw_os_error(),
            path,
            is_temporary: error.is_temporary(),
            ..Self::new(status, error)
        }
    }
}

impl From<Rejected> for Failure {
    fn from(rejected: Rejected) -> Self {
        rejected.error.into()
    }
}

/// Returns `UNDERSTAGE_ERROR_ARGUMENT` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::status::Failure::argument(format_args!($($message)+)));
        }
    };
}

pub(crate) use require;

thread_local! {
    static LAST_FAILURE: RefCell<Failure> = RefCell::new(Failure::new(UNDERSTAGE_OK, ""));
}

/// Runs the body of an entry point.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> understage_status {
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return UNDERSTAGE_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Failure::new(UNDERSTAGE_ERROR_INTERNAL, format_args!("understage panicked: {text}"))
        }
    };
    let status = failure.status;
    // The variable is gone if the call comes from an exit handler.
    let _ = LAST_FAILURE.try_with(|last| last.replace(failure));
    status
}

/// The message of this thread's last failed call, or "". It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn understage_last_error() -> *const c_char {
    let last = LAST_FAILURE.try_with(|last| last.borrow().message.as_ptr());
    last.unwrap_or(c"no message is kept while a thread exits".as_ptr())
}

/// The errno of the system call behind this thread's last failed call, or 0 if there was none.
#[unsafe(no_mangle)]
pub extern "C" fn understage_last_error_errno() -> c_int {
    LAST_FAILURE.try_with(|last| last.borrow().errno).ok().flatten().unwrap_or(0)
}

/// The file or folder that this thread's last failed call was about, or NULL. It lasts as long as the message.
#[unsafe(no_mangle)]
pub extern "C" fn understage_last_error_path() -> *const c_char {
    let path = LAST_FAILURE.try_with(|last| last.borrow().path.as_ref().map(|path| path.as_ptr()));
    path.ok().flatten().unwrap_or(std::ptr::null())
}

/// 1 if this thread's last failed call can succeed once leases have been freed or completions taken. That tells
/// an acquire whose slots others are holding from one that can never fit: both give UNDERSTAGE_ERROR_CAPACITY.
#[unsafe(no_mangle)]
pub extern "C" fn understage_last_error_is_temporary() -> c_int {
    LAST_FAILURE.try_with(|last| last.borrow().is_temporary).unwrap_or(false).into()
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn understage_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        let id = 7;
        assert_eq!(guard(|| panic!("slot {id}\0 is lost")), UNDERSTAGE_ERROR_INTERNAL);
        let message = LAST_FAILURE.with_borrow(|last| last.message.clone());
        assert_eq!(message.to_str(), Ok("understage panicked: slot 7  is lost"));
    }
}
