//! config.json.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::json::{self, Members};
use crate::checkpoint::{MAX_DERIVED_HEADS, MAX_LABEL_BYTES};
use crate::error::{Error, Result};

const MAX_KEYS: usize = 1 << 16;
/// The longest value of a setting that a table needs.
const MAX_VALUE_BYTES: usize = 1 << 16;

/// Values stay as text until asked for: some are megabytes of settings that we never use.
type Section = BTreeMap<String, Box<RawValue>>;

/// A parsed config.json. The language model's keys are either at the top or in a section of their own.
pub(crate) struct ModelConfig {
    path: PathBuf,
    top: Section,
    language: Option<Section>,
}

impl ModelConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &json::read(path)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let section = |text: &str| -> Result<Section> {
            let members: Members<'_, _, MAX_KEYS> = json::parse(path, text)?;
            Ok(members.0.into_iter().map(|(key, value)| (key.into_owned(), value)).collect())
        };
        let top = section(&without_python_floats(text))?;
        let language = ["text_config", "language_config", "llm_config"]
            .into_iter()
            .find_map(|key| Some(top.get(key)?.get()).filter(|value| value.starts_with('{')));
        Ok(Self { path: path.to_owned(), language: language.map(section).transpose()?, top })
    }

    pub fn model_type(&self) -> Result<String> {
        let stated = self.top.get("model_type").and_then(|value| serde_json::from_str(value.get()).ok());
        let name: String = stated.or_else(|| self.hint("model_type")).unwrap_or_else(|| "unknown".into());
        self.require_short("model_type", name.len(), MAX_LABEL_BYTES)?;
        Ok(name)
    }

    fn require_short(&self, key: &str, len: usize, limit: usize) -> Result<()> {
        if len > limit {
            return Err(self.invalid(format_args!("{key} has {len} bytes, expected at most {limit}")));
        }
        Ok(())
    }

    pub fn check_heads(&self, tables: usize, heads: usize) -> Result<()> {
        if tables * heads > MAX_DERIVED_HEADS {
            return Err(self.invalid(format_args!(
                "it describes {tables} tables of {heads} heads, expected at most {MAX_DERIVED_HEADS} heads in all"
            )));
        }
        Ok(())
    }

    /// `None` if the key is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.language.as_ref().unwrap_or(&self.top).get(key) else {
            return Ok(None);
        };
        self.require_short(key, value.get().len(), MAX_VALUE_BYTES)?;
        serde_json::from_str(value.get()).map_err(|cause| {
            // Drop serde's line and column, which count from the start of the value, not of the file.
            let cause = cause.to_string();
            let fault = cause.rsplit_once(" at line ").map_or(&*cause, |(fault, _)| fault);
            self.invalid(format_args!("{key}: {fault}"))
        })
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    /// An integer in `range`. Without a default, the key is required.
    pub fn bounded(&self, key: &str, default: Option<u64>, range: RangeInclusive<u64>) -> Result<u64> {
        let value = self.get(key)?.or(default).ok_or_else(|| self.missing(key))?;
        if !range.contains(&value) {
            let (low, high) = range.into_inner();
            return Err(self.invalid(format_args!("{key} is {value}, expected {low} to {high}")));
        }
        Ok(value)
    }

    /// An optional key, from the language model's section or else from the top. A value of another
    /// type counts as absent, since families disagree on what a name means.
    pub fn hint<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let mut sections = self.language.iter().chain([&self.top]);
        sections.find_map(|section| serde_json::from_str::<Option<T>>(section.get(key)?.get()).ok()?)
    }

    pub fn missing(&self, key: &str) -> Error {
        self.invalid(format_args!("{key} is missing, and the n-gram table needs it"))
    }

    pub fn invalid(&self, fault: impl fmt::Display) -> Error {
        Error::in_checkpoint(&self.path, fault)
    }
}

/// Replaces `NaN` and `Infinity` with `null`. JSON lacks them, but Python writes them, and published
/// configs hold them.
fn without_python_floats(text: &str) -> Cow<'_, str> {
    const WORDS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];
    if !WORDS.iter().any(|word| text.contains(word)) {
        return text.into();
    }
    let mut plain = String::with_capacity(text.len());
    let mut copied = 0;
    let mut quoted = false;
    let mut escaped = false;
    for (at, byte) in text.bytes().enumerate() {
        if !quoted
            && matches!(byte, b'-' | b'I' | b'N')
            && at >= copied
            && let Some(word) = WORDS.iter().find(|word| text[at..].starts_with(*word))
        {
            plain.extend([&text[copied..at], "null"]);
            copied = at + word.len();
        }
        quoted ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
    }
    plain.push_str(&text[copied..]);
    plain.into()
}
