//! Parses the header of one GGUF file, with every count and length bounded.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};

use crate::checkpoint::SourceFile;
use crate::error::Result;

const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: u64 = 1 << 20;
const MAX_NESTING: u32 = 4;
const MAX_DIMS: u32 = 4;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(super) enum Value {
    Integer(i128),
    Text(String),
    /// Kept as stored, because most arrays are never looked at.
    Integers(IntegerType, Vec<u8>),
    Other,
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
    /// Fastest first.
    pub dims: Vec<u64>,
    pub type_id: u32,
    /// From the start of the file.
    pub offset: u64,
}

pub(super) struct Header {
    pub keys: BTreeMap<String, Value>,
    pub tensors: Vec<TensorRecord>,
}

impl Header {
    pub fn read(source: &SourceFile, file: File) -> Result<Self> {
        let mut parser = Parser { source, reader: BufReader::new(file), position: 0 };
        if source.size() < 4 || parser.bytes(4)? != b"GGUF" {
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
        let tensor_count = parser.count("tensors")?;
        let key_count = parser.count("keys")?;

        let mut keys = BTreeMap::new();
        for _ in 0..key_count {
            let key = parser.string()?;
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
            Some(_) => return Err(source.invalid("key general.alignment is not a power of two")),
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
        Ok(Self { keys, tensors })
    }
}

struct Parser<'a> {
    source: &'a SourceFile,
    reader: BufReader<File>,
    position: u64,
}

impl Parser<'_> {
    fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        let (end, size) = (self.position.saturating_add(len), self.source.size());
        if end > size.min(MAX_HEADER_BYTES) {
            return Err(self.source.invalid(format_args!(
                "its GGUF header runs to byte {end}, but the file has {size} bytes and the limit is {MAX_HEADER_BYTES}"
            )));
        }
        let mut bytes = vec![0; len as usize];
        self.reader.read_exact(&mut bytes).map_err(|cause| self.source.io_error(cause))?;
        self.position = end;
        Ok(bytes)
    }

    fn integer(&mut self, kind: IntegerType) -> Result<i128> {
        Ok(kind.decode(&self.bytes(kind.bytes as u64)?))
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(self.integer(IntegerType { bytes: 4, signed: false })? as u32)
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(self.integer(IntegerType { bytes: 8, signed: false })? as u64)
    }

    fn count(&mut self, what: &str) -> Result<u64> {
        match self.u64()? {
            count @ ..=MAX_ENTRIES => Ok(count),
            count => Err(self
                .source
                .invalid(format_args!("it claims {count} {what}, expected at most {MAX_ENTRIES}"))),
        }
    }

    fn string(&mut self) -> Result<String> {
        let len = self.u64()?;
        // Tokenizers' strings are not always UTF-8, and none that we use is affected.
        Ok(String::from_utf8_lossy(&self.bytes(len)?).into_owned())
    }

    fn value(&mut self, key: &str, value_type: u32, depth: u32) -> Result<Value> {
        if let Some(kind) = IntegerType::of(value_type) {
            return self.integer(kind).map(Value::Integer);
        }
        match value_type {
            STRING => self.string().map(Value::Text),
            ARRAY if depth < MAX_NESTING => self.array(key, depth),
            ARRAY => Err(self.source.invalid(format_args!("key {key} nests more than {MAX_NESTING} arrays"))),
            _ => self.skip_plain(key, value_type, 1),
        }
    }

    fn array(&mut self, key: &str, depth: u32) -> Result<Value> {
        let (element_type, count) = (self.u32()?, self.u64()?);
        if let Some(kind) = IntegerType::of(element_type) {
            return Ok(Value::Integers(kind, self.bytes(count.saturating_mul(kind.bytes as u64))?));
        }
        if !matches!(element_type, STRING | ARRAY) {
            return self.skip_plain(key, element_type, count);
        }
        for _ in 0..count {
            self.value(key, element_type, depth + 1)?;
        }
        Ok(Value::Other)
    }

    /// Passes over floats and booleans.
    fn skip_plain(&mut self, key: &str, value_type: u32, count: u64) -> Result<Value> {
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
        self.bytes(count.saturating_mul(bytes)).map(|_| Value::Other)
    }

    fn tensor(&mut self) -> Result<TensorRecord> {
        let (name, rank) = (self.string()?, self.u32()?);
        if rank > MAX_DIMS {
            return Err(self
                .source
                .invalid(format_args!("tensor {name} has {rank} dimensions, expected at most {MAX_DIMS}")));
        }
        let dims = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        Ok(TensorRecord { name, dims, type_id: self.u32()?, offset: self.u64()? })
    }
}
