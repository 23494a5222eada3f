//! The core's errors as the exceptions of `understage._errors`.

use std::path::Path;

use pyo3::exceptions::PyException;
use pyo3::import_exception;
use pyo3::prelude::*;
use understage::{Device, ErrorKind};

macro_rules! classes {
    ($($class:ident),+) => {
        $(import_exception!(understage._errors, $class);)+

        /// The first use of a class takes a lock, which a forked child must not inherit.
        pub fn import_classes(py: Python<'_>) {
            $(py.get_type::<$class>();)+
        }
    };
}

classes! {
    Error, BusyError, CancelledError, CapacityError, CheckpointError, ConfigError, DeviceError, DirectIoError,
    InvalidRowError, ReadError, RequestError, SlotsBusyError, StoppedError
}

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
        ErrorKind::Capacity if error.is_temporary() => |message| {
            SlotsBusyError::new_err(format!("{message}; an array from Lease.planes holds its slot too"))
        },
        ErrorKind::Capacity => CapacityError::new_err,
        ErrorKind::Checkpoint => CheckpointError::new_err,
        ErrorKind::Config => ConfigError::new_err,
        ErrorKind::Device => DeviceError::new_err,
        ErrorKind::DirectIo => DirectIoError::new_err,
        ErrorKind::InvalidRow => InvalidRowError::new_err,
        ErrorKind::Io => ReadError::new_err,
        ErrorKind::Request => RequestError::new_err,
        ErrorKind::Stopped => StoppedError::new_err,
        // The base class says nothing untrue. A test checks that no kind gets here.
        _ => Error::new_err,
    };
    let exception = raise(error.to_string());
    if error.raw_os_error().is_none() && error.path().is_none() {
        return exception;
    }
    let described = Python::attach(|py| {
        let value = exception.value(py);
        value.setattr("errno", error.raw_os_error())?;
        value.setattr("filename", error.path().map(Path::as_os_str))
    });
    described.err().unwrap_or(exception)
}

/// For a kind of device that the core has and this extension has not learnt.
pub fn unknown_device(device: Device) -> PyErr {
    DeviceError::new_err(format!("the Python package cannot use memory on {device}"))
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

/// `None` if an object does not support what was tried. Ctrl-C is still raised.
pub fn unless_refused<T>(py: Python<'_>, outcome: PyResult<T>) -> PyResult<Option<T>> {
    match outcome {
        Err(cause) if cause.is_instance_of::<PyException>(py) => Ok(None),
        outcome => outcome.map(Some),
    }
}
