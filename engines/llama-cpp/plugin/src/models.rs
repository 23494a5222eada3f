//! The loaded models that have weights in our buffers, and what their graphs have shown about them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use understage::unstable::sys::mapped_files::{FileMapping, OwnMapping, uncache};
use understage::unstable::{GgufExperts, GgufOutline, KeptFiles};
use understage::{Checkpoint, RawBank, RawCheckpoint, RawPlane, RawTable};

use crate::host::gpu::Gpu;
use crate::host::{Handle, Node, Op};
use crate::lock;
use crate::look_ahead::Router;
use crate::router_form::Route;
use crate::settings::Settings;

/// Some layers have another set of experts, which is served as a layer with a multiple of this added to its number:
/// Grovemoe's chunk experts, and K2-Horizon's experts for attention's values.
pub const SET_LAYERS: u32 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelId(pub u32);

/// What the name of a weight that we can serve says about it.
pub enum Name {
    /// `plane` is `down` or `value` for the product that ends them.
    Experts {
        layer: u32,
        set: u32,
        plane: &'static str,
    },
    Table,
}

impl Name {
    pub fn parse(name: &str) -> Option<Self> {
        if name == "per_layer_token_embd.weight" {
            return Some(Self::Table);
        }
        if let Some(layer) =
            name.strip_prefix("blk.").and_then(|rest| rest.strip_suffix(".attn_v_exps.weight"))
        {
            return Some(Self::Experts { layer: layer.parse().ok()?, set: 2, plane: "value" });
        }
        let GgufExperts { layer, chunk_experts, plane } = GgufExperts::named(name)?;
        Some(Self::Experts { layer, set: chunk_experts.into(), plane })
    }

    /// The model's number for its layer, unless it is a table.
    pub fn layer(&self) -> Option<u32> {
        match *self {
            Self::Experts { layer, .. } => Some(layer),
            Self::Table => None,
        }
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
    file: usize,
    bytes: Range<u64>,
    count: usize,
}

impl Weight {
    fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

/// Which GPU computes a layer's served experts.
#[derive(Clone, Copy)]
pub struct Home {
    pub gpu: Gpu,
    /// Whether the rest of the layer is there too. If not, only large batches go there.
    pub has_layer: bool,
}

#[derive(Default)]
struct Layer {
    planes: Vec<Weight>,
    top_k: Option<usize>,
    router: Option<Router>,
}

/// How a model's load went.
#[derive(Clone, Copy, Default)]
pub struct Loaded {
    /// llama.cpp's model.
    pub handle: usize,
    /// About how many bytes of its other weights the CPU will read from the files.
    pub mapped_dense_bytes: u64,
    pub uses_gpu: bool,
    pub was_unmapped: bool,
    pub wanted_to_lock: bool,
}

pub struct Model {
    pub outline: Arc<GgufOutline>,
    pub settings: Arc<Settings>,
    pub files: KeptFiles,
    pub loaded: Loaded,
    /// Whether an engine has opened on it before.
    pub has_been_served: bool,
    /// Where llama.cpp would send the large batches of layers that are on the CPU.
    pub gpu_for_batches: Option<Gpu>,
    /// By layer. It is empty unless `prefer_resident` is on.
    pub routes: BTreeMap<u32, Route>,
    /// Our buffers, each with the addresses that it stands at.
    buffers: Vec<(usize, OwnMapping)>,
    /// Our mapping of each file. The served weights point there, so that whatever reads one unasked still reads it right.
    own_mappings: Vec<OwnMapping>,
    /// Those and llama.cpp's, each with the index of its file.
    mappings: Vec<(usize, FileMapping)>,
    layers: BTreeMap<u32, Layer>,
    tables: Vec<Weight>,
    /// The start and end of each other weight that the CPU reads from the mappings for every token, until they are read in.
    dense: BTreeMap<usize, usize>,
}

struct Models {
    all: BTreeMap<ModelId, Model>,
    /// By the address of the weight's data.
    served: BTreeMap<usize, Served>,
}

fn models() -> MutexGuard<'static, Models> {
    static MODELS: Mutex<Models> = Mutex::new(Models { all: BTreeMap::new(), served: BTreeMap::new() });
    lock(&MODELS)
}

pub fn add(model: Model) -> ModelId {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let id = ModelId(NEXT.fetch_add(1, Ordering::Relaxed));
    models().all.insert(id, model);
    id
}

/// `work` must call nothing else in this module.
pub fn with<T>(id: ModelId, work: impl FnOnce(&mut Model) -> T) -> Result<T> {
    models().all.get_mut(&id).map(work).context("the model has been freed")
}

pub fn with_handle(handle: usize) -> Option<ModelId> {
    models().all.iter().find(|(_, model)| model.loaded.handle == handle && handle != 0).map(|(&id, _)| id)
}

pub fn is_any_loaded() -> bool {
    !models().all.is_empty()
}

/// A model's buffers are freed together.
pub fn remove_model_of(buffer: usize) -> Option<ModelId> {
    let Models { all, served } = &mut *models();
    let (&id, _) = all.iter().find(|(_, model)| model.buffers.iter().any(|(own, _)| *own == buffer))?;
    all.remove(&id);
    served.retain(|_, served| served.model != id);
    Some(id)
}

pub fn add_weight(id: ModelId, name: Name, tensor: Node<'_>) -> Result<()> {
    let Models { all, served } = &mut *models();
    let model = all.get_mut(&id).context("the model has been freed")?;
    let (file, bytes) = model.place_of(tensor)?;
    let weight = |name: &str, dimension: usize| {
        let is_flat = tensor.shape[dimension + 1..].iter().all(|&extent| extent == 1);
        ensure!(is_flat, "{} has the shape {:?}, so llama.cpp reads it itself", tensor.name(), tensor.shape);
        Ok(Weight { name: name.into(), file, bytes, count: tensor.extent(dimension) })
    };
    let role = match name {
        Name::Experts { layer, set, plane } => {
            let (layer, weight) = (layer + set * SET_LAYERS, weight(plane, 2)?);
            let planes = &mut model.layers.entry(layer).or_default().planes;
            planes.push(weight);
            Role::Experts { layer, plane: planes.len() - 1, is_last: matches!(plane, "down" | "value") }
        }
        Name::Table => {
            model.tables.push(weight(tensor.name(), 1)?);
            Role::Table(model.tables.len() - 1)
        }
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
    (is_its_use && !weight.is_view()).then_some(served)
}

/// A graph gives each token so many `choices` among a served weight's experts.
pub fn note_routing(served: &Served, choices: usize, find_router: impl FnOnce() -> Option<Router>) {
    let mut models = models();
    if let (Role::Experts { layer, .. }, Some(model)) = (served.role, models.all.get_mut(&served.model))
        && let Some(layer) = model.layers.get_mut(&layer)
    {
        // A warm-up has more.
        layer.top_k = Some(choices.min(layer.top_k.unwrap_or(choices)));
        layer.router = layer.router.take().or_else(find_router);
    }
}

pub fn note_dense_weights(node: Node<'_>) {
    // A look-up touches only a few rows of its table.
    let skipped = usize::from(node.op() == Op::GetRows);
    for weight in node.all_sources().skip(skipped).filter(|source| source.is_host_weight()) {
        let bytes = weight.owner().bytes();
        let Models { all, served } = &mut *models();
        let is_mapped_by = |model: &&mut Model| {
            !model.has_been_served
                && model.mappings.iter().any(|(_, mapping)| mapping.addresses.contains(&bytes.start))
        };
        if let Some(model) =
            all.values_mut().find(is_mapped_by).filter(|_| !served.contains_key(&bytes.start))
        {
            model.dense.insert(bytes.start, bytes.end);
        }
    }
}

impl Model {
    pub fn new(outline: Arc<GgufOutline>, settings: Arc<Settings>) -> Result<Self> {
        let map = |(path, file): (&std::path::Path, _)| {
            OwnMapping::of(file).with_context(|| format!("cannot map {}", path.display()))
        };
        Ok(Self {
            files: KeptFiles::new(&outline)?,
            own_mappings: outline.files().map(map).collect::<Result<_>>()?,
            outline,
            settings,
            loaded: Loaded::default(),
            has_been_served: false,
            gpu_for_batches: None,
            routes: BTreeMap::new(),
            buffers: Vec::new(),
            mappings: Vec::new(),
            layers: BTreeMap::new(),
            tables: Vec::new(),
            dense: BTreeMap::new(),
        })
    }

    /// `make_buffer` is given an address, behind which there is no memory.
    pub fn add_buffer(
        &mut self,
        bytes: usize,
        make_buffer: impl FnOnce(usize) -> Result<Handle>,
    ) -> Result<Handle> {
        let placeholder =
            OwnMapping::placeholder(bytes).context("cannot reserve addresses for the served weights")?;
        let buffer = make_buffer(placeholder.addresses().start)?;
        self.buffers.push((buffer as usize, placeholder));
        Ok(buffer)
    }

    /// A weight's file, and its bytes there.
    fn place_of(&self, tensor: Node<'_>) -> Result<(usize, Range<u64>)> {
        let (name, len) = (tensor.name(), tensor.bytes().len() as u64);
        let (file, room) =
            self.outline.tensors.get(name).with_context(|| format!("{name} is not in the model's files"))?;
        ensure!(
            len <= room.end - room.start,
            "{name} has {len} bytes, which its file has no room for; run `understage verify`"
        );
        Ok((*file, room.start..room.start + len))
    }

    pub fn address_of(&self, tensor: Node<'_>) -> Result<usize> {
        let (file, bytes) = self.place_of(tensor)?;
        Ok(self.own_mappings[file].addresses().start + bytes.start as usize)
    }

    /// Keeps those that map its files, and empties them: what llama.cpp has repacked, or sent to a GPU, is not read again.
    ///
    /// # Safety
    ///
    /// They are still mapped.
    pub unsafe fn adopt_mappings(&mut self, new: Vec<FileMapping>) {
        for (file, own) in self.own_mappings.iter().enumerate() {
            let own = new.iter().find(|mapping| mapping.addresses.contains(&own.addresses().start));
            let of_file = new.iter().filter(|mapping| own.is_some_and(|own| own.has_same_file(mapping)));
            self.mappings.extend(of_file.map(|mapping| (file, mapping.clone())));
        }
        // SAFETY: the caller's promise.
        self.mappings.iter().for_each(|(_, mapping)| unsafe { mapping.release() });
        let files: Vec<_> = self.outline.files().collect();
        self.weights().for_each(|weight| uncache(files[weight.file].1, &weight.bytes));
    }

    fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.layers.values().flat_map(|layer| &layer.planes).chain(&self.tables)
    }

    pub fn unread_dense_bytes(&self) -> u64 {
        self.dense.iter().map(|(start, end)| (end - start) as u64).sum()
    }

    /// They stay in memory from then on.
    pub fn read_dense_weights(&mut self) -> Result<()> {
        let (dense, files) = (std::mem::take(&mut self.dense), self.outline.files().collect::<Vec<_>>());
        for (file, mapping) in &self.mappings {
            let ranges: Vec<_> =
                dense.range(mapping.addresses.clone()).map(|(&start, &end)| start..end).collect();
            let (path, file) = files[*file];
            // SAFETY: a model's buffers are freed, under our lock, before its mappings.
            unsafe { mapping.keep_resident(file, &ranges) }
                .with_context(|| format!("cannot read the dense weights of {}", path.display()))?;
        }
        Ok(())
    }

    pub fn expert_bytes(&self) -> u64 {
        self.layers.values().flat_map(|layer| &layer.planes).map(Weight::len).sum()
    }

    pub fn table_bytes(&self) -> u64 {
        self.tables.iter().map(Weight::len).sum()
    }

    /// By layer, ready to guess.
    pub fn routers(&self) -> BTreeMap<u32, Router> {
        // SAFETY: a model is removed when its buffers are freed, and a graph has been built on it, so it is loaded.
        let router = |layer: &Layer| layer.router.as_ref().map(|router| unsafe { router.on_host() });
        self.layers.iter().filter_map(|(&number, layer)| Some((number, router(layer)?))).collect()
    }

    /// The GPU for each layer's experts: the one that has its router, or else the one for batches.
    pub fn homes(&self) -> BTreeMap<u32, Home> {
        let home = |layer: &Layer| {
            let own = layer.router.as_ref().and_then(|router| router.gpu);
            own.or(self.gpu_for_batches).map(|gpu| Home { gpu, has_layer: own.is_some() })
        };
        self.layers.iter().filter_map(|(&number, layer)| Some((number, home(layer)?))).collect()
    }

    /// Describes the served weights by where they lie in their files. So whatever llama.cpp can load is served.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let paths: Vec<_> = self.outline.files().map(|(path, _)| path).collect();
        let place =
            |weight: &Weight| (paths[weight.file], weight.bytes.start, weight.len() as usize / weight.count);
        let mut checkpoint = RawCheckpoint::new();
        for table in &self.tables {
            let (path, offset, row_bytes) = place(table);
            checkpoint =
                checkpoint.table(RawTable::new(0, row_bytes).extent(path, offset, table.count as u64));
        }
        // A layer that no graph has used yet is taken to be like the others.
        let usual_top_k = self.layers.values().filter_map(|layer| layer.top_k).max().unwrap_or(1);
        for (&number, layer) in &self.layers {
            let top_k = layer.top_k.unwrap_or(usual_top_k).min(layer.planes[0].count);
            let mut bank = RawBank::new(number).top_k(top_k as u32);
            for plane in &layer.planes {
                let (path, offset, bytes) = place(plane);
                bank = bank.plane(RawPlane::new(&plane.name, bytes).extent(path, offset, plane.count as u32));
            }
            checkpoint = checkpoint.bank(bank);
        }
        Ok(checkpoint.open_among(&self.files)?)
    }
}
