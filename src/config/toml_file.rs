//! TOML whose every error names its line.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::de::DeValue;

use crate::error::{Error, Result, error};

const MAX_BYTES: u64 = 1 << 20;

/// A wrong setting, under its dotted key, in which a number indexes an array.
pub(super) struct Fault {
    pub key: String,
    pub message: String,
}

impl Fault {
    pub fn new(key: impl Into<String>, message: impl Display) -> Self {
        Self { key: key.into(), message: message.to_string() }
    }

    pub fn unless_within<T: PartialOrd + Display>(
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
        toml::from_str(self.text).map_err(|cause| {
            let offset = cause.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.line_at(offset) - 1).unwrap_or_default();
            self.error_at(offset, format_args!("{}, in `{:.80}`", cause.message(), line.trim()))
        })
    }

    /// Points at the fault's key or, if that is absent, at the nearest table that should hold it.
    pub fn locate(&self, fault: Fault) -> Error {
        let mut offset = 0;
        if let Ok(root) = toml::de::DeTable::parse(self.text) {
            let root = DeValue::Table(root.into_inner());
            let mut value = &root;
            for part in fault.key.split('.') {
                let Some(child) =
                    part.parse::<usize>().map_or_else(|_| value.get(part), |index| value.get(index))
                else {
                    break;
                };
                (offset, value) = (child.span().start, child.get_ref());
            }
        }
        self.error_at(offset, fault.message)
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn error_at(&self, offset: usize, message: impl Display) -> Error {
        error!(Config, "{}, line {}: {message}", self.name, self.line_at(offset))
    }
}

pub(super) fn read(path: &Path) -> Result<String> {
    use std::io::Read;
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
        Ok(len) if len as u64 <= MAX_BYTES => Ok(text),
        Ok(_) => Err(error!(Config, "{}: expected a TOML file of at most {MAX_BYTES} bytes", path.display())),
        Err(cause) => Err(error!(Config, "cannot read {}: {cause}", path.display())),
    }
}
