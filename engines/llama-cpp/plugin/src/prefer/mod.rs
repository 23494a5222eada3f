//! `prefer_resident`: gives a router's scores to the core's rule, which may put experts that are in memory in the
//! place of some that are not.
//!
//! ggml asks about the nodes that use weights before it places the others. So a served product [marks](note_product) the
//! sort that gives its ids, and we claim that when we are asked. We have ggml compute it, and then [change](apply) the
//! ids. llama.cpp's own nodes derive the weights from those. With the setting off, nothing is marked.

mod cpu;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::host::{Node, Op};
use crate::models::{self, ModelId, Role, SET_LAYERS, Served};
use crate::router_form::{Form, Route, sort_behind};
use crate::{engines, messages};

/// What a sort needs to know when it is computed. It is kept in the node, and so lasts just as long as its graph.
#[derive(Clone, Copy)]
pub struct Mark {
    model: ModelId,
    layer: u32,
    choices: u32,
    /// The tokens that entered the model. The last layer has only those whose logits are wanted.
    pass_tokens: u32,
}

impl Mark {
    pub fn on(node: Node<'_>) -> Option<Self> {
        let [model, layer, choices, pass_tokens] = node.note_on_sort()?;
        Some(Self { model: ModelId(model), layer, choices, pass_tokens })
    }
}

/// Marks the sort behind a served product's ids, if the setting is on.
pub fn note_product(Served { model, role }: Served, product: Node<'_>) {
    let Role::Experts { layer, .. } = role else { return };
    let is_on = models::with(model, |model| model.settings.config.prefer_resident > 0.0).unwrap_or(false);
    let is_unmarked = |ids: &Node<'_>| is_on && Mark::on(ids.owner()).is_none_or(|mark| mark.layer != layer);
    let Some(ids) = product.source(2).filter(is_unmarked) else { return };
    let choices = ids.extent(0) as u32;
    match examine(model, layer, ids) {
        // SAFETY: the ids come from a sort, and ggml is placing their graph on this thread.
        Ok(pass_tokens) => unsafe { product.write_note_on_sort([model.0, layer, choices, pass_tokens]) },
        // A later graph may differ, as for an image's embeddings. Its sort is left unmarked, and so stays exact.
        Err(reason) => drop(models::with(model, |model| {
            model.routes.entry(layer).or_insert_with(|| Route::Unknown(reason.to_string()));
        })),
    }
}

/// Learns the layer's form if this is its first graph, and gives the tokens of the pass.
fn examine(model: ModelId, layer: u32, ids: Node<'_>) -> Result<u32> {
    let sort = sort_behind(ids)?;
    ensure!(Mark::on(sort).is_none(), "it also chooses another layer's experts");
    let tokens = pass_tokens(sort).context("its input does not come from the tokens' embeddings")?;
    if !models::with(model, |model| model.routes.contains_key(&layer))? {
        cpu::decline_marked_sorts()?;
        // SAFETY: a graph is being built on the model.
        let form = Arc::new(unsafe { Form::of(sort) }?);
        models::with(model, |model| model.routes.insert(layer, Route::Known { form, is_claimed: false }))?;
    }
    Ok(tokens)
}

/// Searches back from a sort, to the nearest one that is marked or else to the look-up of the tokens.
fn pass_tokens(sort: Node<'_>) -> Option<u32> {
    let is_embedding = |table: Node<'_>| {
        table.is_weight()
            && (table.name() == "token_embd.weight" || table.name().ends_with("embed_tokens.weight"))
    };
    let (mut queue, mut seen) = (VecDeque::from([sort]), HashSet::new());
    while let Some(node) = queue.pop_front() {
        if let Some(mark) = Mark::on(node) {
            return Some(mark.pass_tokens);
        }
        if node.op() == Op::GetRows && node.source(0).is_some_and(is_embedding) {
            return Some(node.extent(1) as u32);
        }
        queue.extend(node.all_sources().filter(|source| seen.insert(std::ptr::from_ref(&**source))));
    }
    None
}

/// Whether it is a marked sort. ggml asks us only if it has given the node to no other backend.
pub fn claims(node: Node<'_>) -> bool {
    let Some(Mark { model, layer, .. }) = Mark::on(node) else { return false };
    let _ = models::with(model, |model| {
        if let Some(Route::Known { is_claimed, .. }) = model.routes.get_mut(&layer) {
            *is_claimed = true;
        }
    });
    true
}

/// For a context that has just been made: refuses it unless the rule will reach each served layer of its graphs.
pub fn check_routers(id: ModelId) -> Result<()> {
    let (notice, routes) =
        models::with(id, |model| (model.settings.config.preference_notice(), model.routes.clone()))?;
    for (layer, route) in &routes {
        let reason = match route {
            Route::Known { is_claimed: true, .. } => continue,
            Route::Known { .. } => "llama.cpp computes it on another backend",
            Route::Unknown(reason) => reason,
        };
        bail!(
            "prefer_resident cannot follow the router of blk.{}: {reason}; leave it out",
            layer % SET_LAYERS
        );
    }
    if let Some(notice) = notice.filter(|_| !routes.is_empty()) {
        messages::say_once(notice);
    }
    Ok(())
}

/// Tells generation from prompts, for one context. A pass is generation if it has one token, unless that token is
/// the rest of a prompt that did not fit in the pass before.
#[derive(Default, Clone, Copy)]
pub enum Phase {
    #[default]
    Open,
    /// A pass of several tokens has given no logits.
    PromptGoesOn,
    /// The prompt's last token has reached this layer.
    EndOfPrompt(u32),
}

impl Phase {
    /// Call it for each marked sort, in order. `rows` are the tokens of its layer.
    fn is_generation(&mut self, Mark { layer, pass_tokens, .. }: Mark, rows: usize) -> bool {
        let is_single = pass_tokens == 1;
        *self = match *self {
            _ if !is_single && rows == 0 => Self::PromptGoesOn,
            Self::PromptGoesOn if is_single => Self::EndOfPrompt(layer),
            Self::EndOfPrompt(earlier) if is_single && earlier < layer => Self::EndOfPrompt(layer),
            _ => Self::Open,
        };
        is_single && matches!(self, Self::Open)
    }
}

/// Changes the ids of a marked sort, if its pass is generation.
///
/// # Safety
///
/// The sort has just had its turn in a split that is being computed.
pub unsafe fn apply(sort: Node<'_>, mark: Mark, phase: &mut Phase) -> Result<()> {
    if !phase.is_generation(mark, sort.extent(1)) || !sort.is_to_be_computed() || sort.extent(1) != 1 {
        return Ok(());
    }
    let Some((form, source)) = form_of(mark.model, mark.layer)?.zip(sort.source(0)) else { return Ok(()) };
    let mut sorted = Vec::new();
    // SAFETY: the caller's promise. A sort does not work in place, and ggml has copied a GPU's scores to the host.
    let ids = unsafe {
        source.read_floats(&mut sorted);
        sort.ids_mut()
    };
    let [scores, weights] = form.scores_and_weights(&sorted);
    let choices = &mut ids[..mark.choices as usize];
    Ok(engines::of(mark.model)?.engine.prefer_resident(mark.layer, &scores, &weights, choices)?)
}

/// The same for one token's guessed scores, so that an expert is not read ahead only to be replaced.
pub fn apply_to_guesses(Served { model, role }: Served, sorted: &[f32], guesses: &mut [u32]) -> Result<()> {
    if let Role::Experts { layer, .. } = role
        && let Some(form) = form_of(model, layer)?
    {
        let [scores, weights] = form.scores_and_weights(sorted);
        engines::of(model)?.engine.foresee_preference(layer, &scores, &weights, guesses)?;
    }
    Ok(())
}

fn form_of(model: ModelId, layer: u32) -> Result<Option<Arc<Form>>> {
    models::with(model, |model| match model.routes.get(&layer) {
        Some(Route::Known { form, .. }) => Some(form.clone()),
        _ => None,
    })
}
