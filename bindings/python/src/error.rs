//! The core's errors as the exceptions of `understage._errors`.

use pyo3::{PyErr, PyResult, import_exception};
use understage::ErrorKind;

import_exception!(understage._errors, Error);
import_exception!(understage._errors, BusyError);
import_exception!(understage._errors, CancelledError);
import_exception!(understage._errors, CapacityError);
import_exception!(understage._errors, CheckpointError);
import_exception!(understage._errors, ConfigError);
import_exception!(understage._errors, DeviceError);
import_exception!(understage._errors, DirectIoError);
import_exception!(understage._errors, InvalidRowError);
import_exception!(understage._errors, ReadError);
import_exception!(understage._errors, RequestError);
import_exception!(understage._errors, StoppedError);

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<understage::Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error.into()))
    }
}

fn exception(error: &understage::Error) -> PyErr {
    let raise: fn(String) -> PyErr = match error.kind() {
        ErrorKind::Busy => BusyError::new_err,
        ErrorKind::Cancelled => CancelledError::new_err,
        ErrorKind::Capacity => CapacityError::new_err,
        ErrorKind::Checkpoint => CheckpointError::new_err,
        ErrorKind::Config => ConfigError::new_err,
        ErrorKind::Device => DeviceError::new_err,
        ErrorKind::DirectIo => DirectIoError::new_err,
        ErrorKind::InvalidRow => InvalidRowError::new_err,
        ErrorKind::Io => ReadError::new_err,
        ErrorKind::Request => RequestError::new_err,
        ErrorKind::Stopped => StoppedError::new_err,
        _ => Error::new_err,
    };
    raise(error.to_string())
}

/// Builds a `RequestError` from a format string.
macro_rules! refusal {
    ($($message:tt)+) => { $crate::error::RequestError::new_err(format!($($message)+)) };
}

/// Raises a `RequestError` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::refusal!($($message)+));
        }
    };
}

pub(crate) use {refusal, require};
