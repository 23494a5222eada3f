//! The header of one safetensors file.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;

use safetensors::tensor::TensorInfo;
use serde::Deserializer;
use serde::de::{Error as _, IgnoredAny, MapAccess, Visitor};

use super::SourceFile;
use crate::error::Result;

pub(super) const MAX_JSON_BYTES: u64 = 64 << 20;

pub(super) struct Header {
    data_start: u64,
    pub tensors: BTreeMap<String, TensorInfo>,
}

impl Header {
    pub fn read(source: &SourceFile, file: &File) -> Result<Self> {
        let size = source.size();
        let Some(room) = size.checked_sub(8) else {
            return Err(source.invalid(format_args!("it has {size} bytes, expected a safetensors header")));
        };
        let len = source.read(file, 0, 8)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
        if len > room.min(MAX_JSON_BYTES) {
            return Err(source.invalid(format_args!(
                "its safetensors header claims {len} bytes, but the file has {size} and the limit is {MAX_JSON_BYTES}"
            )));
        }
        let json = source.read(file, 8, len as usize)?;
        let mut parser = serde_json::Deserializer::from_slice(&json);
        let tensors = parser
            .deserialize_map(UniqueTensors)
            .and_then(|tensors| parser.end().map(|()| tensors))
            .map_err(|cause| source.invalid(format_args!("bad safetensors header: {cause}")))?;
        Ok(Self { data_start: 8 + len, tensors })
    }

    /// The tensor's offset and length in the file, once they agree with its shape and the file.
    pub fn byte_range(&self, source: &SourceFile, name: &str, info: &TensorInfo) -> Result<(u64, u64)> {
        let (begin, end) = info.data_offsets;
        let bits = info.shape.iter().try_fold(info.dtype.bitsize(), |bits, &dim| bits.checked_mul(dim));
        let Some(len) = bits.map(|bits| bits.div_ceil(8)) else {
            return Err(
                source.invalid(format_args!("tensor {name} has an impossible shape {:?}", info.shape))
            );
        };
        if end.checked_sub(begin) != Some(len) {
            return Err(source.invalid(format_args!(
                "tensor {name} has offsets {begin}..{end}, expected {len} bytes for {} {:?}",
                info.dtype, info.shape
            )));
        }
        let offset = self.data_start.saturating_add(begin as u64);
        source.check_extent(name, offset, len as u64)?;
        Ok((offset, len as u64))
    }
}

/// A plain map would let the last of two equal names win, and would not name a bad entry.
struct UniqueTensors;

impl<'de> Visitor<'de> for UniqueTensors {
    type Value = BTreeMap<String, TensorInfo>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut tensors = BTreeMap::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let info =
                map.next_value().map_err(|cause| A::Error::custom(format_args!("tensor {name}: {cause}")))?;
            if tensors.insert(name.clone(), info).is_some() {
                return Err(A::Error::custom(format_args!("tensor {name} is listed twice")));
            }
        }
        Ok(tensors)
    }
}
