//! Cuts long histories down to the tokens that a hash can see, so that a step's cost does not grow with its text.

use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice};

use crate::Object;
use crate::integers::Argument;

/// No table looks further back, and the core checks no earlier token.
const VISIBLE_TOKENS: usize = 15;
/// Cutting pays only if the histories have more tokens than this, on average.
const MAX_UNCUT_TOKENS: usize = 32;
/// With more sequences, cutting would take too long to go without a pause for Ctrl-C.
const MAX_SEQUENCES: usize = 1 << 16;

/// The histories and the masks without their starts, or `None` if they are short enough as they are. It may fail
/// for arguments that are right, because not every sequence can be sliced.
pub fn visible_ends<'py>(
    history: &Argument<'py>,
    mask: Option<&Argument<'py>>,
) -> PyResult<Option<(Argument<'py>, Option<Argument<'py>>)>> {
    if history.count <= MAX_UNCUT_TOKENS {
        return Ok(None);
    }
    let Some(histories) = history.each_sequence(MAX_SEQUENCES.min(history.count / MAX_UNCUT_TOKENS))? else {
        return Ok(None);
    };
    let starts = histories.iter().map(|history| Ok(history.len()?.saturating_sub(VISIBLE_TOKENS)));
    let starts: Vec<usize> = starts.collect::<PyResult<_>>()?;
    let masks = match mask.map(|mask| mask.each_sequence(starts.len())).transpose()? {
        None => None,
        Some(Some(masks)) if masks.len() == starts.len() => Some(from_starts(&masks, &starts, "mask")?),
        Some(_) => return Ok(None),
    };
    Ok(Some((from_starts(&histories, &starts, "history")?, masks)))
}

/// There is at least one sequence.
fn from_starts<'py>(
    sequences: &[Object<'py>],
    starts: &[usize],
    name: &'static str,
) -> PyResult<Argument<'py>> {
    let py = sequences[0].py();
    let ends = PyList::empty(py);
    for (sequence, &start) in sequences.iter().zip(starts) {
        ends.append(sequence.get_item(PySlice::new(py, start as isize, isize::MAX, 1))?)?;
    }
    Argument::sequences(&ends, name)
}
