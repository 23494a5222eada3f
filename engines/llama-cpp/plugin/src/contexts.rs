//! Makes a context for a served model: one that the memory can hold when it is full, or none.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, anyhow, bail};
use bytesize::{ByteSize, MIB};
use understage::ErrorKind;

use crate::defaults::{self, Sizing};
use crate::gpu::Demand;
use crate::host::gpu::Gpu;
use crate::host::llama::{ContextSizes, free_context};
use crate::host::options::{CONTEXT, NO_OFFLOAD, Options, PROMPT_CACHE, Program};
use crate::host::{Handle, buffers};
use crate::models::{self, ModelId};
use crate::{backend, engines, lock, messages};

/// The file and the bytes of the last context that was admitted. A server that wakes holds a little more than it did
/// at its start, and must not be refused for that.
static ADMITTED: Mutex<(PathBuf, u64)> = Mutex::new((PathBuf::new(), 0));
/// The context that was chosen for the program's first model. A draft model needs no larger one.
static CHOSEN: Mutex<u32> = Mutex::new(0);

/// `make` calls llama.cpp, and gives null if that fails.
pub fn new(
    id: ModelId,
    options: &Options,
    given: ContextSizes,
    make: impl Fn(ContextSizes) -> Result<Handle>,
) -> Result<Handle> {
    let (outline, settings, loaded, has_experts) = models::with(id, |model| {
        (model.outline.clone(), model.settings.clone(), model.loaded, model.expert_bytes() > 0)
    })?;
    let unread = if engines::is_open(id) { 0 } else { loaded.mapped_dense_bytes };
    let sizing = Sizing { shape: &outline.context, options, room: defaults::room(&settings, unread) };
    let name = outline.name();
    // llama.cpp has fitted its batch to the GPU.
    let attempts = attempts(&sizing, given, loaded.uses_gpu, has_experts && !loaded.uses_gpu);
    let prompt_cache = match options.number(&PROMPT_CACHE) {
        _ if settings.config.memory.total.is_none() || !options.has(&PROMPT_CACHE) => 0,
        Some(mib) => mib.saturating_mul(MIB),
        None => {
            bail!("{PROMPT_CACHE} has no limit, so the figure could not be held; give it a number of MiB")
        }
    };

    for (index, &sizes) in attempts.iter().enumerate() {
        let is_last = index + 1 == attempts.len();
        let backends = backend::count();
        let ((context, tally), gpu) = Gpu::first_asked(|| buffers::tally(|| make(sizes)));
        let context = context?;
        if context.is_null() {
            continue;
        }
        models::with(id, |model| model.gpu_for_batches = gpu.filter(|_| !options.is_on(&NO_OFFLOAD)))?;
        let tokens = if sizes.context == 0 { outline.context.trained_tokens } else { sizes.context.into() };
        // Most of a working buffer is room for logits that are never written.
        let working = sizing.working_bytes(u64::from(sizes.pass).min(tokens), tokens);
        let bytes = tally.cleared + working.min(tally.allocated.saturating_sub(tally.cleared));
        let is_waking =
            options.program == Program::Conversation && backends == 0 && was_admitted(name, bytes);
        let outcome = if backend::count() > backends {
            admit(id, if is_waking { 0 } else { bytes }, prompt_cache)
        } else {
            Err(anyhow!("this llama.cpp left the plug-in out of its context"))
        };
        let Err(error) = outcome else {
            *lock(&ADMITTED) = (name.into(), bytes);
            if backends == 0 {
                *lock(&CHOSEN) = sizes.context;
            }
            let host_room = sizing.room.0.saturating_sub(bytes).saturating_sub(prompt_cache);
            engines::add_context(id, Demand { pass: u64::from(sizes.pass).min(tokens) as usize, host_room });
            announce(given, sizes);
            return Ok(context);
        };
        // SAFETY: nothing else has been given the context.
        unsafe { free_context(context) }?;
        if is_last || !is_too_little(&error) {
            return Err(error);
        }
    }
    // llama.cpp has said why.
    Ok(std::ptr::null_mut())
}

/// The sizes to try, in order.
fn attempts(
    sizing: &Sizing<'_>,
    given: ContextSizes,
    uses_gpu: bool,
    wants_large_pass: bool,
) -> Vec<ContextSizes> {
    let options = sizing.options;
    let is_open = !options.has(&CONTEXT) && (options.program == Program::Conversation || given.context == 0);
    let mut contexts = vec![given.context];
    if is_open && backend::count() > 0 {
        contexts[0] =
            [given.context, *lock(&CHOSEN)].into_iter().filter(|&tokens| tokens > 0).min().unwrap_or(0);
    } else if is_open {
        // With a GPU, or in another program, llama.cpp's choice stands unless it does not fit.
        let stands = uses_gpu || options.program != Program::Conversation;
        contexts.retain(|_| stands);
        let is_smaller = |&tokens: &u32| !stands || given.context == 0 || tokens < given.context;
        contexts.extend(sizing.contexts().into_iter().map(|tokens| tokens as u32).filter(is_smaller));
    }
    let plain = contexts.into_iter().map(|context| ContextSizes { context, ..given });
    let mut all: Vec<_> = plain
        .flat_map(|plain| [if wants_large_pass { sizing.with_large_pass(plain) } else { plain }, plain])
        .collect();
    all.dedup();
    all
}

fn was_admitted(name: &Path, bytes: u64) -> bool {
    let (admitted_name, admitted_bytes) = &*lock(&ADMITTED);
    admitted_name == name && bytes <= *admitted_bytes
}

fn is_too_little(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &understage::Error| error.kind() == ErrorKind::Capacity)
}

/// Opens the model's engine, if the figure has room for `bytes` and the cache of prompts that the user asked for.
fn admit(id: ModelId, bytes: u64, prompt_cache: u64) -> Result<()> {
    engines::open(id, bytes.saturating_add(prompt_cache)).map_err(|error| match prompt_cache {
        1.. if is_too_little(&error) => {
            error.context(format!("{PROMPT_CACHE} takes {}", ByteSize(prompt_cache)))
        }
        _ => error,
    })
}

fn announce(given: ContextSizes, chosen: ContextSizes) {
    let context = (chosen.context != given.context)
        .then(|| format!("the context has {} tokens, unless you give -c", chosen.context));
    let pass = (chosen.pass != given.pass)
        .then(|| format!("a prompt reads the experts once for {} tokens, unless you give -ub", chosen.pass));
    if context.is_some() || pass.is_some() {
        messages::say(context.into_iter().chain(pass).collect::<Vec<_>>().join("; "));
    }
}
