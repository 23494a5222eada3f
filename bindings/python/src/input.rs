//! Small arguments: indices, names of choices and timeouts.

use std::time::Duration;

use pyo3::prelude::*;
use understage::Priority;

use crate::Object;
use crate::array::RowType;
use crate::error::{refusal, require};
use crate::integers::Argument;

/// A choice among `count` tables or heads.
pub fn indices(
    object: Option<&Object<'_>>,
    name: &'static str,
    count: usize,
) -> PyResult<Option<Vec<usize>>> {
    object.map(|object| Argument::new(object, name)?.at_most(count)?.read_list()).transpose()
}

pub fn row_type(name: &str) -> PyResult<RowType> {
    match name {
        "f32" => Ok(RowType::F32),
        "bf16" => Ok(RowType::BF16),
        "raw" => Ok(RowType::RAW),
        _ => Err(refusal!("unknown dtype {name:?}, expected \"f32\", \"bf16\" or \"raw\"")),
    }
}

pub fn priority(name: Option<&str>) -> PyResult<Option<Priority>> {
    match name {
        None => Ok(None),
        Some("decode") => Ok(Some(Priority::Decode)),
        Some("prefill") => Ok(Some(Priority::Prefill)),
        Some(name) => Err(refusal!("unknown priority {name:?}, expected \"decode\" or \"prefill\"")),
    }
}

pub fn timeout(seconds: f64) -> PyResult<Duration> {
    require!((0.0..).contains(&seconds), "timeout is {seconds}, expected 0 or more seconds");
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Applies a builder's method if there is a value for it.
pub fn with<R, T>(request: R, value: Option<T>, set: impl FnOnce(R, T) -> R) -> R {
    match value {
        Some(value) => set(request, value),
        None => request,
    }
}

/// Applies a builder's method if `is_set`.
pub fn when<R>(request: R, is_set: bool, set: impl FnOnce(R) -> R) -> R {
    if is_set { set(request) } else { request }
}
