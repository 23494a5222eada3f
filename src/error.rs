//! The one error type.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

const MAX_MESSAGE_BYTES: usize = 4096;

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. People should read the [`Error`]'s message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The checkpoint is damaged, inconsistent or in a form that is not served.
    Checkpoint,
    /// A setting or pipeline is wrong.
    Config,
    /// The request is wrong. Nothing was written.
    Request,
    /// The engine has no room now. Take a completion or drop a lease, then try again.
    Busy,
    /// The request's token was cancelled.
    Cancelled,
    /// The memory plan is over its budget, or the slots cannot hold the experts asked for.
    Capacity,
    /// A file could not be opened or read.
    Io,
    /// Direct I/O is required, and the file system does not provide it.
    DirectIo,
    /// A row holds a code that has no finite value.
    InvalidRow,
    /// CUDA is missing, or a call to it failed.
    Device,
    /// The engine has shut down or failed.
    Stopped,
}

/// An error whose message names the file, tensor or setting at fault.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    path: Option<Arc<Path>>,
    errno: Option<i32>,
    is_temporary: bool,
    is_unserved_form: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        // Messages quote names from files, which must not steer a terminal or fill a log.
        let mut message = message.to_string().replace(char::is_control, " ");
        if message.len() > MAX_MESSAGE_BYTES {
            let head_end = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
            let tail_start = message.floor_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
            message.replace_range(head_end..tail_start, "...");
        }
        Self {
            kind,
            message: message.into(),
            path: None,
            errno: None,
            is_temporary: kind == ErrorKind::Busy,
            is_unserved_form: false,
        }
    }

    /// A checkpoint's file or folder is damaged, or in a form that is not served.
    pub(crate) fn in_checkpoint(path: &Path, fault: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Checkpoint, format_args!("{}: {fault}", path.display())).at(path)
    }

    /// A system call on a file failed. `action` is what could not be done, such as "open".
    pub(crate) fn cannot(action: &str, path: &Path, cause: &io::Error) -> Self {
        Self::new(ErrorKind::Io, format_args!("cannot {action} {}: {cause}", path.display()))
            .at(path)
            .caused_by(cause)
    }

    /// Records the file that the message is about.
    pub(crate) fn at(mut self, path: &Path) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Records the errno of the failed system call that the message quotes.
    pub(crate) fn caused_by(mut self, cause: &io::Error) -> Self {
        self.errno = cause.raw_os_error();
        self
    }

    /// Takes over the path and the errno of the error that the message quotes.
    pub(crate) fn following(self, cause: &Self) -> Self {
        Self { path: cause.path.clone(), errno: cause.errno, ..self }
    }

    /// Records that the request found no room now, and may find some later.
    pub(crate) fn temporary(mut self) -> Self {
        self.is_temporary = true;
        self
    }

    /// Records that nothing is damaged: one part of a checkpoint is in a form that is not served.
    pub(crate) fn unserved_form(mut self) -> Self {
        self.is_unserved_form = true;
        self
    }

    pub(crate) fn is_unserved_form(&self) -> bool {
        self.is_unserved_form
    }

    /// Whether the same request can succeed once leases have been dropped or completions taken. That holds for
    /// [`ErrorKind::Busy`], and for the [`ErrorKind::Capacity`] of an acquire whose slots others are holding. An
    /// acquire with any other `Capacity` can never fit.
    pub fn is_temporary(&self) -> bool {
        self.is_temporary
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The errno of the system call that failed, if one did.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.errno
    }

    /// The file or folder at fault, if there is one, with links left unresolved.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// What a caught panic said.
pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Builds an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] of the named kind unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};
