//! The header of one safetensors file.

use std::borrow::Cow;
use std::fmt;
use std::io::Read;
use std::ops::Deref;
use std::path::Path;

use safetensors::Dtype;
use serde::de::value::StrDeserializer;
use serde::de::{Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256};

use super::json::{MAX_JSON_BYTES, MAX_MEMBERS, Text};
use crate::checkpoint::SourceFile;
use crate::checkpoint::evidence::HeaderEvidence;
use crate::checkpoint::gguf::StoredTensor;
use crate::checkpoint::unfinished::STARTS_WITH_ZEROS;
use crate::error::Result;

const MAX_RANK: usize = 4;
const PREFIX_BYTES: u64 = 8;

pub(super) struct Header {
    pub source: SourceFile,
    text: String,
}

/// A tensor whose type, shape and offsets agree with each other and with the file.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub dtype: Dtype,
    pub shape: Shape,
    /// From the start of the file.
    pub offset: u64,
    pub len: u64,
}

/// A tensor's layout, or what is wrong with it. A fault matters only if the tensor is served.
pub(super) type Checked = Result<Layout, Box<str>>;

impl Header {
    /// Checks and returns the header's length, without reading the header.
    pub fn measure(path: &Path) -> Result<u64> {
        let (source, file) = SourceFile::open_to_parse(path)?;
        Self::read_len(&source, &mut &file)
    }

    fn read_len(source: &SourceFile, reader: &mut dyn Read) -> Result<u64> {
        let size = source.size();
        let Some(room) = size.checked_sub(PREFIX_BYTES) else {
            return Err(source.invalid(format_args!("it has {size} bytes, expected a safetensors header")));
        };
        let len = stated_len(reader).map_err(|cause| source.io_error(cause))?;
        if len == 0 {
            return Err(source.invalid(format_args!("bad safetensors header: {STARTS_WITH_ZEROS}")));
        }
        if len > room.min(MAX_JSON_BYTES) {
            return Err(source.invalid(format_args!(
                "its safetensors header claims {len} bytes, but the file has {size} and the limit is {MAX_JSON_BYTES}"
            )));
        }
        Ok(len)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (source, file) = SourceFile::open_to_parse(path)?;
        Self::of_stream(source, &mut &file)
    }

    pub fn of_stream(mut source: SourceFile, reader: &mut dyn Read) -> Result<Self> {
        let len = Self::read_len(&source, reader)?;
        let mut bytes = vec![0; len as usize];
        reader.read_exact(&mut bytes).map_err(|cause| source.io_error(cause))?;
        let text = String::from_utf8(bytes).map_err(|cause| {
            source.invalid(format_args!("bad safetensors header: expected UTF-8: {cause}"))
        })?;
        source.header = Some(HeaderEvidence {
            base: PREFIX_BYTES + len,
            end: None,
            len: PREFIX_BYTES + len,
            digest: Sha256::new().chain_update(len.to_le_bytes()).chain_update(&text).finalize().into(),
            find_base: |_, reader| stated_len(reader).ok()?.checked_add(PREFIX_BYTES),
        });
        Ok(Self { source, text })
    }

    fn entries(&self) -> Result<Vec<(Cow<'_, str>, Entry<'_>)>> {
        let mut parser = serde_json::Deserializer::from_str(&self.text);
        parser
            .deserialize_map(Entries)
            .and_then(|entries| parser.end().map(|()| entries))
            .map_err(|cause| self.source.invalid(format_args!("bad safetensors header: {cause}")))
    }

    /// Every tensor that it lists, repeated names included.
    pub fn tensors(&self) -> Result<Vec<(Cow<'_, str>, Checked)>> {
        let mut entries = self.entries()?;
        entries.sort_by_key(|(_, entry)| entry.data_offsets);

        let mut checked: Vec<Checked> = entries.iter().map(|(_, entry)| self.layout(entry)).collect();
        mark_overlaps(&entries, &mut checked);
        Ok(entries.into_iter().map(|(name, _)| name).zip(checked).collect())
    }

    /// The same, unchecked.
    pub fn stored_tensors(&self) -> Result<Vec<StoredTensor>> {
        let in_file = |offset: u64| offset.saturating_add(PREFIX_BYTES + self.text.len() as u64);
        let stored = |(name, entry): (Cow<'_, str>, Entry<'_>)| StoredTensor {
            name: name.into_owned(),
            dims: entry.shape.to_vec(),
            encoding: entry.dtype.0.into_owned(),
            type_id: 0,
            range: in_file(entry.data_offsets.0)..in_file(entry.data_offsets.0.max(entry.data_offsets.1)),
        };
        Ok(self.entries()?.into_iter().map(stored).collect())
    }

    /// The file, once it is known where its tensors `end`.
    pub fn into_source(mut self, end: Option<u64>) -> SourceFile {
        self.source.header.iter_mut().for_each(|header| header.end = end);
        self.source
    }

    fn layout(&self, entry: &Entry<'_>) -> Checked {
        let Entry { dtype: Text(ref name), shape, data_offsets: (begin, end) } = *entry;
        let dtype = Dtype::deserialize(StrDeserializer::<serde::de::value::Error>::new(name))
            .map_err(|_| format!("has the unknown dtype {name:.200}"))?;
        if shape.rank > MAX_RANK {
            return Err(format!("has {} dimensions, expected at most {MAX_RANK}", shape.rank).into());
        }
        let bits = shape.iter().try_fold(dtype.bitsize() as u64, |bits, &dim| bits.checked_mul(dim));
        let len = bits.ok_or_else(|| format!("has the shape {shape:?}, whose size overflows"))?.div_ceil(8);
        if end.checked_sub(begin) != Some(len) {
            return Err(
                format!("has offsets {begin}..{end}, expected {len} bytes for {dtype} {shape:?}").into()
            );
        }
        let base = PREFIX_BYTES + self.text.len() as u64;
        let size = self.source.size();
        if end > size - base {
            let end = u128::from(base) + u128::from(end);
            return Err(format!("ends at byte {end}, but the file has {size} bytes; is it truncated?").into());
        }
        Ok(Layout { dtype, shape, offset: base + begin, len })
    }
}

/// Where the last of a header's tensors ends, unless that one is faulty.
pub(super) fn end_of(tensors: &[(Cow<'_, str>, Checked)]) -> Option<u64> {
    tensors.last()?.1.as_ref().ok().map(|layout| layout.offset + layout.len)
}

/// Refuses a file whose header does not parse, or which does not end where its last tensor does.
pub(in crate::checkpoint) fn check_length(path: &Path) -> Result<()> {
    let header = Header::read(path)?;
    let payload = header.entries()?.iter().map(|(_, entry)| entry.data_offsets.1).max().unwrap_or(0);
    let expected = payload.saturating_add(PREFIX_BYTES + header.text.len() as u64);
    let size = header.source.size();
    if size != expected {
        let question = if size < expected { "; is it truncated?" } else { "" };
        let fault = format_args!("it has {size} bytes, expected {expected} as its header says{question}");
        return Err(header.source.invalid(fault));
    }
    Ok(())
}

/// Marks both tensors of an overlapping pair as faulty. `entries` are sorted by their offsets, and
/// `checked` has a result for each.
fn mark_overlaps(entries: &[(Cow<'_, str>, Entry<'_>)], checked: &mut [Checked]) {
    let span = |index: usize| {
        let (start, end) = entries[index].1.data_offsets;
        start..end
    };
    // Of the tensors so far, the one that ends last.
    let mut farthest: Option<usize> = None;
    for index in (0..entries.len()).filter(|&index| !span(index).is_empty()) {
        if let Some(earlier) = farthest
            && span(earlier).end > span(index).start
        {
            for (one, other) in [(index, earlier), (earlier, index)] {
                if checked[one].is_ok() {
                    let name = &entries[other].0;
                    let fault = format!(
                        "has offsets {:?}, which overlap {:?} of {name:.200}",
                        span(one),
                        span(other)
                    );
                    checked[one] = Err(fault.into());
                }
            }
        }
        if farthest.is_none_or(|earlier| span(earlier).end < span(index).end) {
            farthest = Some(index);
        }
    }
}

fn stated_len(reader: &mut dyn Read) -> std::io::Result<u64> {
    let mut prefix = [0; PREFIX_BYTES as usize];
    reader.read_exact(&mut prefix)?;
    Ok(u64::from_le_bytes(prefix))
}

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    dtype: Text<'a>,
    shape: Shape,
    data_offsets: (u64, u64),
}

struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Vec<(Cow<'de, str>, Entry<'de>)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(Text(name)) = map.next_key()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            if entries.len() == MAX_MEMBERS {
                return Err(A::Error::custom(format_args!("it lists more than {MAX_MEMBERS} tensors")));
            }
            let entry = map
                .next_value()
                .map_err(|cause| A::Error::custom(format_args!("tensor {name:.400}: {cause}")))?;
            entries.push((name, entry));
        }
        Ok(entries)
    }
}

/// Dimensions, slowest first. They are held inline because a model may have 300,000 tensors.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::checkpoint) struct Shape {
    dims: [u64; MAX_RANK],
    rank: usize,
}

impl Deref for Shape {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.dims[..self.rank.min(MAX_RANK)]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of dimensions")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut dims: A) -> Result<Self, A::Error> {
        while let Some(dim) = dims.next_element()? {
            if let Some(stored) = self.dims.get_mut(self.rank) {
                *stored = dim;
            }
            self.rank += 1;
        }
        Ok(self)
    }
}
