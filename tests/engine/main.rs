//! The library and the binary, driven as an application would drive them and judged by the oracle.

mod cache;
mod config;
mod cuda;
mod embedding;
mod expert_store;
mod experts;
mod fallbacks;
mod faults;
mod pinned;
mod preflight;
mod process;
mod queue;
mod rows;
mod soak;
mod spans;
mod support;
