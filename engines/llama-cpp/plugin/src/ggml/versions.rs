//! The versions of ggml that the plug-in has been tested with, and how their private structs are laid out.
//!
//! Each of those structs starts with a table of function pointers, so a position here counts pointers. To add a
//! version, see "Adding an engine version" in CONTRIBUTING.md.

use std::ffi::c_int;

use anyhow::{Result, bail};

/// What differs between versions. What they have in common is in `device.rs`, `backend.rs` and `tensor.rs`.
pub struct Layout {
    version: &'static str,
    /// `GGML_BACKEND_API_VERSION`. It does not change with every change of layout.
    pub api_version: c_int,
    /// The size of a buffer type's table, and two positions in it.
    pub buffer_type_functions: usize,
    pub get_alignment: usize,
    pub is_host: usize,
    /// The size of a buffer's table.
    pub buffer_functions: usize,
    /// The size of a backend's table, and a position in it.
    pub backend_functions: usize,
    pub graph_compute: usize,
    /// Whether a device's capabilities end with `mmap_support`.
    pub has_mmap_capability: bool,
}

const TESTED: [Layout; 2] = [
    // llama.cpp 9222
    Layout {
        version: "0.12.0",
        api_version: 2,
        buffer_type_functions: 6,
        get_alignment: 2,
        is_host: 5,
        buffer_functions: 11,
        backend_functions: 16,
        graph_compute: 12,
        has_mmap_capability: false,
    },
    // llama-cpp-python 0.3.38
    Layout {
        version: "1.0.0",
        api_version: 3,
        buffer_type_functions: 8,
        get_alignment: 3,
        is_host: 7,
        buffer_functions: 14,
        backend_functions: 16,
        graph_compute: 12,
        has_mmap_capability: true,
    },
];

impl Layout {
    pub fn of(version: &str) -> Result<&'static Self> {
        let Some(layout) = TESTED.iter().find(|layout| layout.version == version) else {
            let tested = TESTED.map(|layout| layout.version).join(" or ");
            bail!(
                "this program has ggml {version}, expected {tested}, which the plug-in has been tested with"
            );
        };
        Ok(layout)
    }
}
