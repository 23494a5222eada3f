//! TOML whose every error names its line.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;

use bytesize::ByteSize;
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
        let text = self.mended();
        toml::from_str(&text).map_err(|cause| {
            let number = line_at(&text, cause.span().map_or(0, |span| span.start));
            let line = self.text.lines().nth(number - 1).unwrap_or_default();
            self.error_at(number, format_args!("{:.400}, in `{:.80}`", cause.message(), line.trim()))
        })
    }

    /// The text to parse: as it is if it is valid TOML, and otherwise after [`mend`].
    fn mended(&self) -> Cow<'_, str> {
        if DeTable::parse(self.text).is_ok() { self.text.into() } else { mend(self.text).into() }
    }

    /// An error that names the line of the fault's key or, if that is absent, of the nearest table that
    /// should hold it.
    pub fn locate(&self, fault: Fault) -> Error {
        let text = self.mended();
        let mut offset = 0;
        if let Ok(root) = DeTable::parse(&text) {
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
        self.error_at(line_at(&text, offset), fault.message)
    }

    fn error_at(&self, line: usize, message: impl Display) -> Error {
        error!(Config, "{}, line {line}: {message}", self.name)
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

pub(super) fn read(path: &Path) -> Result<String> {
    let mut text = text::read(path, MAX_BYTES).and_then(text::decode).map_err(|cause| {
        error!(Config, "cannot read {}: {cause}", path.display()).at(path).caused_by(&cause)
    })?;
    // Some files end their lines with CR alone, which TOML does not allow.
    if !text.contains('\n') {
        text = text.replace('\r', "\n");
    }
    let has_invalid_byte = |line| without_comment(line).contains(char::REPLACEMENT_CHARACTER);
    match text.lines().position(has_invalid_byte) {
        Some(index) => Err(error!(Config, "{}, line {}: {NOT_UTF_8}", path.display(), index + 1).at(path)),
        None => Ok(text),
    }
}

/// The line up to its first `#`, even if that is inside a string.
fn without_comment(line: &str) -> &str {
    line.split_once('#').map_or(line, |(setting, _)| setting)
}

/// Forgives what TOML forbids but has only one meaning: CRs left over from a second conversion of
/// line ends, no-break spaces, and a size without quotes. Every line keeps its number.
fn mend(text: &str) -> String {
    let mend_line = |line: &str| {
        let line = line.replace(['\u{a0}', '\u{feff}'], " ");
        let line = line.trim();
        let setting = without_comment(line);
        let is_size = |value: &str| {
            value.starts_with(|c: char| c.is_ascii_digit())
                && value.ends_with(|c: char| c.is_ascii_alphabetic())
                && value.parse::<ByteSize>().is_ok()
        };
        match setting.split_once('=').filter(|(_, value)| is_size(value.trim())) {
            Some((key, value)) => format!("{key}= \"{}\"\n", value.trim()),
            None => format!("{line}\n"),
        }
    };
    text.lines().map(mend_line).collect()
}
