//! What `understage.llama_cpp` calls, beside the hooks.

use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use understage::unstable::speeds::LEAST_WANTED_PASS;

use crate::defaults::{self, Sizing};
use crate::host::gpu::Gpu;
use crate::host::options::{CONTEXT, DEFAULT_PASS, Options, Program};
use crate::settings::{self, Settings};
use crate::{guard, hooks, report, self_test};

/// # Safety
///
/// It is a C string that outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> &'a OsStr {
    // SAFETY: the caller's promise.
    OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

/// Replaces the settings. An empty text is a setting that is left out. It returns false if they are refused, and the
/// report then says why.
///
/// # Safety
///
/// The texts are C strings, and `mirrors` points to `mirror_count` more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_ggml_configure(
    memory: *const c_char,
    prefer_resident: *const c_char,
    config_path: *const c_char,
    config_text: *const c_char,
    mirrors: *const *const c_char,
    mirror_count: usize,
    always: bool,
) -> bool {
    // SAFETY: the caller's promise.
    let given = [memory, prefer_resident, config_path, config_text].map(|pointer| unsafe { text(pointer) });
    // SAFETY: the same.
    let mirror = (0..mirror_count).map(|index| unsafe { text(*mirrors.add(index)) }.into()).collect();
    // This also makes the next load a new question.
    settings::set_options_of_thread(Options::of_arguments(Program::Other, &[]));
    guard(|| Settings::adopt(given, mirror, always)).inspect_err(report::note_refusal).is_ok()
}

/// Says how the models that this thread loads will be run, in llama.cpp's flags with spaces between them.
///
/// # Safety
///
/// It is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_ggml_expect(flags: *const c_char) {
    // SAFETY: the caller's promise.
    let flags: Vec<OsString> =
        unsafe { text(flags) }.to_string_lossy().split_whitespace().map(Into::into).collect();
    settings::set_options_of_thread(Options::of_arguments(Program::Other, &flags));
}

/// 0 if this model would be left to llama.cpp. Otherwise, how many tokens of a prompt to compute at once.
///
/// # Safety
///
/// It is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_ggml_plan(path: *const c_char) -> u32 {
    // SAFETY: the caller's promise.
    let path = Path::new(unsafe { text(path) });
    let options = settings::options();
    let pass = || {
        let Some((outline, placement)) = hooks::plan(&[path], &options)?.filter(|(_, own)| own.takes.any())
        else {
            return Ok(0);
        };
        let room = defaults::room(&placement.settings, placement.sizes.dense);
        let sizing = Sizing { shape: &outline.context, options: &options, room };
        let context =
            options.number(&CONTEXT).filter(|&tokens| tokens > 0).unwrap_or(outline.context.trained_tokens);
        // If the GPU has no room for this pass, the context gets a smaller one.
        let wanted = || match self_test::pass() {
            Ok(()) => {
                defaults::wanted_pass(&outline, Gpu::first().filter(|_| !placement.settings.is_cpu_only()))
            }
            Err(_) => LEAST_WANTED_PASS,
        };
        Ok(if placement.takes.experts { sizing.pass(context, wanted) } else { DEFAULT_PASS })
    };
    guard(pass).unwrap_or(0)
}

/// Gives the [`report`] to a function, as JSON, and then forgets its refusal.
#[unsafe(no_mangle)]
pub extern "C" fn understage_ggml_report(receive: extern "C" fn(*const c_char)) {
    receive(CString::new(report::take_json()).unwrap_or_default().as_ptr());
}
