//! TOML whose every error names its line.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result, ensure, error};
use crate::text::{self, NOT_UTF_8};

const MAX_BYTES: u64 = 1 << 20;

/// A wrong setting. `key` is a dotted path such as `thread.0.actors`, where a number indexes an array.
pub(super) struct Fault {
    pub key: String,
    pub message: String,
}

impl Fault {
    pub fn new(key: impl Into<String>, message: impl Display) -> Self {
        Self { key: key.into(), message: message.to_string() }
    }

    pub fn check_range<T: PartialOrd + Display>(
        key: &str,
        value: T,
        range: RangeInclusive<T>,
    ) -> Result<(), Self> {
        if range.contains(&value) {
            return Ok(());
        }
        Err(Self::new(
            key,
            format_args!("{key} is {value}; set it between {} and {}", range.start(), range.end()),
        ))
    }
}

pub(super) struct TomlFile<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

impl TomlFile<'_> {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let len = self.text.len();
        ensure!(
            len as u64 <= MAX_BYTES,
            Config,
            "{}: it has {len} bytes, expected at most {MAX_BYTES}",
            self.name
        );
        toml::from_str(self.text).map_err(|cause| {
            let number = line_at(self.text, cause.span().map_or(0, |span| span.start));
            let line = self.text.lines().nth(number - 1).unwrap_or_default();
            self.error_at(number, format_args!("{:.400}, in `{:.80}`", cause.message(), line.trim()))
        })
    }

    /// An error that names the line of the fault's key or, if that is absent, of the nearest table that
    /// should hold it.
    pub fn locate(&self, fault: Fault) -> Error {
        let mut offset = 0;
        if let Ok(root) = DeTable::parse(self.text) {
            let root = DeValue::Table(root.into_inner());
            let mut value = &root;
            for part in fault.key.split('.') {
                let child = match part.parse::<usize>() {
                    Ok(index) => value.get(index),
                    Err(_) => value.get(part),
                };
                let Some(child) = child else { break };
                offset = child.span().start;
                value = child.get_ref();
            }
        }
        self.error_at(line_at(self.text, offset), fault.message)
    }

    fn error_at(&self, line: usize, message: impl Display) -> Error {
        error!(Config, "{}, line {line}: {message}", self.name)
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

pub(super) fn read(path: &Path) -> Result<String> {
    let text = text::read(path, MAX_BYTES).and_then(text::decode).map_err(|cause| {
        error!(Config, "cannot read {}: {cause}", path.display()).at(path).caused_by(&cause)
    })?;
    let has_invalid_byte = |line: &str| {
        line.split('#').next().is_some_and(|setting| setting.contains(char::REPLACEMENT_CHARACTER))
    };
    match text.lines().position(has_invalid_byte) {
        Some(index) => Err(error!(Config, "{}, line {}: {NOT_UTF_8}", path.display(), index + 1).at(path)),
        None => Ok(text),
    }
}
