//! JSON files, read within a budget and parsed without copying their strings.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::checkpoint::SourceFile;
use crate::error::{Error, Result};
use crate::text;

pub(super) const MAX_JSON_BYTES: u64 = 64 << 20;
/// The most tensors in a folder, and the most tokens in a tokenizer.
pub(in crate::checkpoint) const MAX_MEMBERS: usize = 1 << 20;

pub(in crate::checkpoint) fn read(path: &Path) -> Result<String> {
    let (source, file) = SourceFile::open_to_parse(path)?;
    let size = source.size();
    if size > MAX_JSON_BYTES {
        return Err(source.invalid(format_args!("it has {size} bytes, expected at most {MAX_JSON_BYTES}")));
    }
    text::decode_strictly(source.read(&file, 0, size as usize)?)
        .map_err(|cause| source.invalid(format_args!("expected UTF-8 JSON, but {cause}")))
}

pub(in crate::checkpoint) fn parse<'a, T: Deserialize<'a>>(path: &Path, text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| Error::in_checkpoint(path, format_args!("bad JSON: {cause}")))
}

/// A string that is borrowed unless it has escapes. serde always copies into a bare `Cow`.
#[derive(Deserialize)]
#[serde(transparent)]
pub(in crate::checkpoint) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An object's members, as the file lists them. A map would silently keep only the last of two
/// members with the same name.
pub(in crate::checkpoint) struct Members<'a, V, const MAX: usize = MAX_MEMBERS>(pub Vec<(Cow<'a, str>, V)>);

impl<'de: 'a, 'a, V: Deserialize<'de>, const MAX: usize> Deserialize<'de> for Members<'a, V, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MembersVisitor(PhantomData))
    }
}

struct MembersVisitor<'a, V, const MAX: usize>(PhantomData<Members<'a, V>>);

impl<'de: 'a, 'a, V: Deserialize<'de>, const MAX: usize> Visitor<'de> for MembersVisitor<'a, V, MAX> {
    type Value = Members<'a, V, MAX>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((Text(name), value)) = map.next_entry()? {
            if members.len() == MAX {
                return Err(A::Error::custom(format_args!("an object has more than {MAX} members")));
            }
            members.push((name, value));
        }
        Ok(Members(members))
    }
}
