//! A tiny Qwen GGUF whose every byte follows from a formula, and the answers that it must give.

use std::path::PathBuf;
use std::{fs, process};

use understage::{Acquire, Checkpoint, Config, Dtype, Engine, Gather, Lease, Sequence};

pub const EOS: u32 = 2;
pub const TOKENS: [u32; 7] = [5, 99, EOS, 41, 41, 0, 17];
pub const ALL_HEADS: [usize; 4] = [0, 1, 2, 3];
pub const WIDTH: usize = 32;
pub const PLANE_BYTES: usize = 1024;
const MULTIPLIERS: [u64; 3] = [1_000_003, 7_919, 104_729];
const HEAD_SIZES: [u64; 4] = [11, 13, 17, 19];
const HEAD_OFFSETS: [u64; 4] = [0, 11, 24, 41];

// GGUF's numbers for the types of values and of tensors.
const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
const U64: u32 = 10;
const F32: u32 = 0;
const BF16: u32 = 30;

/// The file, in a folder of its own that is removed on drop.
pub struct Model {
    pub folder: PathBuf,
    pub path: PathBuf,
    pub checkpoint: Checkpoint,
}

impl Model {
    pub fn write(test: &str) -> Self {
        let name = format!("f39854f-{test}-{}", process::id());
        let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
        let path = folder.join("model.gguf");
        fs::create_dir_all(&folder).unwrap();
        fs::write(&path, gguf()).unwrap();
        let checkpoint = Checkpoint::open(&path).unwrap();
        Self { folder, path, checkpoint }
    }

    pub fn open(&self, toml: &str) -> Engine {
        Engine::open(&self.checkpoint, &Config::from_toml(toml).unwrap()).unwrap()
    }

    /// Opens an engine, and checks the rows and any experts that it serves on its own device.
    pub fn check_served_with(&self, config: &Config) {
        let engine = Engine::open(&self.checkpoint, config).unwrap();
        assert_eq!(engine.info().pipeline, config.pipeline.name());
        assert_eq!(engine.info().device, config.device);
        let sequences = [Sequence::new(&[], &TOKENS)];
        let gather = Gather::new(&sequences, Dtype::F32);
        let buffer = engine.buffer(engine.gather_len(&gather).unwrap()).unwrap();
        let served = engine.gather_into(&gather, buffer).unwrap().into_vec().unwrap();
        assert_eq!(served, rows(&row_ids(&TOKENS, 0, &ALL_HEADS), Dtype::F32));
        if config.experts.is_some() {
            check_lease(&engine.acquire(&Acquire::new(2, &[7, 1])).unwrap(), 2, false);
        }
        engine.close().unwrap();
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// `[token][head]` for the tokens from `first` on. Heads 0 and 1 hash the bigram, and 2 and 3 the trigram.
pub fn row_ids(tokens: &[u32], first: usize, heads: &[usize]) -> Vec<u64> {
    let padded = [&[EOS, EOS], tokens].concat();
    let mut ids = Vec::new();
    for window in padded.windows(3).skip(first) {
        // EOS hides what precedes it.
        let oldest = if window[1] == EOS { EOS } else { window[0] };
        let bigram = (u64::from(window[2]) * MULTIPLIERS[0]) ^ (u64::from(window[1]) * MULTIPLIERS[1]);
        let trigram = bigram ^ (u64::from(oldest) * MULTIPLIERS[2]);
        for &head in heads {
            let mix = if head < 2 { bigram } else { trigram };
            ids.push(HEAD_OFFSETS[head] + mix % HEAD_SIZES[head]);
        }
    }
    ids
}

/// The values are whole numbers below 256, which BF16 holds exactly. They are stored as BF16.
pub fn rows(ids: &[u64], dtype: Dtype) -> Vec<u8> {
    let dropped_bytes = if dtype == Dtype::F32 { 0 } else { 2 };
    let mut bytes = Vec::new();
    for id in ids {
        for column in 0..WIDTH as u64 {
            let value = ((id * 7 + column * 3) % 251) as f32;
            bytes.extend(&value.to_le_bytes()[dropped_bytes..]);
        }
    }
    bytes
}

pub fn plane(layer: u32, index: usize, expert: u32, chunks: bool) -> Vec<u8> {
    let start = layer as usize * 31 + index * 17 + expert as usize * 5 + 100 * usize::from(chunks);
    (start..start + PLANE_BYTES).map(|at| (at % 251) as u8).collect()
}

pub fn check_lease(lease: &Lease, layer: u32, chunks: bool) {
    assert_eq!(lease.ids().len(), lease.slots().len());
    for (&expert, &slot) in lease.ids().iter().zip(lease.slots()) {
        assert_eq!(lease.slot_of(expert), Some(slot));
        let planes = lease.planes(slot).unwrap();
        assert_eq!(planes.len(), 3);
        for (index, buffer) in planes.iter().enumerate() {
            let mut bytes = vec![0; buffer.len()];
            buffer.read(0, &mut bytes).unwrap();
            assert_eq!(bytes, plane(layer, index, expert, chunks));
        }
    }
}

#[derive(Default)]
struct Writer {
    key_count: u64,
    keys: Vec<u8>,
    tensor_count: u64,
    tensors: Vec<u8>,
    payload: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl Writer {
    fn key(&mut self, name: &str, kind: u32, value: &[u8]) {
        self.key_count += 1;
        self.keys.extend(string(name));
        self.keys.extend(kind.to_le_bytes());
        self.keys.extend(value);
    }

    fn number(&mut self, name: &str, value: u32) {
        self.key(name, U32, &value.to_le_bytes());
    }

    fn array(&mut self, name: &str, values: &[u64]) {
        let count = values.len() as u64;
        self.key(name, ARRAY, &[&U64.to_le_bytes()[..], &count.to_le_bytes(), &words(values)].concat());
    }

    /// The length of `bytes` must be a multiple of GGUF's alignment, 32.
    fn tensor(&mut self, name: &str, dimensions: &[u64], kind: u32, bytes: &[u8]) {
        self.tensor_count += 1;
        self.tensors.extend(string(name));
        self.tensors.extend((dimensions.len() as u32).to_le_bytes());
        self.tensors.extend(words(dimensions));
        self.tensors.extend(kind.to_le_bytes());
        self.tensors.extend((self.payload.len() as u64).to_le_bytes());
        self.payload.extend(bytes);
    }

    fn bank(&mut self, layer: u32, experts: u32, chunks: bool) {
        let ending = if chunks { "chexps" } else { "exps" };
        for (index, projection) in ["gate", "up", "down"].into_iter().enumerate() {
            let name = format!("blk.{layer}.ffn_{projection}_{ending}.weight");
            let bytes: Vec<u8> =
                (0..experts).flat_map(|expert| plane(layer, index, expert, chunks)).collect();
            self.tensor(&name, &[16, 16, experts.into()], F32, &bytes);
        }
    }

    fn finish(self) -> Vec<u8> {
        let mut file = b"GGUF".to_vec();
        file.extend(3_u32.to_le_bytes());
        file.extend(words(&[self.tensor_count, self.key_count]));
        file.extend(self.keys);
        file.extend(self.tensors);
        file.resize(file.len().next_multiple_of(32), 0);
        file.extend(self.payload);
        file
    }
}

fn gguf() -> Vec<u8> {
    let mut writer = Writer::default();
    writer.key("general.architecture", STRING, &string("qwen4exp"));
    writer.number("qwen4exp.vocab_size", 100);
    writer.number("qwen4exp.expert_used_count", 2);
    writer.array("qwen4exp.ple.layers", &[1]);
    writer.number("qwen4exp.ple.ngram_size", 3);
    writer.number("qwen4exp.ple.heads_per_ngram", 2);
    writer.number("qwen4exp.ple.eos_token_id", EOS);
    writer.array("qwen4exp.ple.layer_multipliers", &MULTIPLIERS);
    writer.array("qwen4exp.ple.head_vocab_sizes", &HEAD_SIZES);
    writer.array("qwen4exp.ple.head_offsets", &HEAD_OFFSETS);
    let ids: Vec<u64> = (0..60).collect();
    writer.tensor("per_layer_token_embd.weight", &[WIDTH as u64, 60], BF16, &rows(&ids, Dtype::Bf16));
    writer.bank(0, 8, false);
    writer.bank(2, 8, false);
    writer.bank(0, 4, true);
    writer.finish()
}
