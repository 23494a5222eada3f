//! Experts in a Hugging Face folder: a tensor for each expert or one for all, with their scales.

use std::collections::BTreeMap;

use super::names::{self, CHUNKS, Member, Part, Role};
use super::shapes::Storage;
use super::{BankId, Projection};
use crate::checkpoint::folder::{Folder, TensorId, is_draft, layer_number};
use crate::checkpoint::{Contents, ExpertBank, Plane};
use crate::error::{Error, Result};

const TOP_K_KEYS: [&str; 9] = [
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "n_activated_experts",
    "num_selected_experts",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
];
const COUNT_KEYS: [&str; 4] = ["n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"];
/// Parts of a model that number their layers apart from the language model's.
const OTHER_TOWERS: [&str; 4] = ["vision", "visual", "audio", "talker"];

/// A plane's tensors. Each comes with its expert's id, or with `None` if it holds all experts.
type Listed = Vec<(Option<u32>, TensorId)>;

/// The tensors under one module of experts.
#[derive(Default)]
struct Module<'a> {
    prefix: &'a str,
    planes: BTreeMap<(Projection, Part), Listed>,
    /// The module's first tensor, for messages.
    first: TensorId,
    /// Its first tensor with [`Role::Unknown`].
    unknown: Option<TensorId>,
}

pub(in crate::checkpoint) fn add_banks(folder: &Folder<'_>, contents: &mut Contents) -> Result<()> {
    let Some(modules) = by_bank(folder, group_by_module(folder)?, &mut contents.notes) else {
        return Ok(());
    };
    let config = &folder.config;
    let listed =
        || modules.values().flat_map(|module| module.planes.iter().map(move |plane| (module, plane)));
    let scale = listed().find(|(_, ((_, part), _))| *part == Part::Scale);
    let quantisation = config.hint::<Quantisation>("quantization_config");
    let builder = PlaneBuilder {
        folder,
        stated_experts: COUNT_KEYS.into_iter().find_map(|key| config.hint(key)).unwrap_or(0),
        gated: !contents.tables.is_empty()
            || listed().any(|(_, ((projection, _), _))| *projection == Projection::Gate),
        scale_suffix: scale
            .and_then(|(module, (_, tensors))| Some(module.member(folder, tensors[0].1)?.suffix))
            .or(quantisation.is_some().then_some(".weight_scale")),
        block: quantisation.and_then(|stated| stated.weight_block_size).filter(|block| !block.contains(&0)),
    };
    // Some families list a top-k for each layer.
    let largest = |key| config.hint::<Vec<u32>>(key)?.into_iter().max();
    let top_k = TOP_K_KEYS.into_iter().find_map(|key| config.hint(key).or_else(|| largest(key)));

    let mut routed = Vec::new();
    let mut chunks = Vec::new();
    for (id, module) in &modules {
        let bank = ExpertBank::new(id.layer, top_k, builder.planes(module, id.chunks)?, &folder.files)?;
        if id.chunks {
            chunks.push(bank.into_chunks(&routed, None, &folder.files)?);
        } else {
            routed.push(bank);
        }
    }
    contents.set_banks(routed, chunks);
    Ok(())
}

#[derive(serde::Deserialize)]
struct Quantisation {
    weight_block_size: Option<[u64; 2]>,
}

/// Sorts the folder's tensors into modules, by name alone.
fn group_by_module<'a>(folder: &'a Folder<'_>) -> Result<Vec<Module<'a>>> {
    let mut modules: Vec<Module<'_>> = Vec::new();
    let mut indices = BTreeMap::new();
    let mut previous: Option<usize> = None;
    for (id, name) in folder.names() {
        // A module's tensors are usually listed together.
        let index = match previous {
            Some(index) if name.starts_with(modules[index].prefix) => index,
            _ => {
                let Some(prefix) = names::module_of(name) else { continue };
                *indices.entry(prefix).or_insert_with(|| {
                    modules.push(Module { prefix, first: id, ..Module::default() });
                    modules.len() - 1
                })
            }
        };
        previous = Some(index);
        folder.check_modules(modules.len(), modules[index].prefix)?;
        let module = &mut modules[index];
        match names::role(&name[module.prefix.len()..]) {
            Role::Plane { expert, projection, part } => {
                module.planes.entry((projection, part)).or_default().push((expert, id))
            }
            Role::Unknown => module.unknown = module.unknown.or(Some(id)),
            Role::Companion => {}
        }
    }
    for tensors in modules.iter_mut().flat_map(|module| module.planes.values_mut()) {
        tensors.sort_unstable();
    }
    Ok(modules)
}

/// The language model's modules, by bank. If one is not understood, this adds a note and returns `None`,
/// since the application could not use the rest alone.
fn by_bank<'a>(
    folder: &Folder<'_>,
    modules: Vec<Module<'a>>,
    notes: &mut Vec<String>,
) -> Option<BTreeMap<BankId, Module<'a>>> {
    // DeepSeek V3 and GLM give their draft layers the numbers after the last real layer.
    let layers = folder.config.hint("num_hidden_layers").unwrap_or(u32::MAX);
    let mut banks = BTreeMap::<BankId, Module<'_>>::new();
    let mut other_tower = None;
    for module in modules.into_iter().filter(|module| !is_draft(module.prefix)) {
        let is_language = !OTHER_TOWERS.iter().any(|tower| module.prefix.contains(tower));
        let layer = if is_language { layer_number(module.prefix) } else { None };
        let Some(layer) = layer else {
            other_tower = other_tower.or(Some(module.first));
            continue;
        };
        if layer >= layers {
            continue;
        }
        let has_weights = module.planes.keys().any(|&(_, part)| part == Part::Weight);
        if module.unknown.is_some() || !has_weights || names::is_unsupported(module.prefix) {
            let id = module.unknown.unwrap_or(module.first);
            notes.push(format!("experts are not served: the form of tensor {} is unknown", folder.name(id)));
            return None;
        }
        let prefix = module.prefix;
        if let Some(duplicate) = banks.insert(BankId { chunks: prefix.ends_with(CHUNKS), layer }, module) {
            notes.push(format!(
                "experts are not served: layer {layer} has them under both {} and {prefix}",
                duplicate.prefix
            ));
            return None;
        }
    }
    if let Some(id) = other_tower {
        notes.push(format!(
            "experts named like {} are not served: they are in no layer of the language model",
            folder.name(id)
        ));
    }
    Some(banks)
}

impl Module<'_> {
    fn member<'a>(&self, folder: &'a Folder<'_>, id: TensorId) -> Option<Member<'a>> {
        names::split(&folder.name(id)[self.prefix.len()..])
    }

    /// The error for a missing tensor, which is named by changing a sibling's name.
    fn missing<'a>(
        &self,
        folder: &'a Folder<'_>,
        sibling: TensorId,
        change: impl FnOnce(&mut Member<'a>),
    ) -> Error {
        let Some(mut member) = self.member(folder, sibling) else {
            return folder.missing(self.prefix);
        };
        change(&mut member);
        folder.missing(format_args!("{}{member}", self.prefix))
    }
}

/// Builds a module's planes, using what is known of the model as a whole.
struct PlaneBuilder<'a> {
    folder: &'a Folder<'a>,
    stated_experts: u32,
    gated: bool,
    /// How the names of its scales end, if its quantised weights have scales.
    scale_suffix: Option<&'a str>,
    block: Option<[u64; 2]>,
}

impl PlaneBuilder<'_> {
    fn planes(&self, module: &Module<'_>, chunks: bool) -> Result<Vec<Plane>> {
        let folder = self.folder;
        let files = &folder.files;
        let listed = |projection, part| module.planes.get(&(projection, part));
        let projections =
            Projection::required(listed(Projection::GateUp, Part::Weight).is_some(), self.gated);
        let mut weights = module.planes.iter().filter(|((_, part), _)| *part == Part::Weight);
        let sibling = weights.next().map_or(module.first, |(_, tensors)| tensors[0].1);
        if let Some((_, tensors)) =
            module.planes.iter().find(|((projection, _), _)| !projections.contains(projection))
        {
            return Err(folder.unexpected(
                tensors[0].1,
                "belongs to none of the projections that its layer has weights for",
            ));
        }
        let last_listed = module.planes.values().filter_map(|tensors| tensors.last()?.0).max();
        // Only the config can tell that the last experts are missing.
        let stated = if chunks { 0 } else { self.stated_experts };
        let experts = last_listed.map(|last| (u64::from(last) + 1).max(stated.into()));

        let weights = projections.iter().map(|&projection| match listed(projection, Part::Weight) {
            Some(tensors) => self.plane(module, projection, Part::Weight, tensors, experts),
            None => Err(module.missing(folder, sibling, |member| member.projection = projection)),
        });
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let storage = Storage { packed: true, transposable: experts.is_none(), block: self.block };
        let sizes = storage.sizes(&projections.iter().copied().zip(&weights).collect::<Vec<_>>(), files)?;

        let mut planes = Vec::new();
        for ((&projection, weight), size) in projections.iter().zip(weights).zip(sizes) {
            let scales = self.scales(module, projection, &weight, experts)?;
            for (part, scale) in &scales {
                if *part == Part::Scale {
                    storage.check_scale(scale, &weight, size, files)?;
                } else if scale.shape.iter().product::<u64>() > 2 {
                    // A fused gate and up may have one each.
                    return Err(scale.invalid(
                        files,
                        format_args!("has scales of shape {:?}, expected one for each expert", scale.shape),
                    ));
                }
            }
            planes.push(weight);
            planes.extend(scales.into_iter().map(|(_, scale)| scale));
        }
        Ok(planes)
    }

    /// A projection's scale planes. Refuses a weight that lacks a scale that it needs.
    fn scales(
        &self,
        module: &Module<'_>,
        projection: Projection,
        weight: &Plane,
        experts: Option<u64>,
    ) -> Result<Vec<(Part, Plane)>> {
        let mut scales = Vec::new();
        for (&(_, part), tensors) in
            module.planes.range((projection, Part::Scale)..=(projection, Part::InputGlobalScale))
        {
            let is_left_to_application = match (experts, &tensors[..]) {
                // An input scale that some experts lack, because calibration never routed to them.
                (Some(experts), _) => part.concerns_activations() && (tensors.len() as u64) < experts,
                // A single value for all experts, which cannot be split among slots.
                (None, &[(_, id)]) => {
                    weight.experts > 1 && self.folder.tensor(id)?.shape.iter().all(|&dim| dim == 1)
                }
                (None, _) => false,
            };
            if !is_left_to_application {
                scales.push((part, self.plane(module, projection, part, tensors, experts)?));
            }
        }

        let has = |part| module.planes.contains_key(&(projection, part));
        let missing = |suffix| {
            let weight = module.planes[&(projection, Part::Weight)][0].1;
            Err(module.missing(self.folder, weight, |member| member.suffix = suffix))
        };
        let is_quantised = !["BF16", "F16", "F32", "F64"].contains(&&*weight.encoding);
        if is_quantised
            && !has(Part::Scale)
            && let Some(suffix) = self.scale_suffix
        {
            return missing(suffix);
        }
        let is_nvfp4 = |(part, scale): &(Part, Plane)| {
            *part == Part::Scale && scale.encoding == "F8_E4M3" && weight.encoding == "U8"
        };
        if scales.iter().any(is_nvfp4) && !has(Part::Scale2) && !has(Part::GlobalScale) {
            return missing(".weight_scale_2");
        }
        Ok(scales)
    }

    /// `experts` is `None` in a layer whose tensors each hold all of them.
    fn plane(
        &self,
        module: &Module<'_>,
        projection: Projection,
        part: Part,
        tensors: &Listed,
        experts: Option<u64>,
    ) -> Result<Plane> {
        let folder = self.folder;
        if let Some(pair) = tensors.windows(2).find(|pair| pair[0].0.is_none() || pair[0].0 == pair[1].0) {
            return Err(
                folder.unexpected(pair[1].1, format_args!("is a duplicate of {}", folder.name(pair[0].1)))
            );
        }
        let first = folder.tensor(tensors[0].1)?;
        let is_scale = part != Part::Weight;
        let (count, shape) = match (experts, &first.shape[..]) {
            (Some(count), shape) if is_scale || shape.len() == 2 => (count, shape),
            (Some(_), _) => return Err(folder.mismatch(&first, "a shape [rows, columns]")),
            (None, [count, shape @ ..]) if is_scale || shape.len() >= 2 => (*count, shape),
            (None, _) => return Err(folder.mismatch(&first, "a shape [experts, rows, columns]")),
        };
        // Rule out an empty tensor first: beside a dimension of 0, the others' product may overflow.
        let bits = (first.len > 0).then(|| shape.iter().product::<u64>() * first.dtype.bitsize() as u64);
        let Some(bits) = bits.filter(|bits| bits.is_multiple_of(8)) else {
            return Err(folder.mismatch(&first, "a positive shape, and whole bytes for each expert"));
        };

        let mut extents = Vec::with_capacity(tensors.len());
        for expert in 0..experts.unwrap_or(1) {
            let wanted = experts.is_some().then_some(expert as u32);
            let Some(&(_, id)) = tensors.get(expert as usize).filter(|(listed, _)| *listed == wanted) else {
                return Err(module.missing(folder, tensors[0].1, |member| member.expert = wanted));
            };
            let tensor = folder.tensor(id)?;
            if tensor.dtype != first.dtype || tensor.shape != first.shape {
                return Err(folder.mismatch(
                    &tensor,
                    format_args!("{} {:?} as in {}", first.dtype, first.shape, first.name),
                ));
            }
            extents.push(tensor.extent());
        }
        let name = format!("{}{}", projection.name(), part.suffix());
        Ok(Plane {
            name,
            encoding: first.dtype.to_string(),
            shape: shape.into(),
            experts: count,
            bytes: (bits / 8) as usize,
            extents,
        })
    }
}
