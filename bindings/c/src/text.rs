//! Strings for C that live as long as a handle.

use std::collections::HashSet;
use std::ffi::{CString, c_char};
use std::sync::{Mutex, PoisonError};

/// A NUL, which a name from a file may hold, becomes a space.
pub(crate) fn c_string(bytes: &[u8]) -> CString {
    let bytes: Vec<u8> = bytes.iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect();
    CString::new(bytes).unwrap_or_default()
}

/// Holds each distinct string once, so that asking again costs no memory.
#[derive(Default)]
pub(crate) struct Strings(Mutex<HashSet<CString>>);

impl Strings {
    pub fn keep(&self, text: impl AsRef<[u8]>) -> *const c_char {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let text = c_string(text.as_ref());
        if !kept.contains(&text) {
            kept.insert(text.clone());
        }
        kept.get(&text).expect("it was just inserted").as_ptr()
    }

    pub fn keep_all(&self, texts: &[String]) -> Vec<*const c_char> {
        texts.iter().map(|text| self.keep(text)).collect()
    }
}
