//! Support code for the `understage` command and the tests. Nothing in the core imports it.

#[cfg(feature = "cli")]
pub mod lab;
pub(crate) mod oracle;
#[cfg(feature = "cli")]
pub mod selftest;
pub mod synth;

pub use oracle::Oracle;

/// Reading the text files that the command takes.
pub mod text {
    pub use crate::text::{decode, read, read_bounded};
}
