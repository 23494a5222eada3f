//! Strings for C that live as long as a handle.

use std::collections::HashSet;
use std::ffi::{CString, c_char};
use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

/// A NUL, which a name from a file may hold, becomes a space.
pub(crate) fn c_string(bytes: &[u8]) -> CString {
    let bytes: Vec<u8> = bytes.iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect();
    CString::new(bytes).unwrap_or_default()
}

/// Holds each distinct string, and each distinct list of them, once. So asking again costs no memory.
#[derive(Default)]
pub(crate) struct Strings {
    texts: Mutex<HashSet<CString>>,
    lists: Mutex<HashSet<Vec<*const c_char>>>,
}

impl Strings {
    pub fn keep(&self, text: impl AsRef<[u8]>) -> *const c_char {
        keep_once(&self.texts, c_string(text.as_ref()), |kept| kept.as_ptr())
    }

    pub fn keep_all(&self, texts: &[String]) -> Vec<*const c_char> {
        texts.iter().map(|text| self.keep(text)).collect()
    }

    /// An array of the texts.
    pub fn keep_list(&self, texts: &[String]) -> *const *const c_char {
        keep_once(&self.lists, self.keep_all(texts), Vec::as_ptr)
    }
}

/// Adds `value` to the set unless an equal one is there, and returns the address of that one's contents.
fn keep_once<T: Clone + Eq + Hash, P>(set: &Mutex<HashSet<T>>, value: T, address: impl FnOnce(&T) -> P) -> P {
    let mut kept = set.lock().unwrap_or_else(PoisonError::into_inner);
    if !kept.contains(&value) {
        kept.insert(value.clone());
    }
    address(kept.get(&value).expect("it was just inserted"))
}
