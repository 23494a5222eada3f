//! The tensors that hold tables, and their scales.

use super::{Gguf, Tensor};
use crate::checkpoint::{Extent, MAX_WIDTH};
use crate::codec::Codec;
use crate::error::{Error, Result};

/// llama.cpp's name for the one table of a model, in any family, and the name of its rows.
pub(in crate::checkpoint) const JOINED_STEM: &str = "per_layer_token_embd";
pub(in crate::checkpoint) const JOINED: &str = "per_layer_token_embd.weight";

/// A tensor that holds a table's rows.
pub(in crate::checkpoint) struct RowTensor {
    pub codec: Codec,
    pub width: usize,
    pub rows: u64,
    pub tensor: Tensor,
}

impl RowTensor {
    pub fn row_bytes(&self) -> usize {
        self.codec.row_bytes(self.width)
    }

    /// The part that holds `count` rows from `first`, which must exist.
    pub fn slice(&self, first: u64, count: u64) -> Extent {
        let whole = self.tensor.extent.clone();
        let row_bytes = self.row_bytes() as u64;
        Extent { offset: whole.offset + first * row_bytes, len: count * row_bytes, ..whole }
    }
}

impl Gguf {
    /// The error for a model that has a table's keys, and none of its tensors.
    pub fn absent_table(&self, name: &str) -> Error {
        let fault =
            format_args!("tensor {name} is missing; if it is in a GGUF of its own, give that as the table");
        self.invalid(fault).unserved_form()
    }

    /// A tensor of at least `min_rows` rows that can be decoded, `width` values wide if that is known.
    pub fn row_tensor(&self, name: &str, width: Option<u64>, min_rows: u64) -> Result<RowTensor> {
        let tensor = self.tensor(name)?;
        if tensor.dims[0] > MAX_WIDTH {
            return Err(self.mismatch(&tensor, format_args!("rows of at most {MAX_WIDTH} values")));
        }
        let codec = match tensor.kind.name {
            "F8_E4M3" => Some(Codec::fp8(1.0)),
            "MXFP8" => Some(Codec::Mxfp8),
            other => Codec::ggml(other),
        };
        let Some(codec) = codec else {
            let expected = "a type whose rows can be decoded, such as F16, Q8_0 or Q4_K";
            return Err(self.mismatch(&tensor, expected).unserved_form());
        };
        let width = width.unwrap_or(tensor.dims[0]);
        match tensor.dims[..] {
            [columns, rows] | [columns, rows, 1] | [columns, rows, 1, 1]
                if columns == width && rows >= min_rows =>
            {
                Ok(RowTensor { codec, width: width as usize, rows, tensor })
            }
            _ => Err(self.mismatch(&tensor, format_args!("[{width}, {min_rows}] or more rows"))),
        }
    }

    /// A row tensor's `codec`, with the one F32 that `{stem}.scale` multiplies its values by, if there is one.
    pub fn with_scale(&self, stem: &str, codec: &Codec) -> Result<Codec> {
        let name = format!("{stem}.scale");
        self.refuse_siblings(stem, Some(&name))?;
        if !self.contains(&name) {
            return Ok(codec.clone());
        }
        let tensor = self.tensor(&name)?;
        // Some forks keep a scale for each row or block under this name.
        if tensor.kind.name != "F32" || tensor.extent.len != 4 {
            return Err(self.mismatch(&tensor, "one F32 value").unserved_form());
        }
        let source = &self.files[tensor.extent.file];
        let bytes = source.read(&source.reopen_buffered()?, tensor.extent.offset, 4)?;
        let scale = f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        if !(scale.is_finite() && scale > 0.0) {
            return Err(
                source.invalid(format_args!("tensor {name} is {scale}, expected a finite positive scale"))
            );
        }
        match codec {
            Codec::Fp8(_) => Ok(Codec::fp8(scale)),
            Codec::Bf16 | Codec::Ggml(_) => Ok(codec.clone().scaled(scale)),
            _ => Err(self.mismatch(&tensor, format_args!("no scale for {}", codec.name())).unserved_form()),
        }
    }
}
