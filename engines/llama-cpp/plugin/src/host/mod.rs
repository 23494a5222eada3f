//! The llama.cpp that the plug-in has been loaded into. All that we assume of it is in this module, and is listed in
//! docs/architecture.md.

pub mod buffers;
mod cpu;
pub mod devices;
pub mod dot;
mod functions;
pub mod gpu;
mod layout;
pub mod llama;
pub mod options;
mod program;
pub mod sample;
mod symbols;
mod tensor;

use std::ffi::{c_int, c_void};

pub use cpu::{AbortCallback, Cpu};
pub use functions::{find, ggml};
pub use layout::{Object, layout, probe};
pub use program::{Program, operations};
pub use symbols::{Linkage, linkage};
pub use tensor::{Address, Node, Op, Quantisation, Tensor};

/// A pointer to one of ggml's objects.
pub type Handle = *mut c_void;

/// Values of `ggml_status`.
pub const SUCCESS: c_int = 0;
pub const FAILED: c_int = -1;
pub const ABORTED: c_int = 1;

/// What a refusal recommends.
pub const WORKING_BUILD: &str = "conda-forge's llama.cpp 9222, or llama-cpp-python 0.3.38";

/// A function as a word of one of ggml's tables.
macro_rules! word {
    ($function:expr) => {
        $function as *const () as usize
    };
}
pub(crate) use word;
