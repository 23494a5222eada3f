//! A ggml backend that serves a model's routed experts and large tables to an unmodified llama.cpp.
//!
//! llama.cpp maps the model's files as usual, and never touches the served tensors in that mapping.
//!
//! 1. While it loads a model, it asks each device which weights it takes. [`loading`] takes the experts and tables.
//! 2. When it builds a graph, it asks which nodes we compute. [`claims`] takes those that use our weights.
//! 3. It hands each run of our nodes to a [`backend`]. That gets the bytes from one of the [`engines`], and has
//!    ggml's own CPU code compute on them. So the results are llama.cpp's, bit for bit.

mod backend;
mod chain;
mod claims;
mod device;
mod engines;
mod ggml;
mod loading;
mod look_ahead;
mod messages;
mod models;
mod names;
mod report;
mod settings;
mod workspace;

use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};

use crate::settings::Settings;

/// What `ggml_backend_load` calls. It returns the backend's registry, or null after saying why not.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_init() -> *mut c_void {
    messages::subscribe();
    let registry = guard(|| {
        Settings::adopt_from_environment()?;
        device::registry()
    });
    report::start();
    registry.unwrap_or_else(|error| {
        report::refuse(&error);
        null_mut()
    })
}

/// For `understage.llama_cpp`: names the library that holds ggml, because Python keeps its symbols private.
///
/// # Safety
///
/// It is a handle from `dlopen` that is never closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_ggml_use_library(library: *mut c_void) {
    ggml::LIBRARY.store(library, Ordering::Release);
}

/// For `understage.llama_cpp`: replaces the settings. An empty text is a setting that is left out. It returns
/// false if they are refused, and the report then says why.
///
/// # Safety
///
/// All three are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_ggml_configure(
    memory: *const c_char,
    config_path: *const c_char,
    config_text: *const c_char,
) -> bool {
    // SAFETY: the caller's promise.
    let given = [memory, config_path, config_text].map(|text| unsafe { CStr::from_ptr(text) });
    let outcome = guard(|| Settings::adopt_given(given));
    guard_and_report(engines::close);
    outcome.inspect_err(report::note_refusal).is_ok()
}

/// For `understage.llama_cpp`: gives the [`report`] to a function, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn understage_ggml_report(receive: extern "C" fn(*const c_char)) {
    receive(CString::new(report::to_json()).unwrap_or_default().as_ptr());
}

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
