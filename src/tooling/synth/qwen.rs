//! A Hugging Face folder with Qwen's PLE table, sharded over several files.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Blueprint, Pattern, Piece};
use crate::checkpoint::folder::ModelConfig;
use crate::checkpoint::qwen::Geometry;
use crate::error::Result;

const PREFIX: &str = "model.language_model.layers.1.ple.ple_embedding";
const PUBLISHED_BASE: u64 = 20_000_000;
/// BF16 0x3951.
const PUBLISHED_SCALE: [u8; 2] = [0x51, 0x39];
const PARTS: u64 = 128;
const SHARDS_PER_FILE: usize = 16;

/// The published shape, with any number of rows.
#[derive(Debug, Clone)]
pub struct Qwen {
    /// About how large the table is, or `None` for the published size.
    pub table_bytes: Option<u64>,
    /// BF16 rows instead of FP8.
    pub bf16: bool,
    /// The seed of the random contents.
    pub seed: u64,
}

struct Tensor {
    name: String,
    dtype: &'static str,
    shape: Vec<u64>,
    data: Piece,
}

impl Qwen {
    /// Lays out its files.
    pub fn blueprint(&self) -> Result<Blueprint> {
        let (dtype, pattern, row_bytes) =
            if self.bf16 { ("BF16", Pattern::Bf16, 320) } else { ("F8_E4M3", Pattern::Fp8, 160) };
        let base = self.table_bytes.map_or(PUBLISHED_BASE, |bytes| (bytes / (16 * row_bytes)).max(2));
        let json = json!({
            "model_type": "qwen4_exp",
            "text_config": {
                "model_type": "qwen4_exp_text", "vocab_size": 248_320, "eos_token_id": 248_044, "hidden_size": 2560,
                "ple_layer_ids": [2], "ple_embed_dim": 2560, "ngram_size": 3, "heads_per_ngram": 8,
                "ngram_vocab_size_base": base, "make_ngram_vocab_size_divisible_by": 128, "split_ngram_parts": PARTS,
            },
        });
        let config = ModelConfig::parse("config.json".as_ref(), &json.to_string())?;
        let geometry = Geometry::derive(&config)?.remove(0);

        let tensor =
            |name: &str, dtype, shape, data| Tensor { name: format!("{PREFIX}.{name}"), dtype, shape, data };
        let constants = |name, values: &[u64]| {
            let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            tensor(name, "I64", vec![values.len() as u64], Piece::Literal(bytes))
        };
        let mut small = vec![
            constants("layer_multipliers", &geometry.hash.multipliers),
            constants("ngram_heads_vocab_sizes", &geometry.hash.head_sizes),
            constants("ngram_heads_offsets", &geometry.hash.head_offsets),
        ];
        if !self.bf16 {
            small.push(tensor(
                "ngram_embedding.weight_scale",
                "BF16",
                vec![1],
                Piece::Literal(PUBLISHED_SCALE.into()),
            ));
        }
        let rows = geometry.padded_rows() / PARTS;
        let mut groups = vec![small];
        for first in (0..PARTS).step_by(SHARDS_PER_FILE) {
            let shard = |number| {
                let data = Piece::Generated { len: rows * row_bytes, pattern };
                tensor(&format!("ngram_embedding.shard_{number}.weight"), dtype, vec![rows, 160], data)
            };
            groups.push((first..).take(SHARDS_PER_FILE).map(shard).collect());
        }

        let mut files = Vec::new();
        let mut weight_map = BTreeMap::new();
        let count = groups.len();
        for (number, tensors) in (1..).zip(groups) {
            let name = format!("model-{number:05}-of-{count:05}.safetensors");
            weight_map.extend(tensors.iter().map(|tensor| (tensor.name.clone(), name.clone())));
            files.push((name, safetensors(tensors)));
        }
        for (name, json) in
            [("config.json", json), ("model.safetensors.index.json", json!({ "weight_map": weight_map }))]
        {
            files.push((name.into(), vec![Piece::Literal(format!("{json:#}\n").into())]));
        }
        Ok(Blueprint { seed: self.seed, files })
    }
}

fn safetensors(tensors: Vec<Tensor>) -> Vec<Piece> {
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut end = 0;
    for Tensor { name, dtype, shape, data } in &tensors {
        header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + data.len()] });
        end += data.len();
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let start = [Piece::Literal((header.len() as u64).to_le_bytes().into()), Piece::Literal(header)];
    start.into_iter().chain(tensors.into_iter().map(|tensor| tensor.data)).collect()
}
