//! The targets' bodies, which `cargo test --test input` runs too.

#[path = "../src/bin/understage/input/mod.rs"]
pub mod input;
#[path = "../tests/input/readers.rs"]
pub mod readers;
