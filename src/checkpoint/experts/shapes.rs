//! Checks that a bank's planes belong together. Shapes are as stored, so they may be packed or transposed.

use super::Projection;
use crate::checkpoint::{Plane, SourceFile};
use crate::error::Result;

/// The freedoms that a format allows.
#[derive(Clone, Copy, Default)]
pub(super) struct Storage {
    /// An integer element may hold several values.
    pub packed: bool,
    /// Matrices may be `[in, out]`.
    pub transposable: bool,
    /// The rows and columns that share a scale, if the checkpoint says.
    pub block: Option<[u64; 2]>,
}

/// A projection's size in values, `[out, in]`.
pub(super) type Size = [u64; 2];

impl Storage {
    /// The size of each of `weights`, which end with the down projection and have two or more dimensions.
    pub fn sizes(self, weights: &[(Projection, &Plane)], files: &[SourceFile]) -> Result<Vec<Size>> {
        self.sizes_if(false, weights, files).or_else(|fault| {
            self.transposable.then(|| self.sizes_if(true, weights, files).ok()).flatten().ok_or(fault)
        })
    }

    fn sizes_if(
        self,
        transposed: bool,
        weights: &[(Projection, &Plane)],
        files: &[SourceFile],
    ) -> Result<Vec<Size>> {
        let matrix = |plane: &Plane| {
            // gpt-oss cuts each row into blocks, which makes a third dimension.
            let (rows, columns) = (plane.shape[0], plane.shape[1..].iter().product());
            if transposed { [columns, rows] } else { [rows, columns] }
        };
        let (inputs, down) = (&weights[..weights.len() - 1], weights[weights.len() - 1].1);
        let [hidden, down_columns] = matrix(down);
        let (mut sizes, mut width) = (Vec::new(), None);
        for &(projection, plane) in inputs {
            let [rows, columns] = matrix(plane);
            // Without a gate tensor, some converters keep the gate's rows in the up projection.
            let fusings: &[u64] = match projection {
                Projection::GateUp => &[2],
                _ if inputs.len() == 1 => &[1, 2],
                _ => &[1],
            };
            let packing = packing_of(self.packings(plane), hidden, columns);
            let down_packings = match &packing {
                // Bytes of one type hold values of one size. Wider integers may mix sizes.
                Some(same) if plane.encoding == down.encoding && is_byte(down) => std::slice::from_ref(same),
                _ => self.packings(down),
            };
            let fits = |&own: &u64| {
                packing.is_some()
                    && width.is_none_or(|width| width == own)
                    && packing_of(down_packings, own, down_columns).is_some()
            };
            let mut widths =
                fusings.iter().filter(|&&fused| rows.is_multiple_of(fused)).map(|fused| rows / fused);
            let Some(own) = widths.find(fits) else {
                let expected = width.unwrap_or(down_columns.saturating_mul(down_packings[0]));
                return Err(plane.invalid(
                    files,
                    format_args!(
                        "has experts of shape {:?}, expected {} rows of {hidden} values to match {:?} of {}",
                        plane.shape,
                        expected.saturating_mul(fusings[0]),
                        down.shape,
                        down.tensor()
                    ),
                ));
            };
            width = Some(own);
            sizes.push([rows, hidden]);
        }
        sizes.extend(width.map(|width| [hidden, width]));
        Ok(sizes)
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
        // The FP4 formats fix their blocks.
        let fixed = match &*scale.encoding {
            "F8_E4M3" if is_packed_fp4 => Some(16),
            "F8_E8M0" | "U8" if is_packed_fp4 => Some(32),
            _ => None,
        };
        let fits = |[scale_rows, scale_columns]: Size| {
            let is_blocks = |[tall, wide]: Size| {
                // A fused gate and up may each round up on its own.
                (scale_rows == rows.div_ceil(tall) || scale_rows == 2 * (rows / 2).div_ceil(tall))
                    && scale_columns == columns.div_ceil(wide)
            };
            let mut sides = (0..=10).map(|log| 1 << log);
            match fixed {
                Some(wide) => is_blocks([1, wide]),
                None if scale_columns == 1 && [1, 2, rows].contains(&scale_rows) => true,
                None => {
                    self.block.is_some_and(is_blocks)
                        || sides.any(|side| is_blocks([1, side]) || is_blocks([side, side]))
                }
            }
        };
        let (first, rest) =
            scale.shape.split_first().map_or((1, 1), |(&first, rest)| (first, rest.iter().product()));
        if fits([first, rest]) || (self.transposable && fits([rest, first])) {
            return Ok(());
        }
        let expected = match fixed {
            Some(wide) => format!("[{rows}, {}]", columns.div_ceil(wide)),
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
