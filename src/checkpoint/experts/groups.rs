//! Checks the forms that have a zero point for each group of columns: AWQ, GPTQ and compressed-tensors.
//!
//! Each has variants that pack their parts in other ways. Shapes that fit none of those here are taken for such a
//! variant, and not for damage.

use super::Projection;
use super::names::Part;
use super::shapes::Size;
use crate::checkpoint::{Plane, SourceFile};
use crate::error::{Error, Result};

/// A projection's weight, and the planes that go with it.
pub(super) struct Parts {
    pub projection: Projection,
    pub weight: Plane,
    pub others: Vec<(Part, Plane)>,
}

impl Parts {
    fn get(&self, wanted: Part) -> Option<&Plane> {
        self.others.iter().find(|(part, _)| *part == wanted).map(|(_, plane)| plane)
    }

    /// AWQ's and GPTQ's scales are `[groups, out]`.
    fn groups_and_outputs(&self, files: &[SourceFile]) -> Result<[u64; 2]> {
        let scale = self.get(Part::Scale).unwrap_or(&self.weight);
        let shape = <[u64; 2]>::try_from(&scale.shape[..]).ok().filter(|_| self.get(Part::Scale).is_some());
        shape.ok_or_else(|| variant(scale, "scales of [groups, rows]", files))
    }

    fn require(&self, part: Part, shapes: &[&[u64]], files: &[SourceFile]) -> Result<()> {
        match self.get(part) {
            Some(plane) if !shapes.contains(&&plane.shape[..]) => {
                Err(variant(plane, &format!("{:?}", shapes[0]), files))
            }
            _ => Ok(()),
        }
    }
}

/// AWQ packs a `qweight` as `[in, out / 8]`, and GPTQ as `[in / 8, out]`, for 4 bits. The last of `projections`
/// is the down projection.
pub(super) fn check_qweights(projections: &[Parts], files: &[SourceFile]) -> Result<()> {
    let first = &projections[0];
    let [_, hidden] = projections[projections.len() - 1].groups_and_outputs(files)?;
    let [_, first_outputs] = first.groups_and_outputs(files)?;
    let width = if first.projection == Projection::GateUp { first_outputs / 2 } else { first_outputs };
    for parts in projections {
        let [outputs, inputs] =
            if parts.projection == Projection::Down { [hidden, width] } else { [first_outputs, hidden] };
        let [groups, own_outputs] = parts.groups_and_outputs(files)?;
        let words = |values: u64, bits: u64| values.saturating_mul(bits).div_ceil(32);
        let fits = |&bits: &u64| {
            own_outputs == outputs
                && parts.weight.encoding == "I32"
                && (parts.weight.shape == [inputs, words(outputs, bits)]
                    || parts.weight.shape == [words(inputs, bits), outputs])
        };
        let Some(bits) = (2..=8).find(fits) else {
            return Err(variant(&parts.weight, &format!("{outputs} rows of {inputs} values in I32"), files));
        };
        parts.require(Part::ZeroPoint, &[&[groups, words(outputs, bits)]], files)?;
        parts.require(Part::GroupIndex, &[&[inputs]], files)?;
    }
    Ok(())
}

/// compressed-tensors' zero points have the shape of its scales, or are packed along the rows.
pub(super) fn check_compressed(parts: &Parts, size: Size, files: &[SourceFile]) -> Result<()> {
    let scale = parts.get(Part::Scale).map_or(&[][..], |scale| &scale.shape);
    let groups = scale.get(1).copied().unwrap_or(1);
    let packed = |per_word| [size[0].div_ceil(per_word), groups];
    parts.require(Part::ZeroPoint, &[scale, &packed(4), &packed(8), &packed(16)], files)?;
    parts.require(Part::GroupIndex, &[&[size[1]]], files)
}

fn variant(plane: &Plane, expected: &str, files: &[SourceFile]) -> Error {
    let fault = format_args!("is {} {:?}, expected {expected}", plane.encoding, plane.shape);
    plane.invalid(files, fault).unserved_form()
}
