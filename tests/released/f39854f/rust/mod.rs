//! The Rust API of release f39854f. Tests that need a CUDA driver are ignored unless they are asked for.

mod configs;
mod cuda;
mod model;
mod serving;
mod signatures;
