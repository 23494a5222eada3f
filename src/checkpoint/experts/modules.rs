//! Sorts a folder's tensors into modules of experts, and those into the language model's layers.

use std::collections::BTreeMap;

use super::names::{self, CHUNKS, Member, Part, Role, Stacking};
use super::{BankId, Projection};
use crate::checkpoint::folder::{Folder, TensorId, is_draft, layer_number};
use crate::error::{Error, Result};

/// Parts of a model that number their layers apart from the language model's.
const OTHER_TOWERS: [&str; 4] = ["vision", "visual", "audio", "talker"];

/// A plane's tensors. Each comes with its expert's id, or with `None` if it holds all experts.
pub(super) type Listed = Vec<(Option<u32>, TensorId)>;

/// The tensors under one module of experts.
#[derive(Default)]
pub(super) struct Module<'a> {
    pub prefix: &'a str,
    pub planes: BTreeMap<(Projection, Part), Listed>,
    /// Those that are left to the application.
    pub companions: Vec<TensorId>,
    /// The module's first tensor, for messages.
    pub first: TensorId,
    /// Its first tensor with [`Role::Unknown`].
    unknown: Option<TensorId>,
}

/// The language model's modules, by bank. If one is not understood, none is served, since the application could
/// not use the rest alone.
pub(super) fn by_bank<'a>(
    folder: &'a Folder<'_>,
    notes: &mut Vec<String>,
) -> Result<BTreeMap<BankId, Module<'a>>> {
    // DeepSeek V3 and GLM give their draft layers the numbers after the last real layer.
    let layers = folder.config.hint("num_hidden_layers").unwrap_or(u32::MAX);
    let mut banks = BTreeMap::<BankId, Module<'_>>::new();
    let mut other_tower = None;
    for module in without_dense(folder, group(folder)?).filter(|module| !is_draft(module.prefix)) {
        let layer = if is_of_language(module.prefix) { layer_number(module.prefix) } else { None };
        let Some(layer) = layer else {
            other_tower = other_tower.or(Some(module.first));
            continue;
        };
        if layer >= layers {
            continue;
        }
        if module.unknown.is_some()
            || module.weights().next().is_none()
            || names::is_unsupported(module.prefix)
        {
            let name = folder.name(module.unknown.unwrap_or(module.first));
            return Err(folder.refuse(format_args!("the form of tensor {name} is unknown")).unserved_form());
        }
        let prefix = module.prefix;
        if let Some(duplicate) = banks.insert(BankId { chunks: prefix.ends_with(CHUNKS), layer }, module) {
            let fault =
                format_args!("layer {layer} has experts under both {} and {prefix}", duplicate.prefix);
            return Err(folder.refuse(fault).unserved_form());
        }
    }
    if let Some(id) = other_tower {
        notes.push(format!(
            "experts named like {} are not served: they are in no layer of the language model",
            folder.name(id)
        ));
    }
    Ok(banks)
}

fn is_of_language(prefix: &str) -> bool {
    !OTHER_TOWERS.iter().any(|tower| prefix.contains(tower))
}

/// Groups by name alone.
fn group<'a>(folder: &'a Folder<'_>) -> Result<Vec<Module<'a>>> {
    let mut modules: Vec<Module<'_>> = Vec::new();
    let mut indices = BTreeMap::new();
    let mut previous: Option<usize> = None;
    for (id, name) in folder.names() {
        // A module's tensors are usually listed together.
        let index = match previous {
            Some(index) if name.starts_with(modules[index].prefix) => index,
            _ => {
                let Some(prefix) = names::module_of(name) else { continue };
                let index = *indices.entry(prefix).or_insert_with(|| {
                    modules.push(Module { prefix, first: id, ..Module::default() });
                    modules.len() - 1
                });
                folder.check_modules(modules.len(), prefix)?;
                previous = names::holds_only_experts(prefix).then_some(index);
                index
            }
        };
        let module = &mut modules[index];
        match names::role(module.prefix, &name[module.prefix.len()..]) {
            Role::Plane { expert, projection, part } => {
                module.planes.entry((projection, part)).or_default().push((expert, id))
            }
            Role::Unknown => module.unknown = module.unknown.or(Some(id)),
            Role::Companion => module.companions.push(id),
        }
    }
    for tensors in modules.iter_mut().flat_map(|module| module.planes.values_mut()) {
        tensors.sort_unstable();
    }
    Ok(modules)
}

/// Leaves out the dense layers that are named as a family's experts are.
fn without_dense<'a>(folder: &Folder<'_>, modules: Vec<Module<'a>>) -> impl Iterator<Item = Module<'a>> {
    let may_be_dense = |module: &Module<'_>| {
        module
            .member(folder, module.first)
            .is_some_and(|member| member.rule.stacking == Stacking::StackedOrDense)
            && !names::holds_only_experts(module.prefix)
    };
    // Another tower's convolutions have three dimensions too.
    let is_stacked = |module: &Module<'_>| {
        is_of_language(module.prefix)
            && module.weights().any(|id| folder.shape(id).is_some_and(|shape| shape.len() > 2))
    };
    let has_stacked = modules.iter().any(|module| may_be_dense(module) && is_stacked(module));
    // A layer whose file is damaged must not pass for a dense one.
    let is_in_doubt =
        move |module: &Module<'_>| has_stacked && module.weights().any(|id| folder.shape(id).is_none());
    modules
        .into_iter()
        .filter(move |module| !may_be_dense(module) || is_stacked(module) || is_in_doubt(module))
}

impl Module<'_> {
    /// The first tensor of each projection's weights.
    pub fn weights(&self) -> impl Iterator<Item = TensorId> {
        self.planes.iter().filter(|((_, part), _)| *part == Part::Weight).map(|(_, tensors)| tensors[0].1)
    }

    /// Leaves the experts from `count` on to the application, unless it has no others.
    pub fn keep_first(&mut self, count: u32) {
        for tensors in self.planes.values_mut() {
            let kept = tensors.partition_point(|&(expert, _)| expert < Some(count));
            self.companions
                .extend(tensors.drain(if kept == 0 { tensors.len() } else { kept }..).map(|(_, id)| id));
        }
    }

    pub fn member<'a>(&self, folder: &'a Folder<'_>, id: TensorId) -> Option<Member<'a>> {
        names::split(self.prefix, &folder.name(id)[self.prefix.len()..])
    }

    /// The error for a missing tensor, which is named by changing a sibling's name.
    pub fn missing<'a>(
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
