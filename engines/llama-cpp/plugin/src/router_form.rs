//! Recognises the routers that llama.cpp's `build_moe_ffn` makes, by the nodes that lead to a layer's ids.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::host::gpu::{Gpu, download};
use crate::host::{Node, Op};

/// What the graphs have shown of a served layer's router.
#[derive(Clone)]
pub enum Route {
    Known {
        form: Arc<Form>,
        is_claimed: bool,
    },
    /// With the reason.
    Unknown(String),
}

/// How the scores that a router sorts are related to the weights that it gives its experts.
pub enum Form {
    /// The weights are a softmax of the chosen scores.
    Logits,
    /// The weights are in proportion to the scores, less any bias that is only for choosing.
    Weights { bias: Option<Vec<f32>> },
}

/// The node that sorts the scores, and so gives these ids.
pub fn sort_behind(ids: Node<'_>) -> Result<Node<'_>> {
    let sort = ids.owner();
    let is_sort = matches!(sort.op_name().to_bytes(), b"ARGSORT" | b"TOP_K");
    ensure!(
        is_sort && ids.is_start_of_each_row_of(sort),
        "its ids come from {}, not from a sort",
        describe(sort)
    );
    Ok(sort)
}

impl Form {
    /// # Safety
    ///
    /// The model is loaded.
    pub unsafe fn of(sort: Node<'_>) -> Result<Self> {
        let mut scores = first_source(sort)?;
        ensure!(scores.is_float_matrix(), "it sorts {}, which is not a matrix of floats", describe(scores));
        let experts = scores.extent(0);
        // The experts outside the chosen groups have been given negative infinity.
        if scores.name().starts_with("ffn_moe_probs_masked-") {
            for expected in [c"RESHAPE", c"SET_ROWS", c"GET_ROWS", c"RESHAPE"] {
                ensure!(scores.op_name() == expected, "it chooses groups with {}", describe(scores));
                scores = first_source(scores)?;
            }
        }
        let mut bias = None;
        if scores.name().starts_with("ffn_moe_probs_biased-") && scores.op_name() == c"ADD" {
            // SAFETY: the caller's promise.
            let values = scores.source(1).and_then(|weight| unsafe { read_bias(weight, experts) });
            bias = Some(values.with_context(|| format!("the bias of {} cannot be read", describe(scores)))?);
            scores = first_source(scores)?;
        }
        // llama.cpp takes the weights from the node of this name.
        let gives_weights = scores.name().starts_with("ffn_moe_probs-");
        match scores.function_name().to_bytes() {
            b"SOFT_MAX" | b"SIGMOID" | b"SQRT" if gives_weights => Ok(Self::Weights { bias }),
            b"MUL_MAT" | b"ADD" if gives_weights && bias.is_none() => Ok(Self::Logits),
            _ => bail!("it chooses by {}, which is not a known form", describe(scores)),
        }
    }

    /// One token's scores and weights, on one scale.
    pub fn scores_and_weights<'a>(&self, sorted: &'a [f32]) -> [Cow<'a, [f32]>; 2] {
        match self {
            Self::Logits => {
                let largest = sorted.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                // An expert outside the chosen groups must stay marked.
                let weight = |&logit: &f32| if logit.is_finite() { (logit - largest).exp() } else { logit };
                let weights: Cow<'_, [f32]> = sorted.iter().map(weight).collect();
                [weights.clone(), weights]
            }
            Self::Weights { bias: None } => [sorted.into(), sorted.into()],
            Self::Weights { bias: Some(bias) } => {
                [sorted.into(), sorted.iter().zip(bias).map(|(score, bias)| score - bias).collect()]
            }
        }
    }
}

/// # Safety
///
/// The model is loaded.
unsafe fn read_bias(weight: Node<'_>, experts: usize) -> Option<Vec<f32>> {
    if !weight.has_float_rows() || weight.shape != [experts as i64, 1, 1, 1] {
        return None;
    }
    let mut values = Vec::new();
    if weight.is_host_weight() {
        // SAFETY: the caller's promise, so a weight has its value.
        unsafe { weight.read_floats(&mut values) };
    } else {
        Gpu::holding(weight)?;
        values.resize(experts, 0.0);
        // SAFETY: as above, and it has that many floats.
        unsafe { download(weight.address(), &mut values) };
    }
    Some(values)
}

fn first_source(node: Node<'_>) -> Result<Node<'_>> {
    node.source(0).with_context(|| format!("{} is computed elsewhere", describe(node)))
}

fn describe(node: Node<'_>) -> String {
    let is_look_up = node.op() == Op::GetRows;
    let named = node.source(0).filter(|_| is_look_up).unwrap_or(node);
    format!("{} ({})", named.name(), node.function_name().to_string_lossy())
}
