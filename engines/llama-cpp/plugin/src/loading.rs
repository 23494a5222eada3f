//! Follows llama.cpp while it loads a model of which something may be served.
//!
//! A load runs on one thread. It offers each weight to the devices, maps the files unless it was told not to, and then
//! allocates a buffer for the weights that each device took, and fills them. Ours is never filled: each tensor gets an
//! address in our own mapping of its file, and a name that the loader does not know until it has finished.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytesize::{ByteSize, MIB};
use understage::unstable::GgufOutline;
use understage::unstable::sys::mapped_files::{FileMapping, leads_to};
use understage::unstable::sys::process::resident_bytes;

use crate::host::devices::Rival;
use crate::host::{Handle, Node, Op, Tensor};
use crate::messages;
use crate::models::{self, Model, ModelId, Name};
use crate::placement::{Kinds, Placement};

struct Load {
    outline: Arc<GgufOutline>,
    placement: Placement,
    earlier_mappings: Vec<FileMapping>,
    earlier_bytes: u64,
    /// Whether the loader has asked what kind of device ours is.
    knows_our_kind: bool,
    taken: Kinds<u64>,
    /// On GPUs that have memory of their own.
    gpu_bytes: u64,
    uses_gpu: bool,
    /// What is served. It is decided when the offers have ended.
    verdict: Option<Kinds<bool>>,
    /// Whether any real buffer has been asked for. llama.cpp's rehearsals for `--fit` ask for none.
    is_real: bool,
    is_mapped: bool,
    wanted_to_lock: bool,
    model: Option<ModelId>,
    hidden: Vec<*mut Tensor>,
    failure: Option<anyhow::Error>,
}

thread_local! {
    static LOAD: RefCell<Option<Load>> = const { RefCell::new(None) };
}

fn with_load<T>(work: impl FnOnce(&mut Load) -> T) -> Option<T> {
    // The thread may be ending, or be in here already.
    LOAD.try_with(|load| load.try_borrow_mut().ok()?.as_mut().map(work)).ok()?
}

impl Load {
    fn verdict(&mut self) -> Kinds<bool> {
        *self.verdict.get_or_insert_with(|| self.placement.verdict(self.taken, self.gpu_bytes))
    }

    fn wants(&mut self, op: Op, weight: Node<'_>) -> Option<Name> {
        let name = Name::parse(weight.name()).filter(|name| self.placement.settings.serves(name.layer()))?;
        let is_its_use = op == if matches!(name, Name::Table) { Op::GetRows } else { Op::ExpertProduct };
        (is_its_use && *self.placement.takes.of(&name)).then_some(name)
    }

    fn new_mappings(&self) -> Vec<FileMapping> {
        let mut all = FileMapping::all();
        all.retain(|mapping| !self.earlier_mappings.contains(mapping));
        all
    }
}

pub fn begin(outline: Arc<GgufOutline>, placement: Placement) {
    // The self-test offers nothing.
    let verdict = (placement.sizes.servable == Kinds::default()).then_some(placement.takes);
    LOAD.set(Some(Load {
        outline,
        placement,
        earlier_mappings: FileMapping::all(),
        earlier_bytes: resident_bytes().unwrap_or(0),
        knows_our_kind: false,
        taken: Kinds::default(),
        gpu_bytes: 0,
        uses_gpu: false,
        verdict,
        is_real: false,
        is_mapped: false,
        wanted_to_lock: false,
        model: None,
        hidden: Vec::new(),
        failure: None,
    }));
}

pub fn note_question_of_kind() {
    with_load(|load| load.knows_our_kind = true);
}

/// `--split-mode tensor` takes every device with a buffer type of its own for a GPU, without asking its kind.
pub fn may_be_taken_for_gpu() -> bool {
    with_load(|load| !load.knows_our_kind).unwrap_or(false)
}

/// The weight that the loader is offering, if `node` is its sample use of one. That weight has an empty buffer.
pub fn offered_weight(node: Node<'_>) -> Option<Node<'_>> {
    node.all_sources()
        .find(|source| source.buffer().is_some_and(|(_, bytes)| bytes == 0) && !source.is_weight())
}

pub fn takes(op: Op, weight: Node<'_>) -> bool {
    with_load(|load| load.wants(op, weight).map(|name| *load.taken.of(&name) += weight.bytes().len() as u64))
        .is_some_and(|taken| taken.is_some())
}

/// Whether another device may have a weight that it wants.
pub fn leaves(rival: Rival, op: Op, weight: Node<'_>) -> bool {
    let decide = |load: &mut Load| {
        // A GPU is also asked about the pinned host memory that it offers.
        let is_on_gpu = rival != Rival::Accelerator && !weight.is_in_host_buffer();
        if load.wants(op, weight).is_some() && (!is_on_gpu || load.placement.keeps_experts_off_gpu) {
            return false;
        }
        // Their biases and scales stay with them. On the GPU, each would cut the chain, and its experts be read again.
        let experts =
            weight.name().rsplit_once('.').and_then(|(stem, _)| Name::parse(&format!("{stem}.weight")));
        let is_served = |name: Name| name.layer().is_some() && load.placement.settings.serves(name.layer());
        if is_on_gpu && load.placement.keeps_experts_off_gpu && experts.is_some_and(is_served) {
            return false;
        }
        load.uses_gpu |= is_on_gpu;
        if is_on_gpu && rival == Rival::Gpu {
            load.gpu_bytes += weight.bytes().len() as u64;
        }
        true
    };
    with_load(decide).unwrap_or(true)
}

/// Whether the weights that were taken are served: `None` outside a load, and false if they go back to llama.cpp.
pub fn is_serving() -> Option<bool> {
    with_load(|load| load.verdict().any())
}

/// The loader is about to map a file. It says whether anything in it is served.
pub fn note_mapping() -> bool {
    with_load(|load| load.is_mapped = true);
    is_serving() == Some(true)
}

/// The loader wants to lock memory. It says whether that is set aside.
pub fn note_locking() -> bool {
    let is_set_aside = is_serving() == Some(true);
    with_load(|load| load.wanted_to_lock |= is_set_aside);
    is_set_aside
}

pub fn note_real_buffer() {
    with_load(|load| load.is_real = true);
}

/// Keeps the first failure, for [`end`].
pub fn fail(error: anyhow::Error) {
    with_load(|load| load.failure = load.failure.take().or(Some(error)));
}

/// The addresses for a buffer of served weights. The model exists from its first buffer on.
pub fn add_buffer(bytes: usize, make_buffer: impl FnOnce(usize) -> Result<Handle>) -> Result<Handle> {
    let add = |load: &mut Load| {
        // The loader has turned read-ahead off, which would slow down the weights that it repacks or sends to a GPU.
        load.new_mappings().iter().for_each(FileMapping::allow_read_ahead);
        let id = match load.model {
            Some(id) => id,
            None => *load
                .model
                .insert(models::add(Model::new(load.outline.clone(), load.placement.settings.clone())?)),
        };
        models::with(id, |model| model.add_buffer(bytes, make_buffer))?
    };
    with_load(add).context("no model is being loaded")?
}

/// # Safety
///
/// The loader has just placed the tensor in a buffer from [`add_buffer`].
pub unsafe fn add_weight(tensor: *mut Tensor) -> Result<()> {
    let add = |load: &mut Load| {
        let id = load.model.context("a weight has no buffer")?;
        // SAFETY: the caller's promise. No other reference to the tensor outlives its line.
        unsafe {
            if Node::new(tensor).is_view() {
                return Ok(());
            }
            (*tensor).data = models::with(id, |model| model.address_of(Node::new(tensor)))?? as *mut u8;
            let name = Name::parse((*tensor).name()).filter(|name| *load.verdict().of(name));
            if let Some(name) = name {
                // llama.cpp computes a weight that is not added, from the mapping.
                let _ = models::add_weight(id, name, Node::new(tensor)).inspect_err(messages::error);
            }
            (*tensor).toggle_hidden_name();
        }
        load.hidden.push(tensor);
        Ok(())
    };
    with_load(add).context("no model is being loaded")?
}

/// Ends the load, whose result is `handle`. It returns the model if any of it is served.
///
/// # Safety
///
/// The handle is null, or is a model that has not been freed.
pub unsafe fn end(handle: Handle) -> Result<Option<ModelId>> {
    let Some(mut load) = LOAD.take() else { return Ok(None) };
    load.failure.take().map_or(Ok(()), Err)?;
    let Some(id) = load.model.filter(|_| !handle.is_null()) else {
        // Weights that a GPU holds, or that llama.cpp reads lazily, are never offered to us.
        if !handle.is_null() && (load.is_real || load.is_mapped) {
            messages::say_once(&load.placement);
        }
        return Ok(None);
    };
    // SAFETY: the model has these tensors.
    load.hidden.iter().for_each(|&tensor| unsafe { (*tensor).toggle_hidden_name() });
    for (path, file) in load.outline.files() {
        check_same_file(path, file)?;
    }

    let (mappings, held) = (load.new_mappings(), resident_bytes().unwrap_or(0));
    models::with(id, |model| {
        // SAFETY: they have just been listed, and nothing else has the model yet.
        unsafe { model.adopt_mappings(mappings) };
        let now = resident_bytes().unwrap_or(0);
        let served = model.expert_bytes() + model.table_bytes();
        let others = load.placement.sizes.total().saturating_sub(served);
        // A touch of a dense weight may map a little of its neighbours.
        if held.saturating_sub(now) > others + served / 2 + 16 * MIB {
            messages::say(format_args!(
                "warning: this llama.cpp read {} of the served weights while it loaded; they have been released",
                ByteSize(held - now - others)
            ));
        }
        let elsewhere = load.gpu_bytes + now.saturating_sub(load.earlier_bytes);
        model.loaded = models::Loaded {
            handle: handle as usize,
            mapped_dense_bytes: others.saturating_sub(elsewhere),
            uses_gpu: load.uses_gpu,
            was_unmapped: !load.is_mapped,
            wanted_to_lock: load.wanted_to_lock,
        };
    })?;
    Ok(Some(id))
}

/// llama.cpp opened the file by its name, after we had. Its dense weights must not come from another one.
pub fn check_same_file(path: &Path, file: &std::fs::File) -> Result<()> {
    ensure!(leads_to(path, file), "{} was replaced while it was being loaded; load it again", path.display());
    Ok(())
}
