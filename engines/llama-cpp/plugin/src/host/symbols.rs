//! Where llama.cpp's and ggml's functions are in this process.

use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use understage::unstable::sys::linking::{Executable, Library};

/// Every build has this function, and has its name among its messages.
const MARK: &std::ffi::CStr = c"llama_init_from_model";

/// How the program has llama.cpp.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Linkage {
    /// It has none, or has yet to load it.
    Absent,
    Shared,
    Static,
    /// Static, and without the table of its symbols.
    Stripped,
}

enum Symbols {
    Shared(Library),
    Static(HashMap<String, usize>),
}

static SYMBOLS: OnceLock<Symbols> = OnceLock::new();

pub fn linkage() -> Linkage {
    let mark = MARK.to_string_lossy();
    if SYMBOLS.get().is_none() {
        let symbols = match (Library::with_function(&mark), Executable::own()) {
            (Some(library), _) => Symbols::Shared(library),
            (None, Some(file)) if file.has_string(MARK) && file.has_string(c"GGML_ASSERT(%s) failed") => {
                let functions =
                    file.functions(|name| name.starts_with("ggml_") || name.starts_with("llama_"));
                if !functions.contains_key(&*mark) {
                    return Linkage::Stripped;
                }
                Symbols::Static(functions)
            }
            _ => return Linkage::Absent,
        };
        SYMBOLS.get_or_init(|| symbols);
    }
    if matches!(SYMBOLS.get(), Some(Symbols::Shared(_))) { Linkage::Shared } else { Linkage::Static }
}

pub(super) fn address_of(name: &str) -> Result<usize> {
    linkage();
    let address = SYMBOLS.get().and_then(|symbols| match symbols {
        Symbols::Shared(library) => library.function(name),
        Symbols::Static(functions) => functions.get(name).copied(),
    });
    address.with_context(|| format!("it has no function {name}"))
}

/// # Safety
///
/// `F` is a pointer to a function with that function's signature.
pub(super) unsafe fn function<F>(name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    Ok(unsafe { std::mem::transmute_copy(&address_of(name)?) })
}

/// The same for a function of the CPU backend, which may be a library that llama.cpp has loaded by itself.
///
/// # Safety
///
/// As for [`function`].
pub(super) unsafe fn cpu_function<F>(name: &str) -> Option<F> {
    let address = address_of(name).ok().or_else(|| Library::with_function(name)?.function(name))?;
    // SAFETY: the caller's promise.
    Some(unsafe { std::mem::transmute_copy(&address) })
}
