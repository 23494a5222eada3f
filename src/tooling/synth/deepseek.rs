//! A GGUF laid out like DeepSeek V4.1's published one: Q2 experts, then two Engram tables.

use super::{Blueprint, Pattern, Piece};
use crate::hash::constants::primes_from;

const VOCAB_SIZE: u32 = 129_280;
const COMPRESSED_VOCAB_SIZE: u32 = 99_092;
const LAYERS: [u32; 2] = [1, 14];
const PUBLISHED_BASE: u64 = 16_000_000;
#[rustfmt::skip]
const MULTIPLIERS: [u64; 8] = [
    76_632_096_046_245, 4_839_876_093_313, 35_959_672_319_349, 73_987_337_458_391,
    67_716_810_739_261, 51_510_806_800_915, 30_921_347_202_721, 82_619_226_485_591,
];

// ggml's ids of tensor types.
const Q2_K: (u32, Pattern) = (10, Pattern::Blocks(84, &[80, 82]));
const IQ2_XXS: (u32, Pattern) = (16, Pattern::Blocks(66, &[0]));
const I8: u32 = 24;
// GGUF's ids of metadata types.
const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
const U64: u32 = 10;

/// The published layout at any size. The token map is not the real one, which needs the tokenizer.
#[derive(Debug, Clone)]
pub struct DeepSeek {
    /// About how large the two tables are together, or `None` for the published size.
    pub table_bytes: Option<u64>,
    /// Layers with routed experts.
    pub expert_layers: u32,
    /// Experts in each.
    pub experts: u32,
    /// Experts routed for each token.
    pub top_k: u32,
    /// The hidden size, a multiple of 256.
    pub hidden: u32,
    /// An expert's width, a multiple of 256.
    pub ffn: u32,
    /// What the tensors' offsets are multiples of. Most GGUF files have 32.
    pub alignment: u32,
    /// The seed of the random contents.
    pub seed: u64,
}

struct Tensor {
    name: String,
    dims: Vec<u64>,
    /// ggml's id of its type.
    kind: u32,
    data: Piece,
}

impl DeepSeek {
    /// The sizes of the published file.
    pub fn published() -> Self {
        Self {
            table_bytes: None,
            expert_layers: 40,
            experts: 384,
            top_k: 6,
            hidden: 5120,
            ffn: 2304,
            alignment: 16384,
            seed: 0,
        }
    }

    /// A few megabytes.
    pub fn small() -> Self {
        Self {
            table_bytes: Some(8 << 20),
            expert_layers: 2,
            experts: 32,
            top_k: 8,
            hidden: 256,
            ffn: 256,
            ..Self::published()
        }
    }

    /// Lays out its file.
    pub fn blueprint(&self) -> Blueprint {
        let base = self.table_bytes.map_or(PUBLISHED_BASE, |bytes| (bytes / (48 * 264)).max(2));
        let primes: Vec<u32> = primes_from(base).take(48).map(|prime| prime as u32).collect();
        let rows: Vec<u32> = primes.chunks(24).map(|primes| primes.iter().sum()).collect();
        let token_map: Vec<u32> = (0..VOCAB_SIZE).map(|token| token % COMPRESSED_VOCAB_SIZE).collect();

        let keys = [
            ("general.architecture", text("deepseek41")),
            ("general.alignment", integer(self.alignment)),
            ("deepseek41.vocab_size", integer(VOCAB_SIZE)),
            ("deepseek41.num_hidden_layers", integer(self.expert_layers.max(LAYERS[1] + 1))),
            ("deepseek41.n_routed_experts", integer(self.experts)),
            ("deepseek41.num_experts_per_tok", integer(self.top_k)),
            ("deepseek41.hidden_size", integer(self.hidden)),
            ("deepseek41.moe_intermediate_size", integer(self.ffn)),
            ("deepseek41.engram.encoding", text("e4m3_e8m0_32_row264")),
            ("deepseek41.engram.layer_ids", array(U32, &LAYERS, u32::to_le_bytes)),
            ("deepseek41.engram.rows", array(U32, &rows, u32::to_le_bytes)),
            ("deepseek41.engram.primes", array(U32, &primes, u32::to_le_bytes)),
            ("deepseek41.engram.multipliers", array(U64, &MULTIPLIERS, u64::to_le_bytes)),
            ("deepseek41.engram.compressed_vocab_size", integer(COMPRESSED_VOCAB_SIZE)),
            ("deepseek41.engram.pad_id", integer(2)),
            ("deepseek41.engram.token_map", array(U32, &token_map, u32::to_le_bytes)),
        ];

        let mut tensors = Vec::new();
        let [hidden, ffn, experts] = [self.hidden, self.ffn, self.experts].map(u64::from);
        for layer in 0..self.expert_layers {
            for (name, (kind, pattern), columns, rows) in
                [("gate", IQ2_XXS, hidden, ffn), ("up", IQ2_XXS, hidden, ffn), ("down", Q2_K, ffn, hidden)]
            {
                let data = Piece::Generated {
                    len: columns / 256 * pattern.period() as u64 * rows * experts,
                    pattern,
                };
                let name = format!("blk.{layer}.ffn_{name}_exps.weight");
                tensors.push(Tensor { name, dims: vec![columns, rows, experts], kind, data });
            }
        }
        for (layer, rows) in LAYERS.into_iter().zip(rows.into_iter().map(u64::from)) {
            let data = Piece::Generated { len: 264 * rows, pattern: Pattern::EngramRows };
            let name = format!("blk.{layer}.engram_embd.weight");
            tensors.push(Tensor { name, dims: vec![264, rows], kind: I8, data });
        }

        let counts = [tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes());
        let mut header = [b"GGUF", &3u32.to_le_bytes(), counts.as_flattened()].concat();
        for (key, value) in keys {
            header.extend(string(key).into_iter().chain(value));
        }
        // The last tensor is not padded, so the file may end short of a sector.
        let mut pieces = Vec::new();
        let mut end = 0u64;
        for Tensor { name, dims, kind, data } in tensors {
            let offset = end.next_multiple_of(self.alignment.into());
            header.extend(string(&name).into_iter().chain((dims.len() as u32).to_le_bytes()));
            header.extend(
                dims.into_iter()
                    .flat_map(u64::to_le_bytes)
                    .chain(kind.to_le_bytes())
                    .chain(offset.to_le_bytes()),
            );
            pieces.push(Piece::Literal(vec![0; (offset - end) as usize]));
            end = offset + data.len();
            pieces.push(data);
        }
        header.resize(header.len().next_multiple_of(self.alignment as usize), 0);
        pieces.insert(0, Piece::Literal(header));
        Blueprint { seed: self.seed, files: vec![(String::new(), pieces)] }
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn text(value: &str) -> Vec<u8> {
    [STRING.to_le_bytes().into(), string(value)].concat()
}

fn integer(value: u32) -> Vec<u8> {
    [U32.to_le_bytes(), value.to_le_bytes()].concat()
}

fn array<T: Copy, const N: usize>(kind: u32, values: &[T], bytes: fn(T) -> [u8; N]) -> Vec<u8> {
    let start =
        [&ARRAY.to_le_bytes()[..], &kind.to_le_bytes(), &(values.len() as u64).to_le_bytes()].concat();
    start.into_iter().chain(values.iter().copied().flat_map(bytes)).collect()
}
