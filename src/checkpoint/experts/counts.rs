//! How many experts config.json says that each layer has.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::checkpoint::folder::ModelConfig;

const KEYS: [&str; 4] = ["n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"];

#[derive(Deserialize)]
#[serde(untagged)]
enum Counts {
    Same(u32),
    /// By layer, with 0 for a dense one.
    List(Vec<u32>),
    /// From a layer's number, as text.
    Map(BTreeMap<String, u32>),
}

pub(super) struct StatedCounts {
    /// The most exact comes first.
    counts: Vec<Counts>,
    /// ERNIE VL numbers its vision experts on from its text experts, of which it has so many.
    pub text_experts: Option<u32>,
}

impl StatedCounts {
    pub fn of(config: &ModelConfig, family: &str) -> Self {
        let pair = |key| config.hint::<[u32; 2]>(key).filter(|_| family.starts_with("ernie"));
        let text_experts = pair("moe_num_experts")
            .map(|[text, _]| text)
            .or_else(|| pair("moe_intermediate_size").and_then(|_| config.hint("moe_num_experts")));
        let by_layer = KEYS.into_iter().filter_map(|key| config.hint(&format!("{key}_per_layer")));
        let others = KEYS.into_iter().filter_map(|key| config.hint(key));
        let counts = text_experts.map(Counts::Same).into_iter().chain(by_layer).chain(others).collect();
        Self { counts, text_experts }
    }

    /// It is 0 if the config does not say.
    pub fn in_layer(&self, layer: u32) -> u32 {
        let stated = |counts: &Counts| match counts {
            Counts::Same(count) => Some(*count),
            Counts::List(counts) => counts.get(layer as usize).copied(),
            Counts::Map(counts) => counts.get(&layer.to_string()).copied(),
        };
        self.counts.iter().find_map(stated).unwrap_or(0)
    }
}
