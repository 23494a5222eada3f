//! The library and the binary, driven as a host would drive them and judged by the oracle.
#![cfg(feature = "cli")]

mod config;
mod cuda;
mod experts;
mod fallbacks;
mod preflight;
mod queue;
mod rows;
mod spans;
mod support;
