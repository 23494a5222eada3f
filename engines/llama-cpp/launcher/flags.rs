//! llama.cpp's own options: those that would defeat the plug-in, and those that are set for it.
//!
//! The program's arguments are never changed. Each option also has an environment variable, which a flag overrides.

use std::ffi::OsString;
use std::{env, fs};

use anyhow::{Result, anyhow, bail};
use bytesize::MIB;
use understage::unstable::sys::command::machine::has_gpu;

use crate::terminal;

/// What llama.cpp falls back to when a model does not fit. Its default is the model's maximum, which takes gigabytes.
const DEFAULT_CONTEXT: &str = "4096";
/// Any override makes llama.cpp load `GGML_BACKEND_PATH`. This one matches no tensor, and fails without the plug-in.
const LOAD_THE_PLUGIN: &str = "^$=Understage";

/// An option, under all its names.
struct LlamaOption {
    flags: &'static [&'static str],
    variable: &'static str,
}

const fn option(flags: &'static [&'static str], variable: &'static str) -> LlamaOption {
    LlamaOption { flags, variable }
}

const CONTEXT: LlamaOption = option(&["-c", "--ctx-size"], "LLAMA_ARG_CTX_SIZE");
const PROMPT_CACHE: LlamaOption = option(&["-cram", "--cache-ram"], "LLAMA_ARG_CACHE_RAM");
const GPU_LAYERS: LlamaOption = option(&["-ngl", "--gpu-layers", "--n-gpu-layers"], "LLAMA_ARG_N_GPU_LAYERS");
const OVERRIDES: LlamaOption = option(&["-ot", "--override-tensor"], "LLAMA_ARG_OVERRIDE_TENSOR");
const CPU_EXPERTS: LlamaOption = option(&["-cmoe", "--cpu-moe"], "LLAMA_ARG_CPU_MOE");
const CPU_EXPERT_LAYERS: LlamaOption = option(&["-ncmoe", "--n-cpu-moe"], "LLAMA_ARG_N_CPU_MOE");
const PROJECTOR: LlamaOption = option(&["-mm", "--mmproj"], "LLAMA_ARG_MMPROJ");
const MMAP: LlamaOption = option(&["-mmp", "--mmap"], "LLAMA_ARG_MMAP");
const LAZY_MODE: LlamaOption = option(&["-lzm", "--lazy-mode"], "LLAMA_ARG_LAZY_MODE");

const OFF: &[&str] = &["0", "off", "false", "disabled"];
const READS_ALL: &str = "reads every expert into memory";

/// An option that is refused, unless it has one of the harmless values.
struct Refusal {
    option: LlamaOption,
    harmless: &'static [&'static str],
    reason: &'static str,
}

const REFUSALS: [Refusal; 7] = [
    Refusal { option: option(&["--no-mmap"], "LLAMA_ARG_NO_MMAP"), harmless: &[], reason: READS_ALL },
    Refusal { option: option(&["--mlock"], "LLAMA_ARG_MLOCK"), harmless: OFF, reason: READS_ALL },
    Refusal { option: option(&["-dio", "--direct-io"], "LLAMA_ARG_DIO"), harmless: OFF, reason: READS_ALL },
    Refusal {
        option: option(&["--check-tensors"], "LLAMA_ARG_CHECK_TENSORS"),
        harmless: OFF,
        reason: READS_ALL,
    },
    Refusal {
        option: option(&["-lm", "--load-mode"], "LLAMA_ARG_LOAD_MODE"),
        harmless: &["auto", "mmap"],
        reason: READS_ALL,
    },
    Refusal { option: LAZY_MODE, harmless: &["off"], reason: "keeps the tables from the plug-in" },
    Refusal {
        option: option(&["--moe-cache-mib"], "LLAMA_ARG_MOE_CACHE_MIB"),
        harmless: OFF,
        reason: "reads the experts through the page cache",
    },
];

/// The flags whose value is the user's own text, which may look like a flag.
const TAKE_TEXT: &[&str] =
    &["-p", "--prompt", "-sys", "--system-prompt", "-r", "--reverse-prompt", "--in-prefix", "--in-suffix"];

/// Each argument that may be a flag, with the argument after it.
struct Given(Vec<(String, String)>);

impl Given {
    fn new(arguments: &[OsString]) -> Self {
        let mut words = arguments.iter().map(|argument| argument.to_string_lossy()).peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.next() {
            // llama.cpp does the same.
            let flag = if word.starts_with("--") { word.replace('_', "-") } else { word.into_owned() };
            if TAKE_TEXT.contains(&&*flag) {
                words.next();
            } else {
                flags.push((flag, words.peek().map(|value| value.to_string()).unwrap_or_default()));
            }
        }
        Self(flags)
    }

    /// The name under which the option is given, and what may be its value.
    fn find(&self, option: &LlamaOption) -> Option<(String, String)> {
        let flag = self.0.iter().rfind(|(flag, _)| option.flags.contains(&&**flag)).cloned();
        flag.or_else(|| {
            Some((option.variable.into(), env::var_os(option.variable)?.to_string_lossy().into()))
        })
    }

    fn has(&self, option: &LlamaOption) -> bool {
        self.find(option).is_some()
    }
}

/// The variables to set for a program with these arguments.
pub fn environment_for(arguments: &[OsString]) -> Result<Vec<(&'static str, OsString)>> {
    let given = Given::new(arguments);
    for Refusal { option, harmless, reason } in &REFUSALS {
        if let Some((name, _)) = given.find(option).filter(|(_, value)| !harmless.contains(&&**value)) {
            bail!("{name} {reason}, which defeats Understage; leave it out");
        }
    }
    // llama-bench gives the flag a value.
    if let Some((name, value)) = given.find(&MMAP).filter(|(_, value)| OFF.contains(&&**value)) {
        bail!("{name} is {value}, which {READS_ALL} and defeats Understage; leave it out");
    }
    let mut overrides = OsString::from(LOAD_THE_PLUGIN);
    if let Some(users) = env::var_os(OVERRIDES.variable).filter(|users| !users.is_empty()) {
        overrides.extend([",".as_ref(), &*users]);
    }
    let mut environment = vec![(OVERRIDES.variable, overrides), (LAZY_MODE.variable, "off".into())];

    if !given.has(&CONTEXT) {
        terminal::note(format_args!(
            "understage: the context has {DEFAULT_CONTEXT} tokens, unless you give -c"
        ));
        environment.push((CONTEXT.variable, DEFAULT_CONTEXT.into()));
    }
    if !given.has(&PROMPT_CACHE) {
        environment.push((PROMPT_CACHE.variable, "0".into()));
    }
    environment.push(("UNDERSTAGE_RESERVED", reserved_bytes(&given)?.to_string().into()));
    // llama.cpp would put whole layers on the GPU, experts and all. An override stops it from fitting them itself.
    let uses_gpu = given.find(&GPU_LAYERS).map_or_else(has_gpu, |(_, layers)| layers != "0");
    if uses_gpu && ![OVERRIDES, CPU_EXPERTS, CPU_EXPERT_LAYERS].iter().any(|option| given.has(option)) {
        environment.push((CPU_EXPERTS.variable, "1".into()));
    }
    Ok(environment)
}

/// What the program allocates after the slots have been sized.
fn reserved_bytes(given: &Given) -> Result<u64> {
    let cache_mib: u32 = match given.find(&PROMPT_CACHE) {
        None => 0,
        Some((name, mib)) => mib.parse().map_err(|_| {
            anyhow!("{name} is `{mib}`, expected a number of MiB, so that the memory has a limit")
        })?,
    };
    // llama.cpp reports a projector that is missing.
    let projector = given.find(&PROJECTOR).and_then(|(_, path)| fs::metadata(path).ok());
    Ok(u64::from(cache_mib) * MIB + projector.map_or(0, |file| file.len()))
}
