//! config.json.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::json;
use crate::error::{Error, Result, error};

/// Values stay as text until asked for: some are megabytes of settings that we never use.
type Section = BTreeMap<String, Box<RawValue>>;

/// The language model's keys may stand in a section of their own, or at the top.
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
        let top: Section = json::parse(path, &without_python_floats(text))?;
        let language = ["text_config", "language_config", "llm_config"]
            .into_iter()
            .find_map(|key| serde_json::from_str(top.get(key)?.get()).ok());
        Ok(Self { path: path.to_owned(), top, language })
    }

    pub fn model_type(&self) -> String {
        let stated = self.top.get("model_type").and_then(|value| serde_json::from_str(value.get()).ok());
        stated.or_else(|| self.hint("model_type")).unwrap_or_else(|| "unknown".into())
    }

    /// `None` if the key is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.language.as_ref().unwrap_or(&self.top).get(key) else {
            return Ok(None);
        };
        serde_json::from_str(value.get()).map_err(|cause| {
            // The position would count from the start of the value, not of the file.
            let cause = cause.to_string();
            self.invalid(format_args!(
                "{key}: {}",
                cause.rsplit_once(" at line ").map_or(&*cause, |(fault, _)| fault)
            ))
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

    /// A key that we can do without, wherever it stands. One of another type counts as absent,
    /// since families disagree on what a name means.
    pub fn hint<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let mut sections = self.language.iter().chain([&self.top]);
        sections.find_map(|section| serde_json::from_str::<Option<T>>(section.get(key)?.get()).ok()?)
    }

    pub fn missing(&self, key: &str) -> Error {
        self.invalid(format_args!("{key} is missing, and the n-gram table needs it"))
    }

    pub fn invalid(&self, fault: impl fmt::Display) -> Error {
        error!(Checkpoint, "{}: {fault}", self.path.display())
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks, and published configs hold them.
fn without_python_floats(text: &str) -> Cow<'_, str> {
    const WORDS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];
    if !WORDS.iter().any(|word| text.contains(word)) {
        return text.into();
    }
    let (mut plain, mut rest) = (String::with_capacity(text.len()), text);
    let (mut quoted, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        if !quoted && let Some(after) = WORDS.iter().find_map(|word| rest.strip_prefix(word)) {
            plain.push_str("null");
            rest = after;
            continue;
        }
        quoted ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        plain.push(next);
        rest = &rest[next.len_utf8()..];
    }
    plain.into()
}
