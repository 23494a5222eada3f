//! Checks that a bank's planes belong together. Shapes are as stored, so they may be packed or transposed.

use super::Projection;
use crate::checkpoint::gguf::GgmlType;
use crate::checkpoint::{Plane, SourceFile};
use crate::error::Result;

/// The ways in which a file format may store a matrix.
#[derive(Clone, Copy, Default)]
pub(super) struct Storage {
    /// An integer element may hold several values.
    pub packed: bool,
    /// Rows may be padded to whole blocks of their ggml type.
    pub padded: bool,
    /// Matrices may be `[in, out]`.
    pub transposable: bool,
    /// The rows and columns that share a scale, if the checkpoint says.
    pub block: Option<[u64; 2]>,
}

/// A projection's size in values, `[out, in]`.
pub(super) type Size = [u64; 2];

impl Storage {
    /// Works out the size of each of `weights`, and refuses them unless the sizes agree. The last is the
    /// down projection, and each has two or more dimensions.
    pub fn sizes(self, weights: &[(Projection, &Plane)], files: &[SourceFile]) -> Result<Vec<Size>> {
        match self.sizes_assuming(false, weights, files) {
            // If neither orientation fits, report the fault of the usual one.
            Err(fault) if self.transposable => self.sizes_assuming(true, weights, files).or(Err(fault)),
            result => result,
        }
    }

    fn sizes_assuming(
        self,
        transposed: bool,
        weights: &[(Projection, &Plane)],
        files: &[SourceFile],
    ) -> Result<Vec<Size>> {
        let matrix = |plane: &Plane| {
            // gpt-oss cuts each row into blocks, which makes a third dimension.
            let rows = plane.shape[0];
            let columns = plane.shape[1..].iter().product();
            if transposed { [columns, rows] } else { [rows, columns] }
        };
        let inputs = &weights[..weights.len() - 1];
        let (_, down) = weights[weights.len() - 1];
        let [hidden, down_columns] = matrix(down);
        let mut sizes = Vec::new();
        // The expert's intermediate width, once a projection has shown it.
        let mut width = None;
        for &(projection, plane) in inputs {
            let [rows, columns] = matrix(plane);
            // How many projections this tensor may hold. Without a gate tensor, some converters keep
            // the gate's rows in the up projection.
            let fused_counts: &[u64] = match projection {
                Projection::GateUp => &[2],
                _ if inputs.len() == 1 => &[1, 2],
                _ => &[1],
            };
            let packing = packing_of(self.packings(plane), hidden, columns)
                .or(self.fits_unevenly(plane, hidden, columns).then_some(1));
            let down_packings = match &packing {
                // Two planes of the same byte type must be packed alike. Wider integers may differ.
                Some(same) if plane.encoding == down.encoding && is_byte(down) => std::slice::from_ref(same),
                _ => self.packings(down),
            };
            let fits = |&candidate: &u64| {
                packing.is_some()
                    && width.is_none_or(|width| width == candidate)
                    && (packing_of(down_packings, candidate, down_columns).is_some()
                        || self.fits_unevenly(down, candidate, down_columns))
            };
            let mut widths =
                fused_counts.iter().filter(|&&fused| rows.is_multiple_of(fused)).map(|fused| rows / fused);
            let Some(found) = widths.find(fits) else {
                let expected = width.unwrap_or(down_columns.saturating_mul(down_packings[0]));
                return Err(plane.invalid(
                    files,
                    format_args!(
                        "has experts of shape {:?}, expected {} rows of {hidden} values to match {:?} of {}",
                        plane.shape,
                        expected.saturating_mul(fused_counts[0]),
                        down.shape,
                        down.tensor()
                    ),
                ));
            };
            width = Some(found);
            sizes.push([rows, hidden]);
        }
        sizes.extend(width.map(|width| [hidden, width]));
        Ok(sizes)
    }

    /// Whether `columns` are `values` rounded up to whole blocks, or packed at a width that divides no element.
    fn fits_unevenly(self, plane: &Plane, values: u64, columns: u64) -> bool {
        let block = GgmlType::named(&plane.encoding).filter(|_| self.padded).map(|kind| kind.elements);
        let (widths, element_bits): (&[u64], u64) = match &*plane.encoding {
            "I32" if self.packed => (&[3, 5, 6, 7], 32),
            "U8" if self.packed => (&[6], 8),
            _ => (&[], 1),
        };
        block.and_then(|block| values.checked_next_multiple_of(block)) == Some(columns)
            || widths.iter().any(|&bits| values.saturating_mul(bits).div_ceil(element_bits) == columns)
    }

    /// How many values one stored element may hold.
    fn packings(self, plane: &Plane) -> &'static [u64] {
        match &*plane.encoding {
            _ if self.packed && is_byte(plane) => &[1, 2],
            "U32" | "I32" if self.packed => &[2, 4, 8, 16],
            _ => &[1],
        }
    }

    /// Refuses a scale that is not one for the tensor, one for each row, or one for each block.
    pub fn check_scale(self, scale: &Plane, weight: &Plane, size: Size, files: &[SourceFile]) -> Result<()> {
        let [rows, columns] = size;
        let is_packed_fp4 = weight.shape.iter().product::<u64>().checked_mul(2) == rows.checked_mul(columns);
        // NVFP4 has a scale for every 16 values of a row, and MXFP4 one for every 32.
        let fp4_block = match &*scale.encoding {
            "F8_E4M3" if is_packed_fp4 => Some(16),
            "F8_E8M0" | "U8" if is_packed_fp4 => Some(32),
            _ => None,
        };
        let fits = |[scale_rows, scale_columns]: Size| {
            let is_blocks = |[block_rows, block_columns]: Size| {
                // A fused gate and up may each round up on its own.
                (scale_rows == rows.div_ceil(block_rows) || scale_rows == 2 * (rows / 2).div_ceil(block_rows))
                    && scale_columns == columns.div_ceil(block_columns)
            };
            let mut sides = (0..=10).map(|log| 1 << log);
            match fp4_block {
                Some(block_columns) => is_blocks([1, block_columns]),
                None if scale_columns == 1 && [1, 2, rows].contains(&scale_rows) => true,
                None => {
                    self.block.is_some_and(is_blocks)
                        || sides.any(|side| is_blocks([1, side]) || is_blocks([side, side]))
                }
            }
        };
        let first = scale.shape.first().copied().unwrap_or(1);
        let rest = scale.shape.iter().skip(1).product();
        if fits([first, rest]) || (self.transposable && fits([rest, first])) {
            return Ok(());
        }
        let expected = match fp4_block {
            Some(block_columns) => format!("[{rows}, {}]", columns.div_ceil(block_columns)),
            None => "one scale for each row or block, or one in all,".into(),
        };
        Err(scale.invalid(
            files,
            format_args!(
                "has scales of shape {:?}, expected {expected} for the {rows} rows of {columns} values in {}",
                scale.shape,
                weight.tensor()
            ),
        ))
    }
}

/// The one of `packings` under which `columns` elements hold `values`.
fn packing_of(packings: &[u64], values: u64, columns: u64) -> Option<u64> {
    packings.iter().copied().find(|&each| values.div_ceil(each) == columns)
}

fn is_byte(plane: &Plane) -> bool {
    matches!(&*plane.encoding, "U8" | "I8")
}
