//! Names, paths and other text from Python. Its length is checked before it is copied.

use std::ops::Deref;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PySlice, PyString};

use crate::Object;

/// No name is as long, and a message quotes no more.
const MAX_QUOTED_CHARACTERS: usize = 200;
/// Far more than the kernel takes.
const MAX_PATH_CHARACTERS: usize = 1 << 16;

/// The name of a choice. One that is too long to be any is cut short.
pub struct Name(pub String);

impl FromPyObject<'_, '_> for Name {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let text = object.cast::<PyString>()?;
        Ok(Self(start_of(text.as_any(), MAX_QUOTED_CHARACTERS)?.extract()?))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// One that is too long to open is cut short, and still too long.
pub fn path(object: &Object<'_>) -> PyResult<PathBuf> {
    let text = object.py().import("os")?.call_method1("fspath", (object,))?;
    start_of(&text, MAX_PATH_CHARACTERS)?.extract()
}

/// The start of an object's `repr`, for a message.
pub fn quoted(object: &Object<'_>) -> String {
    match object.repr().and_then(|text| text.extract::<Name>()) {
        Ok(Name(text)) => text,
        Err(_) => "a value that cannot be shown".to_owned(),
    }
}

fn start_of<'py>(text: &Object<'py>, characters: usize) -> PyResult<Object<'py>> {
    if text.len()? <= characters {
        return Ok(text.clone());
    }
    text.get_item(PySlice::new(text.py(), 0, characters as isize, 1))
}
