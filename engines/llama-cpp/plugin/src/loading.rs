//! Follows llama.cpp while it loads a model, and decides which weights to take.
//!
//! A load runs on one thread. It offers each weight to each device, then maps the files, and then makes buffers of
//! the mappings.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use understage::unstable::sys::mapped_files::FileMapping;
use understage::unstable::sys::process::open_files_starting_with;

use crate::ggml::{Node, Op};
use crate::models::{self, ModelId, Name};
use crate::settings::Settings;
use crate::{engines, messages, report};

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Idle,
    /// It has offered nothing that we serve.
    Dense,
    /// Its files have this many bytes, which fit in memory.
    Fits(u64),
    /// We have taken some of its weights.
    Taking,
    Mapping(ModelId),
}

thread_local! {
    static LOAD: Cell<Load> = const { Cell::new(Load::Idle) };
}

/// The weight that the loader is offering, if `node` is its sample use of one. That weight has an empty buffer.
pub fn offered_weight(node: Node<'_>) -> Option<Node<'_>> {
    node.all_sources()
        .find(|source| source.buffer().is_some_and(|(_, bytes)| bytes == 0) && !source.is_weight())
}

pub fn takes(op: Op, weight: Node<'_>) -> bool {
    if matches!(LOAD.get(), Load::Idle | Load::Mapping(_)) {
        LOAD.set(Load::Dense);
    }
    let settings = Settings::current();
    let is_wanted = match Name::parse(weight.name()) {
        Some(Name::Experts(experts)) => op == Op::ExpertProduct && settings.serves_layer(experts.layer),
        Some(Name::Table) => op == Op::GetRows && settings.config.rows.enabled,
        None => false,
    };
    if !is_wanted {
        return false;
    }
    if LOAD.get() != Load::Taking {
        // The loader has all of the model's files open.
        let bytes = open_gguf_bytes();
        // Beside a served model, there is no memory to spare.
        let fits = bytes > 0 && !models::is_any_loaded() && is_better_left(&settings, bytes);
        LOAD.set(if fits { Load::Fits(bytes) } else { Load::Taking });
    }
    LOAD.get() == Load::Taking
}

/// The size of all the GGUF files that are open, or 0 if that cannot be found.
fn open_gguf_bytes() -> u64 {
    let sizes = open_files_starting_with(b"GGUF")
        .filter_map(|(path, file)| Some((path, file.metadata().ok()?.len())));
    sizes.collect::<BTreeMap<_, _>>().values().sum()
}

/// Whether a model that is about to be loaded is better left to llama.cpp.
fn is_better_left(settings: &Settings, model_bytes: u64) -> bool {
    !settings.has_explicit_sizes()
        && engines::footprint(settings, model_bytes, 0)
            .is_ok_and(|own| own.fits(settings.config.memory.total))
}

/// The loader asks this before it maps each file.
pub fn is_mapping_served_model() -> bool {
    match LOAD.get() {
        Load::Idle => {}
        Load::Dense => {
            messages::say(
                "this model has no experts or table to serve on the CPU, so llama.cpp runs it alone",
            );
            end();
        }
        Load::Fits(bytes) => {
            messages::say(format_args!(
                "this model's {} fit in memory, so llama.cpp runs it alone",
                ByteSize(bytes)
            ));
            end();
        }
        Load::Taking => LOAD.set(Load::Mapping(models::add_model())),
        Load::Mapping(_) => return true,
    }
    // The new model is about to take memory, so the slots are sized again when it has.
    engines::close();
    LOAD.get() != Load::Idle
}

pub fn add_buffer(buffer: usize, start: usize) -> Result<()> {
    // `--override-tensor` can send us weights that were never offered.
    let model = if let Load::Mapping(model) = LOAD.get() { model } else { models::add_model() };
    LOAD.set(Load::Mapping(model));
    let mapping = models::mapping_of(&FileMapping::all(), start)?.clone();
    // The loader has turned read-ahead off, which would slow down the weights that it repacks or sends to a GPU.
    mapping.allow_read_ahead();
    models::add_buffer(model, buffer, mapping)
}

pub fn remove_buffer(buffer: usize) {
    if models::has_buffer(buffer) {
        models::remove_model_of(buffer);
        if engines::close() {
            report::summarise();
        }
    }
}

/// A loader that allocates memory for weights that we have taken is about to read them all into it.
pub fn refuse_unmapped_weights() -> Result<()> {
    ensure!(
        LOAD.replace(Load::Idle) != Load::Taking,
        "the model is being loaded without mmap, which reads every expert; leave llama.cpp's load mode at mmap"
    );
    Ok(())
}

pub fn end() {
    LOAD.set(Load::Idle);
}
