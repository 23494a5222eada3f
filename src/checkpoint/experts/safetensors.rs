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

/// A plane's tensors, each with its expert unless it holds all.
type Listed = Vec<(Option<u32>, TensorId)>;

/// The tensors under one module of experts.
#[derive(Default)]
struct Module<'a> {
    prefix: &'a str,
    planes: BTreeMap<(Projection, Part), Listed>,
    first: TensorId,
    unknown: Option<TensorId>,
}

pub(in crate::checkpoint) fn add_banks(folder: &Folder<'_>, contents: &mut Contents) -> Result<()> {
    let Some(modules) = by_bank(folder, scan(folder)?, &mut contents.notes) else {
        return Ok(());
    };
    let config = &folder.config;
    let listed =
        || modules.values().flat_map(|module| module.planes.iter().map(move |plane| (module, plane)));
    let scale = listed().find(|(_, ((_, part), _))| *part == Part::Scale);
    let quantisation = config.hint::<Quantisation>("quantization_config");
    let finder = Finder {
        folder,
        stated_experts: COUNT_KEYS.into_iter().find_map(|key| config.hint(key)).unwrap_or(0),
        gated: !contents.tables.is_empty()
            || listed().any(|(_, ((projection, _), _))| *projection == Projection::Gate),
        scale_suffix: scale
            .and_then(|(module, (_, tensors))| Some(module.member(folder, tensors[0].1)?.suffix))
            .or(quantisation.as_ref().map(|_| ".weight_scale")),
        block: quantisation.and_then(|stated| stated.weight_block_size).filter(|block| !block.contains(&0)),
    };
    // Some families list a top-k for each layer.
    let largest = |key| config.hint::<Vec<u32>>(key)?.into_iter().max();
    let top_k = TOP_K_KEYS.into_iter().find_map(|key| config.hint(key).or_else(|| largest(key)));

    let (mut routed, mut chunks) = (Vec::new(), Vec::new());
    for (id, module) in &modules {
        let bank = ExpertBank::new(id.layer, top_k, finder.planes(module, id.chunks)?, &folder.files)?;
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
fn scan<'a>(folder: &'a Folder<'_>) -> Result<Vec<Module<'a>>> {
    let (mut modules, mut places) = (Vec::<Module<'_>>::new(), BTreeMap::new());
    let mut latest = None;
    for (id, name) in folder.names() {
        // A module's tensors are usually listed together.
        let Some(place) =
            latest.filter(|&place: &usize| name.starts_with(modules[place].prefix)).or_else(|| {
                let prefix = names::module_of(name)?;
                Some(*places.entry(prefix).or_insert_with(|| {
                    modules.push(Module { prefix, first: id, ..Module::default() });
                    modules.len() - 1
                }))
            })
        else {
            continue;
        };
        latest = Some(place);
        folder.check_modules(modules.len(), modules[place].prefix)?;
        let module = &mut modules[place];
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

/// The language model's modules. If one is not understood none is served, since a host could not
/// use the rest.
fn by_bank<'a>(
    folder: &Folder<'_>,
    modules: Vec<Module<'a>>,
    notes: &mut Vec<String>,
) -> Option<BTreeMap<BankId, Module<'a>>> {
    // DeepSeek V3 and GLM number their draft layers on from the others.
    let layers = folder.config.hint("num_hidden_layers").unwrap_or(u32::MAX);
    let (mut banks, mut other_tower) = (BTreeMap::<BankId, Module<'_>>::new(), None);
    for module in modules.into_iter().filter(|module| !is_draft(module.prefix)) {
        let is_language = !OTHER_TOWERS.iter().any(|tower| module.prefix.contains(tower));
        let Some(layer) = layer_number(module.prefix).filter(|_| is_language) else {
            other_tower = other_tower.or(Some(module.first));
            continue;
        };
        if layer >= layers {
            continue;
        }
        let has_weights = module.planes.keys().any(|&(_, part)| part == Part::Weight);
        let unknown =
            module.unknown.or((!has_weights || names::is_foreign(module.prefix)).then_some(module.first));
        if let Some(id) = unknown {
            notes.push(format!("experts are not served: the form of tensor {} is unknown", folder.name(id)));
            return None;
        }
        let prefix = module.prefix;
        if let Some(twin) = banks.insert(BankId { chunks: prefix.ends_with(CHUNKS), layer }, module) {
            notes.push(format!(
                "experts are not served: layer {layer} has them under both {} and {prefix}",
                twin.prefix
            ));
            return None;
        }
    }
    let outside = |id| {
        format!(
            "experts named like {} are not served: they are in no layer of the language model",
            folder.name(id)
        )
    };
    notes.extend(other_tower.map(outside));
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

/// What is known of the model as a whole.
struct Finder<'a> {
    folder: &'a Folder<'a>,
    stated_experts: u32,
    gated: bool,
    /// How the names of its scales end, if its quantised weights have scales.
    scale_suffix: Option<&'a str>,
    block: Option<[u64; 2]>,
}

impl Finder<'_> {
    fn planes(&self, module: &Module<'_>, chunks: bool) -> Result<Vec<Plane>> {
        let (folder, files) = (self.folder, &self.folder.files);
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

    /// A projection's scales, among which are all that its weight needs.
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
            let stays_with_host = match (experts, &tensors[..]) {
                // Calibration leaves none for an expert that it never reached.
                (Some(experts), _) => part.concerns_activations() && (tensors.len() as u64) < experts,
                // One value for all experts.
                (None, &[(_, id)]) => {
                    weight.experts > 1 && self.folder.tensor(id)?.shape.iter().all(|&dim| dim == 1)
                }
                (None, _) => false,
            };
            if !stays_with_host {
                scales.push((part, self.plane(module, projection, part, tensors, experts)?));
            }
        }

        let has = |part| module.planes.contains_key(&(projection, part));
        let missing = |suffix| {
            let weight = module.planes[&(projection, Part::Weight)][0].1;
            Err(module.missing(self.folder, weight, |member| member.suffix = suffix))
        };
        let is_quantised = !["BF16", "F16", "F32", "F64"].contains(&&*weight.encoding);
        if let Some(suffix) = self.scale_suffix.filter(|_| is_quantised && !has(Part::Scale)) {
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
        // A zero may hide a product that overflows, so it is ruled out first.
        let bits = (first.len > 0).then(|| shape.iter().product::<u64>() * first.dtype.bitsize() as u64);
        let Some(bits) = bits.filter(|bits| bits.is_multiple_of(8)) else {
            return Err(folder.mismatch(&first, "a positive shape, and whole bytes for each expert"));
        };

        let mut extents = Vec::with_capacity(tensors.len());
        for expert in 0..experts.unwrap_or(1) {
            let wanted = experts.map(|_| expert as u32);
            let Some(&(_, id)) = tensors.get(expert as usize).filter(|(listed, _)| *listed == wanted) else {
                return Err(module.missing(folder, tensors[0].1, |member| member.expert = wanted));
            };
            let tensor = folder.tensor(id)?;
            if (tensor.dtype, tensor.shape) != (first.dtype, first.shape) {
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
