//! The C ABI. It only translates: behaviour lives in the `understage` crate.
//!
//! Doc comments on public items become the header, whose preamble is in cbindgen.toml.

// Types have their C names, and every function's safety contract is the header's preamble.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

// The header lists things in this order, which blank lines keep from being sorted.
mod status;

mod log;

mod cancel;
mod checkpoint;
mod raw;
mod roles;

mod download;

mod opening;
mod plan;

mod engine;
mod request;
mod rows;

mod experts;
mod matrix;
mod waves;

mod completion;
mod gate;
mod stats;

mod pointer;
mod tagged;
mod text;

/// The header promises that these may be shared between threads, or moved to another.
const _: () = {
    const fn is_thread_safe<T: Send + Sync>() {}
    is_thread_safe::<understage::CancelToken>();
    is_thread_safe::<understage::Checkpoint>();
    is_thread_safe::<understage::Engine>();
    is_thread_safe::<understage::Gate>();
    is_thread_safe::<understage::Lease>();
    is_thread_safe::<understage::Waves<'_>>();
};
