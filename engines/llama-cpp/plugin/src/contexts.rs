//! Makes a context for a served model: one that the memory can hold when it is full, or none.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, anyhow, bail};
use bytesize::{ByteSize, MIB};
use understage::ErrorKind;
use understage::unstable::{Room, gpu_memory};

use crate::defaults::{self, Sizing};
use crate::gpu::Demand;
use crate::host::gpu::Gpu;
use crate::host::llama::{ContextSizes, free_context};
use crate::host::options::{BATCH, CONTEXT, DEFAULT_PASS, NO_OFFLOAD, Options, PASS, PROMPT_CACHE, Program};
use crate::host::{Handle, buffers, devices};
use crate::models::{self, ModelId};
use crate::{backend, engines, lock, messages, prefer};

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
    let gpu_free = loaded.uses_gpu.then(|| devices::free_gpu_memory().iter().map(|&(free, _)| free).sum());
    let gpu = models::with(id, |model| model.gpu_for_batches)?
        .filter(|_| !settings.is_cpu_only() && !options.is_on(&NO_OFFLOAD));
    let wanted_pass = LazyCell::new(|| defaults::wanted_pass(&outline, gpu));
    let mut attempts = Vec::new();
    for context in contexts(&sizing, given.context, gpu_free) {
        let tokens = if context == 0 { outline.context.trained_tokens } else { context.into() };
        let largest = || if has_experts { sizing.pass(tokens, || *wanted_pass) } else { 0 };
        let mut passes = passes(options, ContextSizes { context, ..given }, largest);
        let least = passes.pop();
        let needed =
            |pass: u32| sizing.cache_bytes(tokens).saturating_add(sizing.working_bytes(pass.into(), tokens));
        passes.retain(|sizes| gpu_free.is_none_or(|free| gpu_memory::has_room(free, needed(sizes.pass))));
        attempts.extend(passes.into_iter().chain(least));
    }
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
        // A larger pass must leave the GPU room for the experts' part of it.
        let for_experts = outline.context.working_bytes(sizes.pass.into(), 0);
        let is_last_pass = attempts.get(index + 1).is_none_or(|next| next.context != sizes.context);
        if !is_last_pass && gpu.is_some_and(|gpu| !gpu_memory::has_room(gpu.free_bytes(), for_experts)) {
            // SAFETY: nothing else has been given the context.
            unsafe { free_context(context) }?;
            continue;
        }
        let outcome = if backend::count() > backends {
            prefer::check_routers(id)
                .and_then(|()| admit(id, if is_waking { 0 } else { bytes }, prompt_cache))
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

/// The contexts to try, in order. `gpu_free` is given if their cache is on the GPUs.
fn contexts(sizing: &Sizing<'_>, given: u32, gpu_free: Option<u64>) -> Vec<u32> {
    let is_conversation = sizing.options.program == Program::Conversation;
    if sizing.options.has(&CONTEXT) || !is_conversation && given != 0 {
        return vec![given];
    }
    if backend::count() > 0 {
        return vec![[given, *lock(&CHOSEN)].into_iter().filter(|&tokens| tokens > 0).min().unwrap_or(0)];
    }
    let room = gpu_free.map_or(sizing.room, |free| Room(gpu_memory::beside_margin(free)));
    let mut all: Vec<u32> = sizing.contexts(room).into_iter().map(|tokens| tokens as u32).collect();
    if !is_conversation {
        // llama.cpp's choice stands unless it does not fit.
        all.insert(0, given);
    } else if gpu_free.is_some() && (all[0]..=defaults::WANTED_CONTEXT as u32).contains(&given) {
        // `--fit` has found room for it.
        all.insert(0, given);
        all.dedup();
    }
    all
}

/// The passes to try with one context, from the `largest` that the host has room for to the program's own.
fn passes(options: &Options, given: ContextSizes, largest: impl FnOnce() -> u32) -> Vec<ContextSizes> {
    let (largest, least) = match options.program {
        Program::Conversation | Program::Bench if !options.has(&PASS) && given.pass == DEFAULT_PASS => {
            (if options.has(&BATCH) { largest().min(given.batch) } else { largest() }, given.pass)
        }
        // Python has been told a pass beforehand, in place of the one that its options name.
        Program::Other => {
            (given.pass, options.number(&PASS).map_or(given.pass, |pass| given.pass.min(pass as u32)))
        }
        // The other programs print numbers that depend on it, if only in their last digits.
        _ => (given.pass, given.pass),
    };
    let halvings = std::iter::successors(Some(largest), |pass| Some(pass / 2 / DEFAULT_PASS * DEFAULT_PASS));
    let larger = halvings.take_while(|&pass| pass > least);
    let larger = larger.map(|pass| ContextSizes { batch: given.batch.max(pass), pass, ..given });
    larger.chain([ContextSizes { pass: least, ..given }]).collect()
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
