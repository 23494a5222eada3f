//! Which of llama.cpp's programs this process is, and the options that it was given.
//!
//! They are read from inside the process, so a script, a preset or `taskset` hides none. A flag overrides a variable,
//! which overrides `config.ini`.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use understage::unstable::sys::linking::Executable;

/// An option, under all its names.
pub struct LlamaOption {
    /// The last is the one for messages.
    flags: &'static [&'static str],
    pub variable: &'static str,
}

const fn option(flags: &'static [&'static str], variable: &'static str) -> LlamaOption {
    LlamaOption { flags, variable }
}

impl std::fmt::Display for LlamaOption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.flags[self.flags.len() - 1])
    }
}

pub const MODEL: LlamaOption = option(&["-m", "--model"], "LLAMA_ARG_MODEL");
pub const DOWNLOADS: [LlamaOption; 3] = [
    option(&["-hf", "-hfr", "--hf-repo"], "LLAMA_ARG_HF_REPO"),
    option(&["-mu", "--model-url"], "LLAMA_ARG_MODEL_URL"),
    option(&["-dr", "--docker-repo"], "LLAMA_ARG_DOCKER_REPO"),
];
pub const CONTEXT: LlamaOption = option(&["-c", "--ctx-size"], "LLAMA_ARG_CTX_SIZE");
pub const LEAST_CONTEXT: LlamaOption = option(&["-fitc", "--fit-ctx"], "LLAMA_ARG_FIT_CTX");
pub const BATCH: LlamaOption = option(&["-b", "--batch-size"], "LLAMA_ARG_BATCH");
pub const PASS: LlamaOption = option(&["-ub", "--ubatch-size"], "LLAMA_ARG_UBATCH");
pub const SEQUENCES: LlamaOption = option(&["-np", "--parallel"], "LLAMA_ARG_N_PARALLEL");
pub const UNIFIED_CACHE: LlamaOption = option(&["-kvu", "--kv-unified"], "LLAMA_ARG_KV_UNIFIED");
pub const FLASH_ATTENTION: LlamaOption = option(&["-fa", "--flash-attn"], "LLAMA_ARG_FLASH_ATTN");
pub const PROMPT_CACHE: LlamaOption = option(&["-cram", "--cache-ram"], "LLAMA_ARG_CACHE_RAM");
pub const CHECKPOINTS: LlamaOption =
    option(&["-ctxcp", "--swa-checkpoints", "--ctx-checkpoints"], "LLAMA_ARG_CTX_CHECKPOINTS");
pub const LAZY_MODE: LlamaOption = option(&["-lzm", "--lazy-mode"], "LLAMA_ARG_LAZY_MODE");
pub const CHECK_TENSORS: LlamaOption = option(&["--check-tensors"], "LLAMA_ARG_CHECK_TENSORS");
pub const EXPERT_CACHE: LlamaOption = option(&["--moe-cache-mib"], "LLAMA_ARG_MOE_CACHE_MIB");
pub const NO_OFFLOAD: LlamaOption = option(&["-nopo", "--no-op-offload"], "LLAMA_ARG_NO_OP_OFFLOAD");
const CACHE_TYPES: [LlamaOption; 2] = [
    option(&["-ctk", "--cache-type-k"], "LLAMA_ARG_CACHE_TYPE_K"),
    option(&["-ctv", "--cache-type-v"], "LLAMA_ARG_CACHE_TYPE_V"),
];
const GPU_LAYERS: LlamaOption = option(&["-ngl", "--gpu-layers", "--n-gpu-layers"], "LLAMA_ARG_N_GPU_LAYERS");
const DEVICES: LlamaOption = option(&["-dev", "--device"], "LLAMA_ARG_DEVICE");
const SPLIT_MODE: LlamaOption = option(&["-sm", "--split-mode"], "LLAMA_ARG_SPLIT_MODE");
const FIT: LlamaOption = option(&["-fit", "--fit"], "LLAMA_ARG_FIT");
const FIT_MARGIN: LlamaOption = option(&["-fitt", "--fit-target"], "LLAMA_ARG_FIT_TARGET");
const PLACEMENTS: [LlamaOption; 3] = [
    option(&["-ot", "--override-tensor"], "LLAMA_ARG_OVERRIDE_TENSOR"),
    option(&["-cmoe", "--cpu-moe"], "LLAMA_ARG_CPU_MOE"),
    option(&["-ncmoe", "--n-cpu-moe"], "LLAMA_ARG_N_CPU_MOE"),
];

/// llama.cpp's own defaults.
pub const DEFAULT_PASS: u32 = 512;
pub const DEFAULT_LEAST_CONTEXT: u64 = 4096;
pub const DEFAULT_SEQUENCES: u64 = 4;
pub const DEFAULT_CHECKPOINTS: u64 = 32;
pub const DEFAULT_PROMPT_CACHE_MIB: u64 = 8192;
const DEFAULT_FIT_MARGIN_MIB: u64 = 1024;

/// The flags whose value is the user's own text, which may look like a flag.
const TAKE_TEXT: &[&str] =
    &["-p", "--prompt", "-sys", "--system-prompt", "-r", "--reverse-prompt", "--in-prefix", "--in-suffix"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// The server, or a chat.
    Conversation,
    /// llama-bench, which reads only its flags, and does not fit a model unless it is asked to.
    Bench,
    /// Another of llama.cpp's own.
    Tool,
    /// One that only uses the library.
    Other,
}

pub struct Options {
    pub program: Program,
    /// Each name that may be an option's, with what may be its value. A later one overrides an earlier one.
    given: Vec<(String, OsString)>,
}

impl Options {
    pub fn of_this_process() -> Self {
        let arguments: Vec<OsString> = env::args_os().skip(1).collect();
        let file = env::current_exe().unwrap_or_default();
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        // `llama` has all the programs in it. Packages and people also rename them.
        let command = arguments.first().filter(|_| name == "llama").map(|command| command.to_string_lossy());
        let words: Vec<&str> = command.as_deref().unwrap_or(&name).split(['-', '_', '.']).collect();
        let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(word));
        let reads_options = || Executable::own().is_some_and(|file| file.has_string(c"LLAMA_ARG_CTX_SIZE"));
        let program = if command.is_none() && !has(&["llama"]) && !reads_options() {
            return Self { program: Program::Other, given: Vec::new() };
        } else if has(&["server", "serve", "cli", "completion", "complete"]) {
            Program::Conversation
        } else if has(&["bench"]) && !has(&["batched"]) {
            Program::Bench
        } else {
            Program::Tool
        };
        let mut options = Self::of_arguments(program, &arguments);
        if program != Program::Bench {
            let variables = env::vars_os().map(|(name, value)| (name.to_string_lossy().into_owned(), value));
            options
                .given
                .splice(..0, configuration_files().chain(variables).filter(|(_, value)| !value.is_empty()));
        }
        options
    }

    pub fn of_arguments(program: Program, arguments: &[OsString]) -> Self {
        let mut words = arguments.iter().peekable();
        let mut given = Vec::new();
        while let Some(word) = words.next().map(|word| word.to_string_lossy()) {
            // llama.cpp does the same.
            let flag = if word.starts_with("--") { word.replace('_', "-") } else { word.into_owned() };
            if TAKE_TEXT.contains(&&*flag) {
                words.next();
            } else if flag.starts_with('-') {
                given.push((flag, words.peek().map(|&value| value.clone()).unwrap_or_default()));
            }
        }
        Self { program, given }
    }

    fn value(&self, option: &LlamaOption) -> Option<&OsString> {
        let is_named = |name: &str| {
            name == option.variable
                || option.flags.iter().any(|&flag| {
                    name == flag || name.strip_prefix("ini:") == Some(flag.trim_start_matches('-'))
                })
        };
        self.given.iter().rfind(|(name, _)| is_named(name)).map(|(_, value)| value)
    }

    pub fn has(&self, option: &LlamaOption) -> bool {
        self.value(option).is_some()
    }

    pub fn is_off(&self, option: &LlamaOption) -> bool {
        self.value(option)
            .is_some_and(|value| ["0", "off", "false", "disabled"].iter().any(|off| value == off))
    }

    pub fn is_on(&self, option: &LlamaOption) -> bool {
        self.has(option) && !self.is_off(option)
    }

    pub fn path(&self, option: &LlamaOption) -> Option<&Path> {
        self.value(option).map(Path::new)
    }

    /// Its value, or the first of several, if that is a number and not negative.
    pub fn number(&self, option: &LlamaOption) -> Option<u64> {
        let first = self.value(option)?.as_bytes().split(|&byte| byte == b',').next()?;
        str::from_utf8(first).ok()?.parse().ok()
    }

    /// How many layers may go to a GPU. `None` stands for all.
    pub fn gpu_layers(&self) -> Option<u64> {
        if self.value(&DEVICES).is_some_and(|devices| devices == "none") {
            Some(0)
        } else {
            self.number(&GPU_LAYERS)
        }
    }

    /// Whether the user says where the experts go.
    pub fn places_experts(&self) -> bool {
        PLACEMENTS.iter().any(|option| self.is_on(option))
    }

    /// Whether each tensor is split among the GPUs. Some versions then abort if any experts are on the host.
    pub fn splits_tensors(&self) -> bool {
        self.value(&SPLIT_MODE).is_some_and(|mode| mode == "tensor")
    }

    /// Whether llama.cpp shrinks the context, if it is not given, until the model fits.
    pub fn fits_context(&self) -> bool {
        let is_asked = match self.program {
            Program::Conversation | Program::Tool => !self.is_off(&FIT),
            Program::Bench => self.has(&FIT_MARGIN),
            Program::Other => false,
        };
        is_asked && !self.splits_tensors() && super::llama::can_fit()
    }

    /// Whether it also moves experts off the GPUs until the rest fits there.
    pub fn fits_layers(&self) -> bool {
        self.fits_context() && self.gpu_layers().is_none() && !self.places_experts()
    }

    pub fn mentions_fit(&self) -> bool {
        self.has(&FIT) || self.has(&FIT_MARGIN)
    }

    /// What it then leaves free on each GPU.
    pub fn fit_margin_bytes(&self) -> u64 {
        self.number(&FIT_MARGIN).unwrap_or(DEFAULT_FIT_MARGIN_MIB).saturating_mul(1 << 20)
    }

    /// The size of a context's cache that would take `f16_bytes` with the default types.
    pub fn cache_bytes(&self, f16_bytes: u64) -> u64 {
        let bits = |option| match self.value(option).map_or(&[][..], |name| name.as_bytes()) {
            b"f32" => 32,
            [b'q', digit @ b'4'..=b'8', ..] | [b'i', b'q', digit @ b'4'..=b'8', ..] => {
                u64::from(digit - b'0') + 1
            }
            _ => 16,
        };
        (f16_bytes / 32).saturating_mul(CACHE_TYPES.iter().map(bits).sum())
    }
}

/// The keys for all programs in the system's `config.ini`, and then in the user's.
fn configuration_files() -> impl Iterator<Item = (String, OsString)> {
    let own =
        env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".config")));
    let texts = [Some("/etc".into()), own]
        .into_iter()
        .flatten()
        .filter_map(|folder| std::fs::read_to_string(folder.join("llama.cpp/config.ini")).ok());
    texts.flat_map(|text| {
        let mut applies = true;
        let mut keys = Vec::new();
        for line in text.lines().filter_map(|line| line.split([';', '#']).next()).map(str::trim) {
            if line.starts_with('[') {
                applies = ["[*]", "[default]"].contains(&line);
            } else if let Some((key, value)) = line.split_once('=').filter(|_| applies) {
                let prefix = if key.starts_with("LLAMA_") { "" } else { "ini:" };
                keys.push((format!("{prefix}{}", key.trim()), value.trim().into()));
            }
        }
        keys
    })
}
