//! What the device and its backends both put in ggml's tables.

use std::ffi::{CStr, c_char};

use crate::ggml::Handle;

pub const NAME: &CStr = c"Understage";

/// A function as a word of a table.
macro_rules! word {
    ($function:expr) => {
        $function as *const () as usize
    };
}
pub(crate) use word;

pub extern "C" fn name(_: Handle) -> *const c_char {
    NAME.as_ptr()
}
