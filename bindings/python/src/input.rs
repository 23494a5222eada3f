//! Arguments: integers from lists, arrays or tensors, and names of choices.

use std::ptr::with_exposed_provenance;
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PySequence, PyString};
use understage::{Device, Dtype, Priority, Sequence};

use crate::Object;
use crate::error::{refusal, require};
use crate::foreign::{Foreign, device_of};

const MAX_DIMENSIONS: usize = 8;

/// A rectangular array of integers.
pub struct Integers<T> {
    pub values: Vec<T>,
    pub shape: Vec<usize>,
}

impl<T: TryFrom<i128>> Integers<T> {
    /// `name` is the argument's name, for error messages.
    pub fn read(object: &Object<'_>, name: &str) -> PyResult<Self> {
        let mut values = Vec::new();
        let shape = append(object, name, &mut values, 0)?;
        Ok(Self { values, shape })
    }

    /// For an argument that is one list.
    pub fn list(object: &Object<'_>, name: &str) -> PyResult<Vec<T>> {
        let Self { values, shape } = Self::read(object, name)?;
        require!(shape.len() == 1, "{name} has shape {shape:?}, expected one dimension");
        Ok(values)
    }
}

/// Appends the integers of `object`, which may be nested, to `values`. Returns their shape.
fn append<T: TryFrom<i128>>(
    object: &Object<'_>,
    name: &str,
    values: &mut Vec<T>,
    depth: usize,
) -> PyResult<Vec<usize>> {
    let mut push = |value: i128| -> PyResult<()> {
        let position = values.len();
        let value = T::try_from(value)
            .map_err(|_| refusal!("{name} has {value} at position {position}, which is out of range"))?;
        values.push(value);
        Ok(())
    };
    require!(depth <= MAX_DIMENSIONS, "{name} has more than {MAX_DIMENSIONS} dimensions");
    if object.is_instance_of::<PyInt>() {
        let value =
            object.extract::<i64>().map_err(|_| refusal!("{name} has {object}, which is out of range"));
        push(value?.into())?;
        return Ok(Vec::new());
    }
    if let Some(array) = packed_on_host(object)? {
        let size = array.dtype.element_size();
        let is_signed = array.dtype.code.0 == 0;
        // SAFETY: the array is packed host memory, which its export keeps, and it is not empty.
        let bytes = unsafe {
            std::slice::from_raw_parts(with_exposed_provenance::<u8>(array.address), array.values() * size)
        };
        for value in bytes.chunks_exact(size) {
            let mut wide = [if is_signed && value[size - 1] >= 0x80 { 0xFF } else { 0 }; 16];
            wide[..size].copy_from_slice(value);
            push(i128::from_le_bytes(wide))?;
        }
        return Ok(array.shape);
    }
    if let Some(to_list) = object.getattr_opt("tolist")? {
        return append(&to_list.call0()?, name, values, depth + 1);
    }
    // A string is a sequence too, but not one of integers.
    let items = match object.cast::<PySequence>() {
        Ok(items) if !object.is_instance_of::<PyString>() => items,
        _ => {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!("{name} holds a {kind}, expected integers")));
        }
    };
    let mut count = 0;
    let mut inner = None;
    for item in items.try_iter()? {
        let shape = append(&item?, name, values, depth + 1)?;
        let first = inner.get_or_insert_with(|| shape.clone());
        require!(*first == shape, "{name} has items of shapes {first:?} and {shape:?}, expected one shape");
        count += 1;
    }
    Ok(std::iter::once(count).chain(inner.unwrap_or_default()).collect())
}

/// Borrows `object` if it is a packed array of integers or booleans in host memory, which can be read in
/// place. Any other array goes through `tolist`.
fn packed_on_host(object: &Object<'_>) -> PyResult<Option<Foreign>> {
    // DLPack's codes for signed, unsigned and boolean.
    const INTEGER_CODES: [u8; 3] = [0, 1, 6];
    if !object.hasattr("__dlpack__")? || !matches!(device_of(object), Ok(Some(Device::Host))) {
        return Ok(None);
    }
    Ok(Foreign::borrow(object, Device::Host, None).ok().filter(|array| {
        let dtype = array.dtype;
        let is_integer = INTEGER_CODES.contains(&dtype.code.0)
            && [8, 16, 32, 64].contains(&dtype.bits)
            && dtype.lanes == 1;
        is_integer && array.values() > 0 && array.is_packed_from(0)
    }))
}

/// One sequence, a matrix of them, or a list of them with any lengths.
fn ragged<T: TryFrom<i128> + Clone>(object: &Object<'_>, name: &str) -> PyResult<Vec<Vec<T>>> {
    let first = object.cast::<PySequence>().ok().and_then(|items| items.get_item(0).ok());
    if first.is_some_and(|first| !first.is_instance_of::<PyInt>() && first.len().is_ok()) {
        return object.try_iter()?.map(|item| Integers::list(&item?, name)).collect();
    }
    let Integers { values, shape } = Integers::<T>::read(object, name)?;
    match shape[..] {
        [_] => Ok(vec![values]),
        [count, len] => Ok((0..count).map(|index| values[index * len..][..len].to_vec()).collect()),
        _ => Err(refusal!("{name} has shape {shape:?}, expected [token] or [sequence, token]")),
    }
}

/// The tokens, histories and masks of a request, which its [`Sequence`]s borrow.
pub struct Batch {
    tokens: Vec<Vec<u32>>,
    histories: Option<Vec<Vec<u32>>>,
    masks: Option<Vec<Vec<bool>>>,
}

impl Batch {
    pub fn read(
        tokens: &Object<'_>,
        history: Option<&Object<'_>>,
        mask: Option<&Object<'_>>,
    ) -> PyResult<Self> {
        let tokens = ragged(tokens, "tokens")?;
        let alongside = |object: &Object<'_>, name: &str| {
            let lists = ragged::<u32>(object, name)?;
            let found = lists.len();
            let expected = tokens.len();
            require!(found == expected, "{name} has {found} sequences, expected {expected} as in tokens");
            Ok(lists)
        };
        let histories = history.map(|history| alongside(history, "history")).transpose()?;
        let masks = mask.map(|mask| alongside(mask, "mask")).transpose()?;
        if let Some(entry) = masks.iter().flatten().flatten().find(|&&entry| entry > 1) {
            return Err(refusal!("mask holds {entry}, expected 1 for text and 0 for masked"));
        }
        let to_flags = |mask: &Vec<u32>| mask.iter().map(|&entry| entry == 1).collect();
        Ok(Self { tokens, histories, masks: masks.map(|masks| masks.iter().map(to_flags).collect()) })
    }

    pub fn sequences(&self) -> Vec<Sequence<'_>> {
        let sequence = |index: usize| {
            let history = self.histories.as_ref().map_or(&[][..], |histories| &histories[index]);
            let sequence = Sequence::new(history, &self.tokens[index]);
            self.masks.as_ref().map_or(sequence, |masks| sequence.mask(&masks[index]))
        };
        (0..self.tokens.len()).map(sequence).collect()
    }

    pub fn tokens(&self) -> usize {
        self.tokens.iter().map(Vec::len).sum()
    }
}

pub fn indices(object: Option<&Object<'_>>, name: &str) -> PyResult<Option<Vec<usize>>> {
    object.map(|object| Integers::list(object, name)).transpose()
}

pub fn dtype(name: &str) -> PyResult<Dtype> {
    match name {
        "f32" => Ok(Dtype::F32),
        "bf16" => Ok(Dtype::Bf16),
        "raw" => Ok(Dtype::Raw),
        _ => Err(refusal!("unknown dtype {name:?}, expected \"f32\", \"bf16\" or \"raw\"")),
    }
}

pub fn priority(name: Option<&str>) -> PyResult<Option<Priority>> {
    match name {
        None => Ok(None),
        Some("decode") => Ok(Some(Priority::Decode)),
        Some("prefill") => Ok(Some(Priority::Prefill)),
        Some(name) => Err(refusal!("unknown priority {name:?}, expected \"decode\" or \"prefill\"")),
    }
}

pub fn timeout(seconds: f64) -> PyResult<Duration> {
    require!((0.0..).contains(&seconds), "timeout is {seconds}, expected 0 or more seconds");
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Applies a builder's method if there is a value for it.
pub fn with<R, T>(request: R, value: Option<T>, set: impl FnOnce(R, T) -> R) -> R {
    match value {
        Some(value) => set(request, value),
        None => request,
    }
}
