//! What llama.cpp allocates to run a model, estimated from the model's keys.

use super::Keys;

/// A key that is missing counts as 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ContextShape {
    /// The longest context that the model was trained on.
    pub trained_tokens: u64,
    /// The F16 keys and values of one token, in the layers that attend to the whole context.
    pub cache_bytes_per_token: u64,
    /// What one sequence keeps in the other layers: their sliding windows, or their recurrent states.
    pub state_bytes: u64,
    /// The intermediate results for one token of a batch, without those of attention.
    pub working_bytes_per_token: u64,
    /// The heads of attention.
    pub heads: u64,
    /// A layer's experts for each that a token chooses.
    pub sparsity: u64,
    /// The products of attention between two tokens, in the layers that attend to the whole context.
    pub products_per_pair: u64,
}

impl ContextShape {
    pub(in crate::checkpoint) fn of(keys: &Keys<'_>) -> Self {
        const MAX_LAYERS: usize = 4096;
        let number = |key: &str| keys.optional::<u32>(key).ok().flatten().map(f64::from);
        // Some keys have a value for each layer.
        let each_layer = |key: &str| keys.array::<u32>(key, 1..=MAX_LAYERS).ok();
        let largest = |key| number(key).or_else(|| each_layer(key)?.into_iter().max().map(f64::from));
        let size = |key| largest(key).unwrap_or(0.0);
        let share_not_zero = |key| {
            each_layer(key)
                .map(|all| all.iter().filter(|&&value| value > 0).count() as f64 / all.len() as f64)
        };

        let [layers, width, heads] = ["block_count", "embedding_length", "attention.head_count"].map(size);
        let attending = share_not_zero("attention.head_count_kv")
            .unwrap_or(1.0 / number("full_attention_interval").unwrap_or(1.0).max(1.0));
        let length = |key| number(key).unwrap_or(width / heads.max(1.0));
        // Latent attention keeps no values.
        let values =
            if keys.contains("attention.key_length_mla") { 0.0 } else { length("attention.value_length") };
        let head_width = length("attention.key_length") + length("attention.value_length");
        let per_head = 2.0 * (length("attention.key_length") + values);
        let cache = layers * attending * largest("attention.head_count_kv").unwrap_or(heads) * per_head;

        let window = size("attention.sliding_window");
        let pattern = "attention.sliding_window_pattern";
        let by_period = number(pattern).map(|period| 1.0 - 1.0 / period.max(1.0));
        let sliding = if window > 0.0 { share_not_zero(pattern).or(by_period).unwrap_or(0.5) } else { 0.0 };
        let state = size("ssm.inner_size") * (size("ssm.state_size") + size("ssm.conv_kernel"))
            + heads * size("kda.head_dim").powi(2);
        let recurrent = if attending < 1.0 { 1.0 - attending } else { 1.0 };

        let expert_width = largest("expert_feed_forward_length").unwrap_or(size("feed_forward_length"));
        let for_experts = size("expert_used_count") * (2.0 * width + expert_width);
        let working_floats = for_experts.max(2.0 * size("feed_forward_length")) + 6.0 * width;
        Self {
            trained_tokens: size("context_length") as u64,
            cache_bytes_per_token: (cache * (1.0 - sliding)) as u64,
            state_bytes: (cache * sliding * window + 4.0 * layers * recurrent * state) as u64,
            working_bytes_per_token: (4.0 * working_floats) as u64,
            heads: heads as u64,
            sparsity: (size("expert_count") / size("expert_used_count").max(1.0)) as u64,
            products_per_pair: (layers * attending * (1.0 - sliding) * heads * head_width) as u64,
        }
    }

    /// The cache of one sequence of so many tokens.
    pub fn cache_bytes(&self, tokens: u64) -> u64 {
        self.cache_bytes_per_token.saturating_mul(tokens).saturating_add(self.state_bytes)
    }

    /// What must fit beside the weights, for llama.cpp to be left to run a model alone.
    pub fn bytes_with_pass(&self, context_tokens: u64, pass_tokens: u64) -> u64 {
        self.cache_bytes(context_tokens)
            .saturating_add(self.working_bytes(pass_tokens.min(context_tokens), 0))
    }

    /// The intermediate results of a batch, with its mask over a full context.
    pub fn working_bytes(&self, batch_tokens: u64, context_tokens: u64) -> u64 {
        const MASK_BYTES: u64 = 6;
        let per_token =
            self.working_bytes_per_token.saturating_add(context_tokens.saturating_mul(MASK_BYTES));
        per_token.saturating_mul(batch_tokens)
    }
}
