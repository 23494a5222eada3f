//! The functions that stand in for llama.cpp's own. A model that is not served passes through them untouched.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, ensure};
use understage::unstable::GgufOutline;
use understage::unstable::sys::pages::c_mlock;
use understage::unstable::sys::trial::exit_before_output_ends;

use crate::host::gpu::Gpu;
use crate::host::llama::{LOAD_FILE, LOAD_SPLITS, NEW_CONTEXT, Parameters, free_model};
use crate::host::options::{CHECK_TENSORS, EXPERT_CACHE, Options, Program};
use crate::host::{self, Handle, devices};
use crate::models::{self, ModelId};
use crate::placement::Placement;
use crate::settings::{self, Settings};
use crate::{contexts, device, engines, guard, loading, lock, messages, report, self_test};

/// # Safety
///
/// As for llama.cpp's function.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_model_load_from_file(
    path: *const c_char,
    parameters: Parameters,
) -> Handle {
    // SAFETY: the caller's promise.
    unsafe { load(&[path], || LOAD_FILE.call(|real| real(path, parameters.copied()))) }
}

/// # Safety
///
/// As for llama.cpp's function.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_model_load_from_splits(
    paths: *const *const c_char,
    count: usize,
    parameters: Parameters,
) -> Handle {
    // SAFETY: the caller's promise.
    unsafe {
        let all = if count == 0 { &[] } else { std::slice::from_raw_parts(paths, count) };
        load(all, || LOAD_SPLITS.call(|real| real(paths, count, parameters.copied())))
    }
}

/// # Safety
///
/// As for llama.cpp's function.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_init_from_model(model: Handle, parameters: Parameters) -> Handle {
    let make = |sizes| {
        let mut parameters = parameters.copied();
        // SAFETY: the caller's promise.
        unsafe {
            *parameters.sizes() = sizes;
            NEW_CONTEXT.call(|real| real(model, parameters))
        }
    };
    // SAFETY: the caller's promise.
    let given = unsafe { *parameters.copied().sizes() };
    let context = engines::with_gpus_given_up(|| match models::with_handle(model as usize) {
        Some(id) => guard(|| contexts::new(id, &settings::options(), given, make)),
        None => {
            device::withdraw_if_unused();
            make(given)
        }
    });
    context.unwrap_or_else(|error| {
        report::refuse(&error);
        // Without a context the server can only end. Some versions crash instead, which leaves their router waiting.
        if settings::options().program == Program::Conversation {
            // This closes the engine, which writes what it has queued.
            // SAFETY: nothing uses the model again.
            let _ = unsafe { free_model(model) };
            exit_before_output_ends(1);
        }
        null_mut()
    })
}

/// `--mlock` would read every expert, and keep it.
#[unsafe(no_mangle)]
pub extern "C" fn mlock(start: *const c_void, len: usize) -> c_int {
    if guard(|| Ok(loading::note_locking())).unwrap_or(false) { 0 } else { c_mlock(start, len) }
}

/// Sends a static build's calls to the functions above.
///
/// # Safety
///
/// The program has not begun to run.
pub unsafe fn divert_static_calls() -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        LOAD_FILE.divert_to(llama_model_load_from_file)?;
        LOAD_SPLITS.divert_to(llama_model_load_from_splits)?;
        NEW_CONTEXT.divert_to(llama_init_from_model)
    }
}

/// What would be done with a model, or `None` if its files cannot be read, which llama.cpp will report.
pub fn plan(paths: &[&Path], options: &Options) -> Result<Option<(GgufOutline, Placement)>> {
    let settings = Settings::current()?;
    let outline = match GgufOutline::read(paths) {
        Ok(outline) => outline,
        Err(error) => {
            messages::say_once(format_args!("warning: this model is left to llama.cpp: {error}"));
            return Ok(None);
        }
    };
    let gpus = || if host::find().is_ok() { devices::free_gpu_memory() } else { Vec::new() };
    // Beside a served model, there is no memory to spare.
    let placement = Placement::new(&outline, settings, options, models::is_any_loaded(), gpus);
    Ok(Some((outline, placement)))
}

/// # Safety
///
/// The paths are C strings, and `real` loads the model that they name.
unsafe fn load(paths: &[*const c_char], real: impl FnOnce() -> Result<Handle>) -> Handle {
    // SAFETY: the caller's promise.
    let path =
        |&path: &*const c_char| Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()));
    let paths: Vec<&Path> = paths.iter().filter(|path| !path.is_null()).map(path).collect();
    let options = settings::options();
    let finish = |is_followed| {
        let (model, gpu) = Gpu::first_asked(real);
        let handle = *model.as_ref().unwrap_or(&null_mut());
        // SAFETY: llama.cpp has just returned it.
        let served = guard(|| unsafe { loading::end(handle) });
        let ended = guard(|| {
            served?.map_or(Ok(()), |id| {
                models::with(id, |model| model.gpu_for_batches = gpu)?;
                check_served(id, &paths, &options)
            })
        });
        if is_followed {
            device::end_offer();
        }
        if ended.is_err() && !handle.is_null() {
            // SAFETY: nothing else has been given the model.
            unsafe { free_model(handle) }?;
        }
        ended.and(model)
    };
    let outcome = engines::with_gpus_given_up(|| guard(|| prepare(&paths, &options)).and_then(finish));
    outcome.inspect_err(report::refuse).unwrap_or(null_mut())
}

/// It says whether our device takes part in the load.
fn prepare(paths: &[&Path], options: &Arc<Options>) -> Result<bool> {
    /// The last model that was left alone. A program loads it again for `--fit`, and when it wakes, and holds a little
    /// more by then. That must not change the answer.
    static LEFT: Mutex<(Vec<PathBuf>, Weak<Options>)> = Mutex::new((Vec::new(), Weak::new()));
    report::start();
    let is_repeated =
        matches!(&*lock(&LEFT), (left, its) if left == paths && its.ptr_eq(&Arc::downgrade(options)));
    let planned = if is_repeated && !models::is_any_loaded() { None } else { plan(paths, options)? };
    match planned {
        Some((outline, placement)) if placement.takes.any() => {
            self_test::pass()?;
            device::offer()?;
            loading::begin(Arc::new(outline), placement);
            Ok(true)
        }
        unserved => {
            unserved.inspect(|(_, placement)| messages::say_once(placement));
            *lock(&LEFT) = (paths.iter().map(Into::into).collect(), Arc::downgrade(options));
            device::withdraw_if_unused();
            Ok(false)
        }
    }
}

/// Refuses the options that cannot be met for a served model, and names those that were set aside.
fn check_served(id: ModelId, paths: &[&Path], options: &Options) -> Result<()> {
    let (outline, loaded, has_experts) =
        models::with(id, |model| (model.outline.clone(), model.loaded, model.expert_bytes() > 0))?;
    if let ([path], 1) = (paths, outline.files().count()) {
        outline.files().try_for_each(|(_, file)| loading::check_same_file(path, file))?;
    }
    ensure!(
        !(has_experts && options.is_on(&EXPERT_CACHE)),
        "{EXPERT_CACHE} reads the experts through the page cache, which has no room for them; leave it out"
    );
    let set_aside = [
        (loaded.was_unmapped, "loading without mmap (--no-mmap, --direct-io)"),
        (loaded.wanted_to_lock, "--mlock"),
        (options.is_on(&CHECK_TENSORS), "--check-tensors"),
    ];
    let names: Vec<&str> =
        set_aside.into_iter().filter_map(|(is_given, name)| is_given.then_some(name)).collect();
    if !names.is_empty() {
        messages::say(format_args!(
            "set aside for the served weights, which stay on the disk: {}",
            names.join(", ")
        ));
    }
    Ok(())
}
