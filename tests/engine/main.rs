//! The library and the binary, driven as a host would drive them and judged by the oracle.

mod cache;
mod config;
mod cuda;
mod expert_store;
mod experts;
mod fallbacks;
mod faults;
mod pinned;
mod preflight;
mod queue;
mod rows;
mod soak;
mod spans;
mod support;
