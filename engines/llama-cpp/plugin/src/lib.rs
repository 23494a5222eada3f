//! A ggml backend that serves a model's routed experts and large tables to an unmodified llama.cpp.
//!
//! The launcher preloads it, so that its [`hooks`] stand in for the functions that load a model and make a context.
//!
//! 1. Before a load, [`placement`] decides whether anything must be served. Only then does the plug-in run its
//!    [`self_test`], and register its [`device`].
//! 2. llama.cpp asks each device which weights it takes. [`loading`] takes the experts and tables, and reads none.
//! 3. When it builds a graph, it asks which nodes we compute. [`claims`] takes those that use our weights.
//! 4. It hands each run of our nodes to a [`backend`]. That gets the bytes from one of the [`engines`], and has
//!    ggml's own code compute on them, a [`layer`] at a time. [`on_cpu`] gives llama.cpp's results, bit for bit.
//!    A [`gpu`] rounds differently.

mod backend;
mod chain;
mod claims;
mod contexts;
mod defaults;
mod device;
mod engines;
mod gpu;
mod hooks;
mod host;
mod layer;
mod loading;
mod look_ahead;
mod measure;
mod messages;
mod models;
mod on_cpu;
mod placement;
mod prefer;
mod progress;
mod python;
mod report;
mod router_form;
mod self_test;
mod settings;
mod start;
mod workspace;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};

/// Turns a panic into an error, because it must not unwind into ggml.
fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("the plug-in panicked")))
}

/// The same, for work whose failure fails no call.
fn guard_and_report<T>(work: impl FnOnce() -> T) {
    if let Err(error) = guard(|| Ok(work())) {
        messages::error(&error);
    }
}

/// A panic fails one call, after which the data must still be usable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
