//! A GGUF's keys under one prefix, with refusals that name them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use super::header::Value;
use crate::checkpoint::{MAX_LABEL_BYTES, SourceFile};
use crate::error::{Error, Result};

/// The keys under one prefix. Converters disagree on integer widths, so an integer of any width is
/// accepted if its value fits.
pub(in crate::checkpoint) struct Keys<'a> {
    values: &'a BTreeMap<String, Value>,
    source: &'a SourceFile,
    prefix: &'a str,
}

impl<'a> Keys<'a> {
    pub(super) fn new(values: &'a BTreeMap<String, Value>, source: &'a SourceFile, prefix: &'a str) -> Self {
        Self { values, source, prefix }
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    fn get(&self, key: &str) -> Option<&'a Value> {
        self.values.get(&self.name(key))
    }

    pub fn contains(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        match self.get(key) {
            None => Ok(None),
            Some(Value::Text(text)) => Ok(Some(text)),
            Some(other) => Err(self.invalid(
                key,
                format_args!("is {other}"),
                format_args!("a string of at most {MAX_LABEL_BYTES} bytes"),
            )),
        }
    }

    pub fn optional<T: TryFrom<i128>>(&self, key: &str) -> Result<Option<T>> {
        match self.get(key) {
            None => Ok(None),
            Some(&Value::Integer(value)) => self.narrow(key, value).map(Some),
            Some(other) => Err(self.invalid(key, format_args!("is {other}"), "an integer")),
        }
    }

    pub fn integer<T: TryFrom<i128>>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn bounded(&self, key: &str, range: RangeInclusive<u64>) -> Result<u64> {
        let value = self.integer(key)?;
        self.require(range.contains(&value), key, format_args!("is {value}"), span(&range))?;
        Ok(value)
    }

    /// The length of an array of any type.
    pub fn len(&self, key: &str) -> Option<u64> {
        match self.get(key)? {
            Value::Integers(kind, bytes) => Some((bytes.len() / kind.bytes) as u64),
            Value::Array(len) => Some(*len),
            _ => None,
        }
    }

    pub fn array<T: TryFrom<i128>>(&self, key: &str, lens: RangeInclusive<usize>) -> Result<Vec<T>> {
        match self.get(key).ok_or_else(|| self.missing(key))? {
            Value::Integers(kind, bytes) => {
                let values = bytes.chunks_exact(kind.bytes);
                let len = values.len();
                self.require(lens.contains(&len), key, format_args!("has {len} entries"), span(&lens))?;
                values.map(|value| self.narrow(key, kind.decode(value))).collect()
            }
            other => Err(self.invalid(key, format_args!("is {other}"), "an array of integers")),
        }
    }

    /// An array of exactly `len` values, each in `range`.
    pub fn bounded_array(&self, key: &str, len: usize, range: RangeInclusive<u64>) -> Result<Vec<u64>> {
        let values = self.array(key, len..=len)?;
        self.require_each(key, &values, |value| range.contains(value), span(&range))?;
        Ok(values)
    }

    /// Refuses stored offsets that do not lay the heads end to end.
    pub fn require_offsets(&self, key: &str, stored: &[u64], sums: &[u64]) -> Result<()> {
        match stored.iter().zip(sums).enumerate().find(|(_, (stored, sum))| stored != sum) {
            None => Ok(()),
            Some((index, (stored, sum))) => Err(self.invalid(
                key,
                format_args!("holds {stored} at index {index}"),
                format_args!("{sum}, the sum of the head sizes before it"),
            )),
        }
    }

    pub fn require_each<T: Display>(
        &self,
        key: &str,
        values: &[T],
        valid: impl Fn(&T) -> bool,
        expected: impl Display,
    ) -> Result<()> {
        match values.iter().find(|value| !valid(value)) {
            None => Ok(()),
            Some(value) => Err(self.invalid(key, format_args!("holds {value}"), expected)),
        }
    }

    pub fn require(
        &self,
        holds: bool,
        key: &str,
        actual: impl Display,
        expected: impl Display,
    ) -> Result<()> {
        if holds { Ok(()) } else { Err(self.invalid(key, actual, expected)) }
    }

    pub fn missing(&self, key: &str) -> Error {
        self.source.invalid(format_args!("key {} is missing", self.name(key)))
    }

    fn narrow<T: TryFrom<i128>>(&self, key: &str, value: i128) -> Result<T> {
        let expected = std::any::type_name::<T>();
        T::try_from(value)
            .map_err(|_| self.invalid(key, format_args!("holds {value}"), format_args!("a {expected}")))
    }

    fn invalid(&self, key: &str, actual: impl Display, expected: impl Display) -> Error {
        self.source.invalid(format_args!("key {} {actual}, expected {expected}", self.name(key)))
    }
}

fn span<T: Display + PartialEq>(range: &RangeInclusive<T>) -> String {
    let low = range.start();
    let high = range.end();
    if low == high { low.to_string() } else { format!("{low} to {high}") }
}
