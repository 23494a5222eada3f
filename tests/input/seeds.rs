//! A small valid input in each form, laid out as [`crate::readers`] expects.

use std::io::Write;

use serde_json::{Map, Value, json};

use crate::readers::NEXT_FILE;

enum Key {
    Number(u32),
    Numbers(&'static [u64]),
    Text(&'static str),
    Texts(&'static [&'static str]),
}

use Key::{Number, Numbers, Text, Texts};

/// A name, dimensions and a ggml type.
type GgufTensor = (String, Vec<u64>, u32);

fn gguf_file(architecture: &'static str, keys: &[&[(&str, Key)]], tensors: &[GgufTensor]) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let array = |kind: u8, len: usize| [[9, 0, 0, 0, kind, 0, 0, 0], (len as u64).to_le_bytes()].concat();
    let first = ("general.architecture", Text(architecture));
    let keys: Vec<_> = [&first].into_iter().chain(keys.iter().copied().flatten()).collect();
    let mut bytes = b"GGUF\x03\0\0\0".to_vec();
    bytes.extend([tensors.len(), keys.len()].into_iter().flat_map(usize::to_le_bytes));
    for (name, value) in keys {
        let is_global = ["general.", "split.", "tokenizer."].iter().any(|prefix| name.starts_with(prefix));
        bytes.extend(if is_global { string(name) } else { string(&format!("{architecture}.{name}")) });
        bytes.extend(match value {
            Number(number) => [4, *number].map(u32::to_le_bytes).concat(),
            Numbers(all) => {
                array(10, all.len()).into_iter().chain(all.iter().flat_map(|n| n.to_le_bytes())).collect()
            }
            Text(text) => [vec![8, 0, 0, 0], string(text)].concat(),
            Texts(all) => {
                array(8, all.len()).into_iter().chain(all.iter().flat_map(|text| string(text))).collect()
            }
        });
    }
    for (offset, (name, dims, kind)) in (0u64..).step_by(1 << 16).zip(tensors) {
        bytes.extend(string(name).into_iter().chain((dims.len() as u32).to_le_bytes()));
        bytes.extend(dims.iter().flat_map(|dim| dim.to_le_bytes()));
        bytes.extend(kind.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
    }
    bytes
}

pub fn gguf() -> Vec<Vec<u8>> {
    let tensor = |name: &str, dims: &[u64], kind| (name.to_owned(), dims.to_vec(), kind);
    let experts = |ending: &str, dims: &[u64]| {
        ["gate", "up", "down"].map(|name| tensor(&format!("blk.0.ffn_{name}{ending}.weight"), dims, 8))
    };
    let ple = [
        ("ple.layers", Numbers(&[1])),
        ("ple.ngram_size", Number(3)),
        ("ple.heads_per_ngram", Number(1)),
        ("ple.layer_multipliers", Numbers(&[3, 5, 7])),
        ("ple.head_vocab_sizes", Numbers(&[5, 7])),
        ("ple.head_offsets", Numbers(&[0, 5])),
    ];
    let qwen = [("ple.eos_token_id", Number(1)), ("tokenizer.ggml.tokens", Texts(&["a", "b", "c"]))];
    let engram = [
        ("engram.layer_ids", Numbers(&[1])),
        ("engram.token_map", Numbers(&[0, 1, 1])),
        ("engram.pad_id", Number(1)),
        ("engram.multipliers", Numbers(&[3, 5, 7, 9])),
    ];
    let published = [
        ("engram.encoding", Text("e4m3_e8m0_32_row264")),
        ("engram.primes", Numbers(&[2; 24])),
        ("engram.rows", Numbers(&[48])),
    ];
    let per_layer = [
        ("engram.key_length", Number(32)),
        ("engram.max_ngram_size", Number(4)),
        ("engram.head_count", Number(1)),
        ("engram.primes", Numbers(&[2, 3, 5])),
        ("engram.offsets", Numbers(&[0, 2, 5])),
    ];
    let shared = [("engram.token_map", Numbers(&[0, 1, 1])), ("engram.pad_token_id", Number(2))];
    let routing =
        [("expert_used_count", Number(2)), ("block_count", Number(2)), ("nextn_predict_layers", Number(1))];
    let split = |number| [("split.count", Number(2)), ("split.no", Number(number))];
    let joined = [tensor("per_layer_token_embd.weight", &[32, 12], 2)];
    let heads = [0, 1].map(|head| tensor(&format!("ple_ngram_embd.{head}.weight"), &[256, 7], 12));
    let merged = experts("_exps", &[32, 32, 4]);
    let norm = tensor("output_norm.weight", &[1], 0);
    let padded = [
        tensor("blk.1.ffn_up_exps.weight", &[32, 20, 4], 8),
        tensor("blk.1.ffn_down_exps.weight", &[32, 32, 4], 8),
        tensor("blk.1.ffn_down_exps.bias", &[32, 4], 0),
    ];
    vec![
        gguf_file("qwen4exp", &[&ple, &qwen], &joined),
        gguf_file("qwen4moe", &[&ple, &qwen], &heads),
        gguf_file(
            "deepseek41",
            &[&engram, &published],
            &[tensor("blk.1.engram_embd.weight", &[264, 48], 24)],
        ),
        gguf_file("deepseek41", &[&engram, &per_layer], &[tensor("blk.1.engram_embd.weight", &[32, 10], 8)]),
        gguf_file("deepseek41", &[&ple, &shared], &joined),
        // Tensors lie 65,536 bytes apart, which these two fill.
        gguf_file(
            "qwen4exp",
            &[&ple, &qwen],
            &[tensor("per_layer_token_embd.weight", &[32, 2048], 43), norm.clone()],
        ),
        gguf_file(
            "deepseek41",
            &[&ple, &shared],
            &[tensor("per_layer_token_embd.weight", &[32, 1985], 43), norm],
        ),
        gguf_file("qwen4exp", &[&ple, &qwen[..1]], &[tensor("per_layer_token_embd.weight", &[256, 12], 23)]),
        gguf_file("gemma3n", &[], &joined),
        gguf_file(
            "qwen4exp",
            &[&ple, &qwen],
            &[&joined[..], &[tensor("per_layer_token_embd.scale", &[12], 0)], &merged].concat(),
        ),
        gguf_file("llama", &[&routing], &padded),
        gguf_file("grovemoe", &[&routing], &[merged.clone(), experts("_chexps", &[32, 32, 2])].concat()),
        gguf_file("llama", &[], &[experts(".0", &[32, 32]), experts(".1", &[32, 32])].concat()),
        [gguf_file("llama", &[&split(0)], &merged[..1]), gguf_file("llama", &[&split(1)], &merged[1..])]
            .join(NEXT_FILE),
    ]
}

/// A name, a dtype and a shape.
type Tensor<'a> = (&'a str, &'a str, &'a [u64]);

/// The payload starts with the f32 1.0, which is a scale if the first tensor is one.
fn safetensors_file(prefix: &str, tensors: &[Tensor<'_>]) -> Vec<u8> {
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut end = 0;
    for (name, dtype, shape) in tensors {
        let size = [("I64", 8), ("F32", 4), ("I32", 4), ("F16", 2)]
            .iter()
            .find(|(name, _)| dtype.ends_with(name))
            .map_or(1, |of| of.1);
        let start = end;
        end += size * shape.iter().product::<u64>();
        header[format!("{prefix}{name}")] =
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
    }
    [header.to_string().as_bytes(), b"\0", &1f32.to_le_bytes()].concat()
}

fn folder(
    config: &Value,
    tokenizer: &str,
    prefix: &str,
    first: &[Tensor<'_>],
    second: &[Tensor<'_>],
) -> Vec<u8> {
    let weight_map = [(first, "a"), (second, "b")].into_iter().flat_map(|(tensors, file)| {
        tensors.iter().map(move |(name, ..)| (format!("{prefix}{name}"), file.into()))
    });
    let index = json!({ "weight_map": weight_map.collect::<Map<_, _>>() }).to_string();
    let index = if second.is_empty() { "" } else { &index };
    let [first, second] = [first, second].map(|tensors| safetensors_file(prefix, tensors));
    [config.to_string().as_bytes(), tokenizer.as_bytes(), index.as_bytes(), &first, &second].join(NEXT_FILE)
}

pub fn safetensors() -> Vec<Vec<u8>> {
    const FP8: &str = "F8_E4M3";
    let qwen = json!({ "model_type": "qwen4_exp", "text_config": {
        "vocab_size": 9, "eos_token_id": [1], "ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_size": 3, "seed": 7,
        "heads_per_ngram": 1, "ngram_vocab_size_base": 5, "make_ngram_vocab_size_divisible_by": 4, "split_ngram_parts": 2,
    }});
    let table = |first: &[Tensor<'_>], second: &[Tensor<'_>]| {
        folder(&qwen, "", "layers.0.ple.ple_embedding.ngram_embedding.", first, second)
    };
    let constants: [Tensor<'_>; 2] =
        [("layer_multipliers", "I64", &[3]), ("ngram_embedding.weight", "F16", &[12, 16])];
    let deepseek = json!({
        "model_type": "deepseek_v41", "engram_layer_ids": [1], "engram_max_ngram_size": 3, "engram_n_heads": 1,
        "engram_head_dim": 32, "engram_vocab_size": 5, "engram_num_embeddings": [12],
        "engram_compressed_vocab_size": 3, "engram_pad_token_id": 2,
    });
    let tokenizer = r#"{"model":{"vocab":{"a":0,"ĠA":1,"Ã©":2}},"added_tokens":[{"id":3,"content":"<s>"}]}"#;
    let engram: [Tensor<'_>; 2] = [("weight", FP8, &[12, 32]), ("scale", "F8_E8M0", &[12, 1])];
    let routing =
        json!({ "num_experts": 2, "moe_k": [1], "quantization_config": { "weight_block_size": [4, 4] } });
    let experts =
        |first: &[Tensor<'_>], second: &[Tensor<'_>]| folder(&routing, "", "layers.0.mlp.", first, second);
    vec![
        table(
            &[("weight_scale", "F32", &[]), ("shard_0.weight", FP8, &[6, 16])],
            &[("shard_1.weight", FP8, &[6, 16])],
        ),
        table(&[("weight_scale", "BF16", &[12, 1]), ("weight", FP8, &[12, 16])], &[]),
        table(
            &[("weight_scale_2", "F32", &[1]), ("weight", "U8", &[12, 8]), ("weight_scale", FP8, &[12, 1])],
            &[],
        ),
        folder(&qwen, "", "layers.0.ple.ple_embedding.", &constants, &[]),
        folder(&deepseek, tokenizer, "layers.1.engram.embed.", &engram, &[]),
        folder(
            &deepseek,
            tokenizer,
            "layers.1.engram.embed.",
            &[("weight", "I8", &[12, 16]), ("weight_scale", "U8", &[12, 1])],
            &[],
        ),
        folder(&json!({}), "", "embed_tokens_per_layer.", &[("weight", "BF16", &[3, 8])], &[]),
        folder(
            &json!({ "num_experts_per_layer": { "0": 1 } }),
            "",
            "layers.0.mlp.experts.0.",
            &[("w3.qweight", "I32", &[8, 1]), ("w3.scales", "F16", &[1, 8]), ("w3.qzeros", "I32", &[1, 1])],
            &[
                ("w2.qweight", "I32", &[1, 8]),
                ("w2.scales", "F16", &[1, 8]),
                ("w2.qzeros", "I32", &[1, 1]),
                ("w2.g_idx", "I32", &[8]),
            ],
        ),
        folder(
            &json!({ "model_type": "ernie", "moe_num_experts": [1, 1] }),
            "",
            "layers.0.mlp.experts.",
            &[
                ("0.w3.weight", "BF16", &[4, 8]),
                ("0.w2.weight", "BF16", &[8, 4]),
                ("1.w2.weight", "BF16", &[8, 2]),
            ],
            &[],
        ),
        folder(
            &routing,
            "",
            "layers.0.moe.",
            &[
                ("up_proj.weight_packed", "I32", &[2, 8, 1]),
                ("up_proj.weight_scale", "F16", &[2, 8, 1]),
                ("up_proj.weight_zero_point", "I32", &[2, 1, 1]),
            ],
            &[("down_proj.weight", "BF16", &[2, 8, 8])],
        ),
        experts(
            &[("experts.0.w3.weight", "BF16", &[4, 8]), ("experts.0.w2.weight", "BF16", &[8, 4])],
            &[("experts.1.w3.weight", "BF16", &[4, 8]), ("experts.1.w2.weight", "BF16", &[8, 4])],
        ),
        experts(
            &[
                ("experts.gate_up_proj", FP8, &[2, 8, 8]),
                ("experts.gate_up_proj_scale_inv", "F32", &[2, 2, 2]),
                ("experts.down_proj", FP8, &[2, 8, 4]),
                ("experts.down_proj_scale_inv", "F32", &[2, 2, 1]),
                ("chunk_experts.gate_up_proj", "BF16", &[1, 8, 8]),
                ("chunk_experts.down_proj", "BF16", &[1, 8, 4]),
            ],
            &[],
        ),
    ]
}

pub fn config() -> Vec<Vec<u8>> {
    let own = "pipeline = 'p.toml'\nmemory.host_budget = '4GiB'\n[experts]\nslots = 8\ncache_mib = 64\n";
    [
        [include_str!("../../configs/default.toml"), include_str!("../../pipelines/inline.toml")],
        [include_str!("../../configs/buffered.toml"), include_str!("../../pipelines/fused.toml")],
        [own, include_str!("../../pipelines/staged.toml")],
    ]
    .map(|files| files.map(str::as_bytes).join(NEXT_FILE))
    .into()
}

pub fn text() -> Vec<Vec<u8>> {
    let texts = [crate::saved::TOKENS, crate::saved::MASKS, crate::saved::TRACES].concat();
    let plain = texts.iter().map(|text| text.as_bytes().to_vec());
    plain.chain([gzip(b"5 0 17"), crate::saved::utf16("\u{feff}5 0 17", u16::to_le_bytes)]).collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
#[ignore = "prepares fuzz/corpus for cargo-fuzz"]
fn write_corpus() {
    for (target, seeds) in [
        ("gguf", gguf()),
        ("safetensors", safetensors()),
        ("config", config()),
        ("text", text()),
        ("disk_cache", disk_cache()),
    ] {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/corpus").join(target);
        std::fs::create_dir_all(&folder).unwrap();
        for (number, seed) in seeds.iter().enumerate() {
            std::fs::write(folder.join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

/// One change in each part of the file: the header, the journal, a directory, a record, and the usage.
pub fn disk_cache() -> Vec<Vec<u8>> {
    let change = |offset: u16| [&offset.to_le_bytes()[..], &[8; 9]].concat();
    [20, 4096, 8192, 12_300, 57_344].map(change).into()
}
