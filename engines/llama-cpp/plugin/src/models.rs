//! The loaded models that have weights in our buffers, and what their graphs have shown about them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use understage::unstable::sys::mapped_files::FileMapping;
use understage::unstable::{GgufExperts, KeptFiles};
use understage::{Checkpoint, RawBank, RawCheckpoint, RawPlane, RawTable};

use crate::ggml::{Node, Op};
use crate::lock;
use crate::look_ahead::Router;

/// Grovemoe's layers have a second set of experts, which is served as a layer with this added to its number.
const CHUNK_LAYERS: u32 = 1 << 16;
/// The limit of `rows.disk_cache_group`.
const MAX_DISK_CACHE_GROUP: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelId(u64);

/// What the name of a weight that we can serve says about it.
pub enum Name {
    Experts(GgufExperts),
    Table,
}

impl Name {
    pub fn parse(name: &str) -> Option<Self> {
        let table = (name == "per_layer_token_embd.weight").then_some(Self::Table);
        table.or_else(|| GgufExperts::named(name).map(Self::Experts))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// `is_last` says that its product ends the layer's experts.
    Experts { layer: u32, plane: usize, is_last: bool },
    /// An index into the model's tables.
    Table(usize),
}

#[derive(Clone, Copy)]
pub struct Served {
    pub model: ModelId,
    pub role: Role,
}

/// A served tensor, which is `count` experts or rows that lie end to end.
struct Weight {
    name: String,
    bytes: Range<usize>,
    count: usize,
}

#[derive(Default)]
struct Layer {
    planes: Vec<Weight>,
    top_k: Option<usize>,
    router: Option<Router>,
}

#[derive(Default)]
pub struct Model {
    buffers: BTreeSet<usize>,
    /// As they were when they were made. The loader then unmaps their unused ends.
    mappings: Vec<FileMapping>,
    /// The files of those mappings.
    pub files: KeptFiles,
    layers: BTreeMap<u32, Layer>,
    tables: Vec<Weight>,
    /// The start and end of each other weight that the CPU reads from the mappings for every token.
    dense: BTreeMap<usize, usize>,
    /// Whether a context has built a graph for it.
    pub is_used: bool,
    /// Whether an engine has opened on it before.
    pub has_been_served: bool,
}

pub struct Models {
    pub all: BTreeMap<ModelId, Model>,
    /// By the address of the weight's data.
    served: BTreeMap<usize, Served>,
}

pub fn models() -> MutexGuard<'static, Models> {
    static MODELS: Mutex<Models> = Mutex::new(Models { all: BTreeMap::new(), served: BTreeMap::new() });
    lock(&MODELS)
}

/// The model exists from its first buffer on.
pub fn add_model() -> ModelId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    ModelId(NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn add_buffer(model: ModelId, buffer: usize, mapping: FileMapping) -> Result<()> {
    let mut models = models();
    let model = models.all.entry(model).or_default();
    model.buffers.insert(buffer);
    if !model.mappings.contains(&mapping) {
        let file = mapping.open().with_context(|| format!("cannot open {}", mapping.path.display()))?;
        model.files.add(&mapping.path, file)?;
        model.mappings.push(mapping);
    }
    Ok(())
}

/// Fails once the model's files have changed. llama.cpp reads its dense weights from the same files, so this holds
/// even for a computation that needs no read of ours.
pub fn check_files(model: ModelId) -> Result<()> {
    Ok(models().all.get(&model).map_or(Ok(()), |model| model.files.check())?)
}

pub fn mapping_of(mappings: &[FileMapping], address: usize) -> Result<&FileMapping> {
    let found = mappings.iter().find(|mapping| mapping.addresses.contains(&address));
    found.context("the model's weights are not mapped from a file")
}

pub fn is_any_loaded() -> bool {
    !models().all.is_empty()
}

pub fn has_buffer(buffer: usize) -> bool {
    models().all.values().any(|model| model.buffers.contains(&buffer))
}

/// A model's buffers are freed together.
pub fn remove_model_of(buffer: usize) {
    let Models { all, served } = &mut *models();
    all.retain(|_, model| !model.buffers.contains(&buffer));
    served.retain(|_, served| all.contains_key(&served.model));
}

pub fn add_weight(buffer: usize, tensor: Node<'_>) -> Result<()> {
    let Models { all, served } = &mut *models();
    let (&id, model) =
        all.iter_mut().find(|(_, model)| model.buffers.contains(&buffer)).context("a buffer has no model")?;
    let weight = |name: &str, dimension: usize| {
        let is_flat = tensor.shape[dimension + 1..].iter().all(|&extent| extent == 1);
        ensure!(is_flat, "{} has the shape {:?}, so llama.cpp reads it itself", tensor.name(), tensor.shape);
        Ok(Weight { name: name.into(), bytes: tensor.bytes(), count: tensor.extent(dimension) })
    };
    let role = match Name::parse(tensor.name()).filter(|_| tensor.owner() == tensor) {
        Some(Name::Experts(GgufExperts { layer, chunk_experts, plane })) => {
            let layer = if chunk_experts { layer + CHUNK_LAYERS } else { layer };
            let weight = weight(plane, 2)?;
            let planes = &mut model.layers.entry(layer).or_default().planes;
            planes.push(weight);
            Role::Experts { layer, plane: planes.len() - 1, is_last: plane == "down" }
        }
        Some(Name::Table) => {
            model.tables.push(weight(tensor.name(), 1)?);
            Role::Table(model.tables.len() - 1)
        }
        None => return Ok(()),
    };
    served.insert(tensor.bytes().start, Served { model: id, role });
    Ok(())
}

/// The weight that the node uses, if we serve that use of it.
pub fn served_by(node: Node<'_>) -> Option<Served> {
    let op = node.op();
    let weight = node.source(0).filter(|_| matches!(op, Op::ExpertProduct | Op::GetRows))?;
    let served = *models().served.get(&(weight.data as usize))?;
    let is_its_use = matches!(served.role, Role::Table(_)) == (op == Op::GetRows);
    (is_its_use && weight.owner() == weight).then_some(served)
}

/// `routing` has the number of ids for each token, and the router that gives them.
pub fn note_use(served: &Served, routing: Option<(usize, Option<Router>)>) {
    let mut models = models();
    let Some(model) = models.all.get_mut(&served.model) else { return };
    model.is_used = true;
    if let (Role::Experts { layer, .. }, Some((ids, router))) = (served.role, routing)
        && let Some(layer) = model.layers.get_mut(&layer)
    {
        // A warm-up has more.
        layer.top_k = Some(ids.min(layer.top_k.unwrap_or(ids)));
        layer.router = layer.router.take().or(router);
    }
}

pub fn note_dense_weights(node: Node<'_>) {
    // A look-up touches only a few rows of its table.
    let skipped = usize::from(node.op() == Op::GetRows);
    for weight in node.all_sources().skip(skipped).filter(|source| source.is_host_weight()) {
        let bytes = weight.owner().bytes();
        let Models { all, served } = &mut *models();
        let is_mapped_by =
            |model: &&mut Model| model.mappings.iter().any(|m| m.addresses.contains(&bytes.start));
        // A later model may have been mapped where an earlier one's unused end was.
        if let Some(model) =
            all.values_mut().rfind(is_mapped_by).filter(|_| !served.contains_key(&bytes.start))
        {
            model.dense.insert(bytes.start, bytes.end);
        }
    }
}

impl Model {
    fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.layers.values().flat_map(|layer| &layer.planes).chain(&self.tables)
    }

    pub fn served_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.weights().map(|weight| weight.bytes.clone())
    }

    pub fn dense_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.dense.iter().map(|(&start, &end)| start..end)
    }

    pub fn expert_bytes(&self) -> u64 {
        self.layers.values().flat_map(|layer| &layer.planes).map(|plane| plane.bytes.len() as u64).sum()
    }

    pub fn table_bytes(&self) -> u64 {
        self.tables.iter().map(|table| table.bytes.len() as u64).sum()
    }

    /// Whether `mapping` is what remains of one of its own.
    pub fn owns(&self, mapping: &FileMapping) -> bool {
        self.mappings.iter().any(|own| own.includes(mapping))
    }

    pub fn routers(&self) -> BTreeMap<u32, Router> {
        self.layers.iter().filter_map(|(&number, layer)| Some((number, layer.router.clone()?))).collect()
    }

    /// How many rows one n-gram has in its table, if it has such a table.
    pub fn ngram_rows(&self) -> Option<usize> {
        let rows = self.files.ngram_rows().filter(|_| !self.tables.is_empty())? as usize;
        (2..=MAX_DISK_CACHE_GROUP).contains(&rows).then_some(rows)
    }

    /// The first of its files, by the name that it was loaded under.
    pub fn name(&self) -> Option<&Path> {
        self.mappings.first().map(|mapping| &*mapping.path)
    }

    /// Describes the served weights by where they lie in their files. So whatever llama.cpp can load is served.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let place = |weight: &Weight| -> Result<_> {
            let mapping = mapping_of(&self.mappings, weight.bytes.start)?;
            Ok((&mapping.path, mapping.offset_of(weight.bytes.start), weight.bytes.len() / weight.count))
        };
        let mut checkpoint = RawCheckpoint::new();
        for table in &self.tables {
            let (path, offset, row_bytes) = place(table)?;
            checkpoint =
                checkpoint.table(RawTable::new(0, row_bytes).extent(path, offset, table.count as u64));
        }
        // A layer that no graph has used yet is taken to be like the others.
        let usual_top_k = self.layers.values().filter_map(|layer| layer.top_k).max().unwrap_or(1);
        for (&number, layer) in &self.layers {
            let top_k = layer.top_k.unwrap_or(usual_top_k).min(layer.planes[0].count);
            let mut bank = RawBank::new(number).top_k(top_k as u32);
            for plane in &layer.planes {
                let (path, offset, bytes) = place(plane)?;
                bank = bank.plane(RawPlane::new(&plane.name, bytes).extent(path, offset, plane.count as u32));
            }
            checkpoint = checkpoint.bank(bank);
        }
        Ok(checkpoint.open_among(&self.files)?)
    }
}
