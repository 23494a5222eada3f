//! Passes the core's `tracing` events to a callback of the application's.
//!
//! This library has a copy of `tracing` to itself, so its subscriber is not the process's.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::{Once, PoisonError, RwLock};

use tracing::Level;
use understage::unstable::log::Forwarder;

use crate::status::{guard, require, understage_status};
use crate::text::c_string;

/// Something has failed for good, or memory had to be leaked.
pub const UNDERSTAGE_LOG_ERROR: u32 = 1;
/// The engine works, but not as well as it could.
pub const UNDERSTAGE_LOG_WARNING: u32 = 2;
/// What an engine chose for its memory figure.
pub const UNDERSTAGE_LOG_INFO: u32 = 3;

/// `message` is one line of UTF-8 with no line end, and lasts until the callback returns.
pub type understage_log_callback =
    Option<unsafe extern "C" fn(data: *mut c_void, level: u32, message: *const c_char)>;

struct Listener {
    callback: understage_log_callback,
    data: *mut c_void,
}

// SAFETY: the header says that the callback gets `data` on any thread.
unsafe impl Send for Listener {}
// SAFETY: the same, on several at once.
unsafe impl Sync for Listener {}

static LISTENER: RwLock<Listener> = RwLock::new(Listener { callback: None, data: std::ptr::null_mut() });

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Sends the library's log, for all engines, to `callback`. NULL, the default, discards them.
///
/// The callback may run on any thread, ours too, and on several at once. It must return soon, and must not call
/// this library. Once this function has returned, the previous callback is not running and is not called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_set_log_callback(
    callback: understage_log_callback,
    data: *mut c_void,
) -> understage_status {
    static SUBSCRIBE: Once = Once::new();
    guard(|| {
        require!(!IS_IN_CALLBACK.get(), "the log callback cannot be changed from inside it");
        // This fails only if there is a subscriber already, and nothing else sets one.
        SUBSCRIBE.call_once(|| drop(tracing::subscriber::set_global_default(Forwarder(forward))));
        *LISTENER.write().unwrap_or_else(PoisonError::into_inner) = Listener { callback, data };
        Ok(())
    })
}

fn forward(level: Level, message: String) {
    let level = match level {
        Level::ERROR => UNDERSTAGE_LOG_ERROR,
        Level::WARN => UNDERSTAGE_LOG_WARNING,
        _ => UNDERSTAGE_LOG_INFO,
    };
    let message = c_string(message.replace(char::is_control, " ").as_bytes());
    let listener = LISTENER.read().unwrap_or_else(PoisonError::into_inner);
    if let Some(callback) = listener.callback {
        IS_IN_CALLBACK.set(true);
        // SAFETY: the application gave this function and its data, and the lock keeps them from being replaced.
        unsafe { callback(listener.data, level, message.as_ptr()) };
        IS_IN_CALLBACK.set(false);
    }
}
