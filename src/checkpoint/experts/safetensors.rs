//! Experts in a Hugging Face folder: a tensor for each expert or one for all, with their scales.

use serde::Deserialize;

use super::counts::StatedCounts;
use super::groups::{self, Parts};
use super::modules::{self, Listed, Module};
use super::names::Part;
use super::shapes::Storage;
use super::{BankId, Projection};
use crate::checkpoint::folder::Folder;
use crate::checkpoint::{Contents, ExpertBank, Plane};
use crate::error::Result;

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
pub(in crate::checkpoint) fn add_banks(folder: &Folder<'_>, contents: &mut Contents) -> Result<()> {
    let config = &folder.config;
    let counts = StatedCounts::of(config, &contents.family);
    let mut modules = modules::by_bank(folder, &mut contents.notes)?;
    if modules.is_empty() && contents.tables.is_empty() && contents.notes.is_empty() && counts.in_layer(0) > 1
    {
        let count = counts.in_layer(0);
        contents.notes.push(format!(
            "config.json states {count} experts, but no tensor has a name that is known for them"
        ));
    }
    if let Some(count) = counts.text_experts {
        modules.values_mut().for_each(|module| module.keep_first(count));
    }
    let listed =
        || modules.values().flat_map(|module| module.planes.iter().map(move |plane| (module, plane)));
    let scale = listed().find(|(_, ((_, part), _))| *part == Part::Scale);
    let quantisation = config.hint::<Quantisation>("quantization_config");
    let builder = PlaneBuilder {
        folder,
        counts,
        gated: contents.implies_gates()
            || listed().any(|(_, ((projection, _), _))| *projection == Projection::Gate),
        scale_suffix: scale
            .and_then(|(module, (_, tensors))| Some(module.member(folder, tensors[0].1)?.suffix))
            .or(quantisation.is_some().then_some(".weight_scale")),
        block: quantisation.and_then(Quantisation::block).filter(|block| !block.contains(&0)),
    };
    // Some families list a top-k for each layer.
    let largest = |key| config.hint::<Vec<u32>>(key)?.into_iter().max();
    let top_k = TOP_K_KEYS.into_iter().find_map(|key| config.hint(key).or_else(|| largest(key)));

    let mut routed = Vec::new();
    let mut chunks = Vec::new();
    for (id, module) in &modules {
        let bank = ExpertBank::new(id.layer, top_k, builder.planes(module, *id)?, &folder.files)?;
        let is_unserved = |&(&(projection, part), _): &(&(Projection, Part), &Listed)| {
            !bank.planes().iter().any(|plane| plane.name() == plane_name(projection, part))
        };
        let scales =
            module.planes.iter().filter(is_unserved).flat_map(|(_, tensors)| tensors).map(|(_, id)| id);
        contents
            .companions
            .extend(module.companions.iter().chain(scales).map(|&id| folder.name(id).to_owned()));
        if id.chunks {
            chunks.push(bank.into_chunks(&routed, None, &folder.files)?);
        } else {
            routed.push(bank);
        }
    }
    contents.set_banks(routed, chunks);
    Ok(())
}

/// Whether it is AWQ's or GPTQ's.
fn is_qweight(weight: &Plane) -> bool {
    weight.tensor().ends_with("qweight")
}

fn plane_name(projection: Projection, part: Part) -> String {
    format!("{}{}", projection.name(), part.suffix())
}

#[derive(Deserialize)]
struct Quantisation {
    weight_block_size: Option<[u64; 2]>,
    /// compressed-tensors states its block here.
    #[serde(default)]
    config_groups: serde_json::Value,
}

impl Quantisation {
    fn block(self) -> Option<[u64; 2]> {
        let of_group =
            |group: &serde_json::Value| Deserialize::deserialize(&group["weights"]["block_structure"]).ok();
        self.weight_block_size.or_else(|| self.config_groups.as_object()?.values().find_map(of_group))
    }
}

/// Builds a module's planes, using what is known of the model as a whole.
struct PlaneBuilder<'a> {
    folder: &'a Folder<'a>,
    counts: StatedCounts,
    gated: bool,
    /// How the names of its scales end, if its quantised weights have scales.
    scale_suffix: Option<&'a str>,
    block: Option<[u64; 2]>,
}

impl PlaneBuilder<'_> {
    fn planes(&self, module: &Module<'_>, id: BankId) -> Result<Vec<Plane>> {
        let folder = self.folder;
        let listed = |projection, part| module.planes.get(&(projection, part));
        let projections =
            Projection::required(listed(Projection::GateUp, Part::Weight).is_some(), self.gated);
        let sibling = module.weights().next().unwrap_or(module.first);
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
        let stated = if id.chunks { 0 } else { self.counts.in_layer(id.layer) };
        let experts = last_listed.map(|last| (u64::from(last) + 1).max(stated.into()));

        let weights = projections.iter().map(|&projection| match listed(projection, Part::Weight) {
            Some(tensors) => self.plane(module, projection, Part::Weight, tensors, experts),
            None => Err(module.missing(folder, sibling, |member| member.projection = projection)),
        });
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let with_others = |(&projection, weight)| {
            Ok(Parts { projection, others: self.scales(module, projection, &weight, experts)?, weight })
        };
        let all = projections.iter().zip(weights).map(with_others).collect::<Result<Vec<_>>>()?;
        if all.iter().any(|parts| is_qweight(&parts.weight)) {
            groups::check_qweights(&all, &folder.files)?;
        } else {
            self.check(&all, experts.is_none())?;
        }
        let planes =
            |parts: Parts| [parts.weight].into_iter().chain(parts.others.into_iter().map(|(_, plane)| plane));
        Ok(all.into_iter().flat_map(planes).collect())
    }

    /// Checks that the projections' sizes agree, and that their scales fit them.
    fn check(&self, all: &[Parts], is_stacked: bool) -> Result<()> {
        let files = &self.folder.files;
        let storage = Storage { packed: true, padded: false, transposable: is_stacked, block: self.block };
        let weights: Vec<_> = all.iter().map(|parts| (parts.projection, &parts.weight)).collect();
        for (parts, size) in all.iter().zip(storage.sizes(&weights, files)?) {
            for (part, scale) in &parts.others {
                match part {
                    Part::Scale => storage.check_scale(scale, &parts.weight, size, files)?,
                    Part::ZeroPoint | Part::GroupIndex => groups::check_compressed(parts, size, files)?,
                    // A fused gate and up may have one each.
                    _ if scale.shape.iter().product::<u64>() <= 2 => {}
                    _ => {
                        let fault = format_args!(
                            "has scales of shape {:?}, expected one for each expert",
                            scale.shape
                        );
                        return Err(scale.invalid(files, fault));
                    }
                }
            }
        }
        Ok(())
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
            module.planes.range((projection, Part::Scale)..=(projection, Part::GroupIndex))
        {
            if matches!(part, Part::ZeroPoint | Part::GroupIndex)
                && experts.is_some_and(|all| (tensors.len() as u64) < all)
            {
                return Err(self
                    .folder
                    .unserved(tensors[0].1, "is a part that other experts lack, whose form is unknown"));
            }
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
        if is_qweight(weight) && !has(Part::ZeroPoint) {
            return missing(".qzeros");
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
        Ok(Plane {
            name: plane_name(projection, part),
            encoding: first.dtype.to_string(),
            shape: shape.into(),
            experts: count,
            bytes: (bits / 8) as usize,
            extents,
        })
    }
}
