//! What the processor does for one token of a model, and how long llama.cpp takes for that.

use std::collections::HashSet;

use understage::unstable::lab::StoredTensor;
use understage::unstable::{Application, ContextShape};

use super::processor::Processor;
use super::source::Contents;

/// ggml's time for one weight of a type, with Q4_K's as 1, from `tools/time_ggml_types.py`.
#[rustfmt::skip]
const COSTS: [(&str, f64); 25] = [
    ("F32", 1.8), ("F16", 1.3), ("BF16", 1.2), ("Q8_0", 1.6), ("Q6_K", 1.1), ("Q5_K", 1.4), ("Q5_1", 1.8),
    ("Q5_0", 1.7), ("Q4_K", 1.0), ("Q4_1", 1.7), ("Q4_0", 1.7), ("IQ4_XS", 1.5), ("IQ4_NL", 1.6), ("MXFP4", 1.7),
    ("Q3_K", 1.4), ("IQ3_S", 4.3), ("IQ3_XXS", 3.5), ("Q2_K", 0.9), ("IQ2_S", 2.3), ("IQ2_XS", 2.6),
    ("IQ2_XXS", 2.6), ("IQ1_M", 2.2), ("IQ1_S", 2.4), ("TQ2_0", 0.7), ("TQ1_0", 1.4),
];
const USUAL_COST: f64 = 1.7;

/// The rest are llama.cpp's times over those of our own loop, from `tools/bench_estimate.py`. These two are for a
/// product of Q4_K, and for streaming weights from memory.
const PRODUCT_FACTOR: f64 = 2.2;
const STREAM_FACTOR: f64 = 1.35;
/// A product of attention, beside one of Q4_K.
const ATTENTION_COST: f64 = 4.8;
/// What a token spends in each routed layer on small operations, and on threads that wait for each other.
const LAYER_SECONDS: f64 = 150e-6;

/// Tensors with these in their names are for images, sound or drafts.
const UNUSED: [&str; 5] = ["visual", "vision", "audio", "mtp", "nextn"];
const EMBEDDINGS: [&str; 3] = ["token_embd.weight", "embed_tokens.weight", "embed.weight"];
const OUTPUTS: [&str; 3] = ["output.weight", "lm_head.weight", "head.weight"];

#[derive(Default)]
pub struct Work {
    /// The weights that a generated token reads.
    bytes: f64,
    /// Their products, as so many of Q4_K.
    products: f64,
    /// Those among them for the logits, which only a prompt's last token needs.
    output_products: f64,
    layers: usize,
    context: ContextShape,
}

impl Work {
    /// `top_k` is for a model that does not say how many experts a token takes.
    pub fn of(Contents { checkpoint, tensors, .. }: &Contents, top_k: u32) -> Self {
        let served: HashSet<&str> = checkpoint.external_tensors().map(|tensor| tensor.name()).collect();
        let mut work = Self {
            layers: checkpoint.expert_banks().len(),
            context: Application::context_of(checkpoint).unwrap_or_default(),
            ..Self::default()
        };
        for bank in checkpoint.expert_banks().iter().chain(checkpoint.chunk_banks()) {
            let used = f64::from(bank.top_k().unwrap_or(top_k));
            for plane in bank.planes() {
                work.bytes += used * plane.bytes() as f64;
                work.products += used * products(plane.shape(), plane.encoding());
            }
        }

        let is_one_of = |names: [&str; 3], name: &str| {
            names.iter().any(|end| {
                name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
            })
        };
        // Without an output of its own, a model uses its embeddings for that.
        let has_output = tensors.iter().any(|tensor| is_one_of(OUTPUTS, &tensor.name));
        for StoredTensor { name, dims, encoding, range, .. } in tensors {
            let is_embedding = is_one_of(EMBEDDINGS, name);
            if served.contains(&**name)
                || is_embedding && has_output
                || UNUSED.iter().any(|word| name.contains(word))
            {
                continue;
            }
            work.bytes += (range.end - range.start) as f64;
            work.products += products(dims, encoding);
            if is_embedding || is_one_of(OUTPUTS, name) {
                work.output_products += products(dims, encoding);
            }
        }
        work
    }

    /// For one token that is generated after `context` others.
    pub fn token_seconds(&self, processor: &Processor, context: u64) -> f64 {
        let bytes = self.bytes + self.context.cache_bytes(context) as f64;
        let streaming = STREAM_FACTOR * bytes / processor.bytes_per_second;
        // The two overlap, but not wholly.
        streaming.hypot(product_seconds(processor, self.products + self.attention(context as f64)))
            + LAYER_SECONDS * self.layers as f64
    }

    pub fn prompt_seconds(&self, processor: &Processor, tokens: u64) -> f64 {
        let tokens = tokens as f64;
        product_seconds(
            processor,
            tokens * (self.products - self.output_products + self.attention(tokens / 2.0)),
        )
    }

    fn attention(&self, context: f64) -> f64 {
        ATTENTION_COST * self.context.products_per_pair as f64 * context
    }
}

fn product_seconds(processor: &Processor, products: f64) -> f64 {
    PRODUCT_FACTOR * products / processor.products_per_second
}

fn products(dims: &[u64], encoding: &str) -> f64 {
    let cost = COSTS.iter().find(|(name, _)| *name == encoding).map_or(USUAL_COST, |&(_, cost)| cost);
    cost * dims.iter().map(|&dim| dim as f64).product::<f64>()
}
