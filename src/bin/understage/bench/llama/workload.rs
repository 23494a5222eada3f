//! What is asked of a server: the same text on both sides, in the model's own tokens.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use understage::unstable::GgufOutline;
use understage::unstable::sys::mapped_files::uncache;

use super::check::Prediction;
use super::server::Server;
use crate::input;

/// A model would know a famous text by heart, and be sure of each token even with a wrong weight.
const TEXT: &[u8] = include_bytes!("../../../../../assets/manual.txt.gz");
/// The tokens after the prompt at which the sides are compared.
const CHECKED_TOKENS: usize = 32;
/// How many of the likeliest tokens are compared at each.
const CANDIDATES: usize = 64;
pub const NEW_TOKENS: usize = 48;
/// What follows the prompt in the context. The server wants a few tokens to spare.
const AFTER_PROMPT: usize = CHECKED_TOKENS + NEW_TOKENS + 8;

#[derive(Deserialize)]
struct Properties {
    model_path: PathBuf,
    build_info: String,
    /// `router` for a server that has no model of its own.
    role: Option<String>,
    default_generation_settings: Settings,
}

#[derive(Deserialize)]
struct Settings {
    n_ctx: usize,
}

#[derive(Deserialize)]
struct Tokens {
    tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Completion {
    timings: Timings,
    #[serde(default)]
    completion_probabilities: Vec<Step>,
}

#[derive(Deserialize)]
struct Timings {
    prompt_per_second: Option<f64>,
    predicted_per_second: Option<f64>,
}

#[derive(Deserialize)]
struct Step {
    top_logprobs: Prediction,
}

pub struct Workload {
    /// The model's file name, without its folder.
    pub name: String,
    pub build: String,
    pub prompt_tokens: usize,
    model: GgufOutline,
    /// The prompt, the checked tokens, and one more from which generation starts.
    tokens: Vec<u32>,
}

/// One side's figures in one round. Speeds are by the server's own clock.
#[derive(Serialize)]
pub struct Figures {
    prompt_tokens_per_second: Option<f64>,
    new_tokens_per_second: Option<f64>,
    /// Loading the model counts.
    disk_bytes: Option<u64>,
    peak_rss_bytes: Option<u64>,
}

impl Workload {
    /// Asks a server which model it has, since that may come from a variable, a preset or a download.
    pub fn learn(server: Server, asked_tokens: usize) -> Result<Self> {
        let process = server.wait_until_ready()?;
        let properties: Properties = server.ask("describing the model", "props", None)?;
        ensure!(properties.role.as_deref() != Some("router"), "the server has no model; give it one with -m");
        let context = properties.default_generation_settings.n_ctx;
        ensure!(context > AFTER_PROMPT, "a context of {context} tokens has no room for a prompt; raise -c");

        let request = json!({ "content": input::text(TEXT.to_vec())?, "add_special": true });
        let Tokens { mut tokens } = server.ask("tokenizing the text", "tokenize", Some(request))?;
        let in_text = tokens.len().saturating_sub(CHECKED_TOKENS + 1);
        ensure!(in_text > 0, "the model's tokenizer makes only {} tokens of the text", tokens.len());
        let prompt_tokens = asked_tokens.min(context - AFTER_PROMPT).min(in_text);
        tokens.truncate(prompt_tokens + CHECKED_TOKENS + 1);

        let path = process.working_folder()?.join(&properties.model_path);
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let model = GgufOutline::read(&[&path])?;
        Ok(Self { name, build: properties.build_info, prompt_tokens, model, tokens })
    }

    pub fn model_bytes(&self) -> Result<u64> {
        self.model.files().map(|(_, file)| Ok(file.metadata()?.len())).sum()
    }

    /// Takes the model out of the page cache.
    pub fn make_cold(&self) -> Result<()> {
        for (path, file) in self.model.files() {
            // A new download's pages can be dropped only once they are written. A read-only file system may refuse.
            let _ = file.sync_data();
            let status = file.metadata().with_context(|| format!("cannot read {}", path.display()))?;
            uncache(file, &(0..status.len()));
        }
        Ok(())
    }

    /// Each request adds to the tokens of the one before, so the prompt is computed once, also by a recurrent model.
    /// Probabilities take the server time to sort, so the timed requests ask for none.
    pub fn run(&self, server: Server) -> Result<(Figures, Vec<Prediction>)> {
        let process = server.wait_until_ready()?;
        let complete = |task, length: usize, new_tokens: usize, candidates: usize| {
            let request = json!({
                "prompt": self.tokens[..length],
                "n_predict": new_tokens,
                "n_probs": candidates,
                "temperature": 0,
                "ignore_eos": true,
                "cache_prompt": true,
                "id_slot": 0,
            });
            server.ask::<Completion>(task, "completion", Some(request))
        };
        let prompt = complete("computing the prompt", self.prompt_tokens, 1, 0)?;
        let mut predictions = Vec::new();
        for length in self.prompt_tokens + 1..self.tokens.len() {
            let step = complete("predicting tokens", length, 1, CANDIDATES)?.completion_probabilities.pop();
            predictions.push(step.map(|step| step.top_logprobs).unwrap_or_default());
        }
        let generation = complete("generating", self.tokens.len(), NEW_TOKENS, 0)?;
        let figures = Figures {
            prompt_tokens_per_second: prompt.timings.prompt_per_second,
            new_tokens_per_second: generation.timings.predicted_per_second,
            disk_bytes: process.bytes_read(),
            peak_rss_bytes: process.peak_resident_bytes(),
        };
        server.stop(process)?;
        Ok((figures, predictions))
    }
}
