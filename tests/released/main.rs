//! The Rust programs of each release. See README.md.
//!
//! They are never edited, so these attributes hide them from rustfmt, clippy and rustc's warnings.

#[rustfmt::skip]
#[cfg(not(clippy))]
#[allow(warnings)]
#[path = "f39854f/rust/mod.rs"]
mod f39854f;
