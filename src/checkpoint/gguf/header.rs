//! Parses the header of one GGUF file, with every count and length bounded.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;

use sha2::{Digest, Sha256};

use super::{known_bytes, min_bytes};
use crate::checkpoint::evidence::HeaderEvidence;
use crate::checkpoint::unfinished::STARTS_WITH_ZEROS;
use crate::checkpoint::{MAX_LABEL_BYTES, SourceFile};
use crate::error::Result;

const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_NAME_BYTES: u64 = 65_535;
/// Some files hold a whole tokenizer.json in one string.
const MAX_STRING_BYTES: u64 = 64 << 20;
/// The most keys, and the most tensors.
const MAX_ENTRIES: u64 = 1 << 18;
/// The most strings and arrays inside arrays. They vary in length, so each must be skipped separately.
const MAX_ITEMS: u64 = 1 << 22;
const MAX_ALL_NAMES_BYTES: u64 = 32 << 20;
const MAX_NESTING: u32 = 4;
const MAX_DIMS: u32 = 4;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(super) enum Value {
    Integer(i128),
    Text(String),
    /// A string that is longer than any that we use, with its length.
    LongText(usize),
    /// Kept as stored, because most arrays are never looked at.
    Integers(IntegerType, Vec<u8>),
    /// An array of anything else, with its length.
    Array(u64),
    Other,
}

impl Value {
    /// Converters disagree on the types of integers, so only their low 64 bits are compared. Values that are not
    /// kept agree with anything of their kind.
    pub fn agrees_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Integer(own), Self::Integer(other)) => *own as u64 == *other as u64,
            (Self::Text(own), Self::Text(other)) => own == other,
            (Self::Integers(own_type, own), Self::Integers(other_type, other)) => {
                let own = own.chunks_exact(own_type.bytes).map(|bytes| own_type.decode(bytes) as u64);
                own.eq(other.chunks_exact(other_type.bytes).map(|bytes| other_type.decode(bytes) as u64))
            }
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Text(text) => write!(f, "\"{text:.80}\""),
            Self::LongText(len) => write!(f, "a string of {len} bytes"),
            Self::Integers(..) => f.write_str("an array of integers"),
            Self::Array(_) => f.write_str("an array of other values"),
            Self::Other => f.write_str("a float or a boolean"),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct IntegerType {
    pub bytes: usize,
    signed: bool,
}

impl IntegerType {
    fn of(value_type: u32) -> Option<Self> {
        let bytes = match value_type {
            0 | 1 => 1,
            2 | 3 => 2,
            4 | 5 => 4,
            10 | 11 => 8,
            _ => return None,
        };
        Some(Self { bytes, signed: value_type % 2 == 1 })
    }

    pub fn decode(self, bytes: &[u8]) -> i128 {
        let negative = self.signed && bytes[self.bytes - 1] & 0x80 != 0;
        bytes.iter().rev().fold(-i128::from(negative), |value, &byte| value << 8 | i128::from(byte))
    }
}

pub(super) struct TensorRecord {
    pub name: String,
    /// The fastest-varying dimension comes first.
    pub dims: Vec<u64>,
    pub type_id: u32,
    /// From the start of the file.
    pub offset: u64,
}

/// How much of each limit the headers so far have used. The files of a split GGUF share the limits.
#[derive(Default)]
pub(super) struct Usage {
    bytes: u64,
    tensors: u64,
    keys: u64,
    items: u64,
    name_bytes: u64,
}

pub(in crate::checkpoint) struct Header {
    pub(super) keys: BTreeMap<String, Value>,
    pub(super) tensors: Vec<TensorRecord>,
    /// Every tensor's offset from the first is a multiple of this.
    pub alignment: u64,
    pub evidence: HeaderEvidence,
}

impl Header {
    pub(super) fn read(source: &SourceFile, reader: &mut dyn Read, usage: &mut Usage) -> Result<Self> {
        let mut parser =
            Parser { source, reader, usage, position: 0, hasher: Sha256::new(), buffer: Vec::new() };
        let magic = if source.size() < 4 { &[] } else { parser.bytes(4)? };
        if magic == [0; 4] {
            return Err(source.invalid(STARTS_WITH_ZEROS));
        }
        if magic != b"GGUF" {
            return Err(
                source.invalid("it does not start with GGUF; expected a GGUF file or a Hugging Face folder")
            );
        }
        let version = parser.u32()?;
        if !(2..=3).contains(&version) {
            return Err(
                source.invalid(format_args!("GGUF version is {version}, expected 2 or 3, little-endian"))
            );
        }
        let tensor_count = parser.u64()?;
        let key_count = parser.u64()?;
        charge(source, &mut parser.usage.tensors, tensor_count, MAX_ENTRIES, "tensors")?;
        charge(source, &mut parser.usage.keys, key_count, MAX_ENTRIES, "keys")?;

        let mut keys = BTreeMap::new();
        for _ in 0..key_count {
            let key = parser.name("a key")?;
            if keys.contains_key(&key) {
                return Err(source.invalid(format_args!("key {key} is listed twice")));
            }
            let value_type = parser.u32()?;
            let value = parser.value(&key, value_type, 0)?;
            keys.insert(key, value);
        }
        let mut tensors = (0..tensor_count).map(|_| parser.tensor()).collect::<Result<Vec<_>>>()?;

        let alignment = match keys.get("general.alignment") {
            None => 32,
            Some(&Value::Integer(value @ 1..=0x8000_0000)) if value.count_ones() == 1 => value as u64,
            Some(value) => {
                return Err(source.invalid(format_args!(
                    "key general.alignment is {value}, expected a power of two up to 2^31"
                )));
            }
        };
        let data_start = parser.position.next_multiple_of(alignment);
        for TensorRecord { name, offset, .. } in &mut tensors {
            if !offset.is_multiple_of(alignment) {
                return Err(source.invalid(format_args!(
                    "tensor {name} has offset {offset}, expected a multiple of {alignment}"
                )));
            }
            *offset = offset.saturating_add(data_start);
        }
        let last = tensors.iter().max_by_key(|record| (record.offset, min_bytes(record)));
        let evidence = HeaderEvidence {
            base: data_start,
            end: last.and_then(|record| record.offset.checked_add(known_bytes(record)?)),
            len: parser.position,
            digest: parser.hasher.finalize().into(),
            find_base: |source, reader| {
                Some(Self::read(source, reader, &mut Usage::default()).ok()?.evidence.base)
            },
        };
        Ok(Self { keys, tensors, alignment, evidence })
    }
}

/// Adds `amount` to `used`, and refuses the file if the total is over `limit`.
fn charge(source: &SourceFile, used: &mut u64, amount: u64, limit: u64, what: &str) -> Result<()> {
    let before = *used;
    *used = before.saturating_add(amount);
    if *used > limit {
        let others = if before == 0 { String::new() } else { format!(" after {before} others") };
        return Err(
            source.invalid(format_args!("it claims {amount} {what}{others}, expected at most {limit}"))
        );
    }
    Ok(())
}

struct Parser<'a> {
    source: &'a SourceFile,
    reader: &'a mut dyn Read,
    usage: &'a mut Usage,
    position: u64,
    hasher: Sha256,
    /// The bytes last read. It is reused, because most of a header is a tokenizer's strings, which are
    /// skipped.
    buffer: Vec<u8>,
}

impl Parser<'_> {
    fn bytes(&mut self, len: u64) -> Result<&[u8]> {
        let end = self.position.saturating_add(len);
        let size = self.source.size();
        if end > size.min(MAX_HEADER_BYTES) {
            return Err(self.source.invalid(format_args!(
                "its GGUF header runs to byte {end}, but the file has {size} bytes and the limit is {MAX_HEADER_BYTES}"
            )));
        }
        charge(self.source, &mut self.usage.bytes, len, MAX_HEADER_BYTES, "bytes of header")?;
        self.buffer.resize(len as usize, 0);
        self.reader.read_exact(&mut self.buffer).map_err(|cause| self.source.io_error(cause))?;
        self.hasher.update(&self.buffer);
        self.position = end;
        Ok(&self.buffer)
    }

    fn integer(&mut self, kind: IntegerType) -> Result<i128> {
        Ok(kind.decode(self.bytes(kind.bytes as u64)?))
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(self.integer(IntegerType { bytes: 4, signed: false })? as u32)
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(self.integer(IntegerType { bytes: 8, signed: false })? as u64)
    }

    fn string(&mut self, what: impl fmt::Display, limit: u64) -> Result<&[u8]> {
        let len = self.u64()?;
        if len > limit {
            return Err(self
                .source
                .invalid(format_args!("{what} claims {len} bytes, expected at most {limit}")));
        }
        self.bytes(len)
    }

    fn name(&mut self, what: &str) -> Result<String> {
        let name = String::from_utf8_lossy(self.string(what, MAX_NAME_BYTES)?).into_owned();
        let len = name.len() as u64;
        charge(self.source, &mut self.usage.name_bytes, len, MAX_ALL_NAMES_BYTES, "bytes of names")?;
        Ok(name)
    }

    fn text(&mut self, key: &str) -> Result<&[u8]> {
        self.string(format_args!("a string in key {key}"), MAX_STRING_BYTES)
    }

    fn value(&mut self, key: &str, value_type: u32, depth: u32) -> Result<Value> {
        if let Some(kind) = IntegerType::of(value_type) {
            return self.integer(kind).map(Value::Integer);
        }
        match value_type {
            // Some files have strings that are not UTF-8, though never in a key that we use.
            STRING => Ok(match self.text(key)? {
                text if text.len() > MAX_LABEL_BYTES => Value::LongText(text.len()),
                text => Value::Text(String::from_utf8_lossy(text).into_owned()),
            }),
            ARRAY if depth < MAX_NESTING => self.array(key, depth),
            ARRAY => Err(self.source.invalid(format_args!("key {key} nests more than {MAX_NESTING} arrays"))),
            _ => self.skip_plain(key, value_type, 1).map(|()| Value::Other),
        }
    }

    fn array(&mut self, key: &str, depth: u32) -> Result<Value> {
        let element_type = self.u32()?;
        let count = self.u64()?;
        if let Some(kind) = IntegerType::of(element_type) {
            // The value keeps the buffer, so start a new one. The old one may have the capacity of a
            // very long string.
            self.buffer = Vec::new();
            self.bytes(count.saturating_mul(kind.bytes as u64))?;
            return Ok(Value::Integers(kind, std::mem::take(&mut self.buffer)));
        }
        if let STRING | ARRAY = element_type {
            charge(self.source, &mut self.usage.items, count, MAX_ITEMS, "strings and arrays inside arrays")?;
        }
        match element_type {
            STRING => (0..count).try_for_each(|_| self.text(key).map(drop))?,
            ARRAY => (0..count).try_for_each(|_| self.value(key, ARRAY, depth + 1).map(drop))?,
            _ => self.skip_plain(key, element_type, count)?,
        }
        Ok(Value::Array(count))
    }

    /// Skips floats and booleans.
    fn skip_plain(&mut self, key: &str, value_type: u32, count: u64) -> Result<()> {
        let bytes = match value_type {
            6 => 4,
            7 => 1,
            12 => 8,
            _ => {
                return Err(self
                    .source
                    .invalid(format_args!("key {key} has type {value_type}, expected 0 to 12")));
            }
        };
        self.bytes(count.saturating_mul(bytes)).map(drop)
    }

    fn tensor(&mut self) -> Result<TensorRecord> {
        let name = self.name("a tensor's name")?;
        let rank = self.u32()?;
        if rank > MAX_DIMS {
            return Err(self
                .source
                .invalid(format_args!("tensor {name} has {rank} dimensions, expected at most {MAX_DIMS}")));
        }
        let dims = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        Ok(TensorRecord { name, dims, type_id: self.u32()?, offset: self.u64()? })
    }
}
