//! Integers from lists, arrays and tensors of any size.
//!
//! A few bytes of Python can stand for billions of integers. So an argument is measured before it is converted,
//! every allocation may fail, and a long conversion pauses for Ctrl-C and for other threads.

use std::ptr::with_exposed_provenance;

use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PySequence, PySlice, PyString};
use understage::Device;

use crate::Object;
use crate::array::product;
use crate::error::{refusal, require, unless_refused};
use crate::foreign::{Foreign, device_of};
use crate::kind::Kind;
use crate::text::quoted;

const MAX_DIMENSIONS: usize = 8;
/// How many values or items are converted between two pauses. An argument with more is a long one.
const STEP: usize = 1 << 18;
/// An array with up to this many values is read faster as a list than through DLPack.
const FEW_VALUES: usize = 4;

/// A rectangular array of integers.
pub struct Integers<T> {
    pub values: Vec<T>,
    pub shape: Vec<usize>,
}

/// Lists of integers with any lengths.
pub struct Lists<T> {
    values: Vec<T>,
    /// Where in `values` each list ends.
    ends: Vec<usize>,
}

impl<T> Lists<T> {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, index: usize) -> &[T] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.values[start..self.ends[index]]
    }

    /// Those of all the lists.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    pub fn try_map<U>(self, name: &str, convert: impl Fn(&T) -> PyResult<U>) -> PyResult<Lists<U>> {
        let mut values = Vec::new();
        reserve(&mut values, self.values.len(), name)?;
        for value in &self.values {
            values.push(convert(value)?);
        }
        Ok(Lists { values, ends: self.ends })
    }
}

/// An argument that has been measured, and not yet converted.
///
/// Its limits only cut a long conversion short. A short argument is left for the core to refuse, in its words.
pub struct Argument<'py> {
    object: Object<'py>,
    name: &'static str,
    /// How many values it has, going by its lengths alone.
    pub count: usize,
    /// Whether it is taken list by list.
    is_ragged: bool,
    /// Its values must be below this.
    bound: Option<u64>,
}

impl<'py> Argument<'py> {
    /// A rectangular array. `name` is for error messages.
    pub fn new(object: &Object<'py>, name: &'static str) -> PyResult<Self> {
        Ok(Self { object: object.clone(), name, count: measure(object, 0)?, is_ragged: false, bound: None })
    }

    /// One sequence, a matrix of them, or a list of them with any lengths.
    pub fn sequences(object: &Object<'py>, name: &'static str) -> PyResult<Self> {
        let py = object.py();
        let is_ragged = match first_item(object)? {
            Some(first) if !first.is_instance_of::<PyInt>() => length(&first)?.is_some(),
            _ => false,
        };
        if !is_ragged {
            return Self::new(object, name);
        }
        let mut pace = Pace::default();
        let mut count = 0_usize;
        for item in object.try_iter()? {
            count = count.saturating_add(length(&item?)?.unwrap_or(0));
            pace.advance(py, 1)?;
        }
        Ok(Self { object: object.clone(), name, count, is_ragged, bound: None })
    }

    /// For an argument from [`Self::sequences`]: each of them, if there are from 1 to `max_count`.
    pub fn each_sequence(&self, max_count: usize) -> PyResult<Option<Vec<Object<'py>>>> {
        let object = &self.object;
        if !self.is_ragged && array_shape(object)?.is_none_or(|shape| shape.len() < 2) {
            return Ok(Some(vec![object.clone()]));
        }
        if !(1..=max_count).contains(&object.len()?) {
            return Ok(None);
        }
        object.try_iter()?.collect::<PyResult<_>>().map(Some)
    }

    pub fn py(&self) -> Python<'py> {
        self.object.py()
    }

    pub fn below(self, bound: u64) -> Self {
        Self { bound: Some(bound), ..self }
    }

    pub fn at_most(self, max_count: usize) -> PyResult<Self> {
        let Self { name, count, .. } = self;
        require!(count <= max_count.max(STEP), "{name} has {count} values, expected at most {max_count}");
        Ok(self)
    }

    pub fn read<T: Integer>(&self) -> PyResult<Integers<T>> {
        let mut conversion = Conversion::new(self)?;
        let shape = conversion.append(&self.object, 0)?;
        Ok(Integers { values: conversion.values, shape })
    }

    /// For an argument that is one list.
    pub fn read_list<T: Integer>(&self) -> PyResult<Vec<T>> {
        let Integers { values, shape } = self.read()?;
        require_one_dimension(&shape, self.name)?;
        Ok(values)
    }

    /// For an argument from [`Self::sequences`].
    pub fn read_lists<T: Integer>(&self) -> PyResult<Lists<T>> {
        let name = self.name;
        let mut ends = Vec::new();
        if self.is_ragged {
            let mut conversion = Conversion::new(self)?;
            for item in self.object.try_iter()? {
                conversion.list_start = conversion.values.len();
                require_one_dimension(&conversion.append(&item?, 0)?, name)?;
                reserve(&mut ends, 1, name)?;
                ends.push(conversion.values.len());
            }
            return Ok(Lists { values: conversion.values, ends });
        }
        let Integers { values, shape } = self.read()?;
        match shape[..] {
            [len] => ends.push(len),
            [count, len] => {
                reserve(&mut ends, count, name)?;
                ends.extend((1..=count).map(|lists| lists * len));
            }
            _ => return Err(refusal!("{name} has shape {shape:?}, expected [token] or [sequence, token]")),
        }
        Ok(Lists { values, ends })
    }
}

fn require_one_dimension(shape: &[usize], name: &str) -> PyResult<()> {
    require!(shape.len() == 1, "{name} has shape {shape:?}, expected one dimension");
    Ok(())
}

/// Makes room for `additional` more items, or raises MemoryError.
pub fn reserve<T>(items: &mut Vec<T>, additional: usize, name: &str) -> PyResult<()> {
    items.try_reserve(additional).map_err(|_| {
        let bytes = items.len().saturating_add(additional).saturating_mul(size_of::<T>());
        PyMemoryError::new_err(format!("cannot allocate {bytes} bytes for {name}"))
    })
}

/// Counts the work since the last pause.
#[derive(Default)]
struct Pace(usize);

impl Pace {
    fn advance(&mut self, py: Python<'_>, work: usize) -> PyResult<()> {
        self.0 += work;
        if self.0 < STEP {
            return Ok(());
        }
        self.0 = 0;
        // Other threads get their turn.
        py.detach(|| ());
        py.check_signals()
    }
}

pub trait Integer: TryFrom<i128> {}

impl<T: TryFrom<i128>> Integer for T {}

struct Conversion<T> {
    name: &'static str,
    /// Only for a long argument.
    bound: Option<u64>,
    values: Vec<T>,
    /// Messages count positions from here.
    list_start: usize,
    pace: Pace,
}

impl<T: Integer> Conversion<T> {
    fn new(&Argument { name, count, bound, .. }: &Argument<'_>) -> PyResult<Self> {
        let mut values = Vec::new();
        reserve(&mut values, count, name)?;
        let bound = if count > STEP { bound } else { None };
        Ok(Self { name, bound, values, list_start: 0, pace: Pace::default() })
    }

    #[inline(always)]
    fn push(&mut self, value: i128) -> PyResult<()> {
        let name = self.name;
        let position = self.values.len() - self.list_start;
        let converted = T::try_from(value)
            .map_err(|_| refusal!("{name} has {value} at position {position}, which is out of range"))?;
        if let Some(bound) = self.bound {
            require!(
                value < bound.into(),
                "{name} has {value} at position {position}, expected less than {bound}"
            );
        }
        reserve(&mut self.values, 1, name)?;
        self.values.push(converted);
        Ok(())
    }

    /// Appends the integers of `object`, which may be nested. Returns their shape.
    fn append(&mut self, object: &Object<'_>, depth: usize) -> PyResult<Vec<usize>> {
        let py = object.py();
        let name = self.name;
        require!(depth <= MAX_DIMENSIONS, "{name} has more than {MAX_DIMENSIONS} dimensions");
        self.pace.advance(py, 1)?;
        if object.is_instance_of::<PyInt>() {
            let out_of_range = |_| refusal!("{name} has {}, which is out of range", quoted(object));
            self.push(object.extract::<i64>().map_err(out_of_range)?.into())?;
            return Ok(Vec::new());
        }
        let kind = Kind::of(object)?;
        if kind == Kind::List {
            return self.append_items(object, depth);
        }
        if kind.is_array() && array_shape(object)?.is_some_and(|shape| items_in(&shape) <= FEW_VALUES) {
            return self.append(&object.call_method0(intern!(py, "tolist"))?, depth + 1);
        }
        if let Some(array) = packed_on_host(object)? {
            self.append_packed(py, &array)?;
            return Ok(array.shape);
        }
        if let Some(to_list) = object.getattr_opt("tolist")? {
            return match array_shape(object)? {
                Some(shape) if items_in(&shape) > STEP && can_slice(object, &shape)? => {
                    self.append_in_pieces(object, &shape, depth)
                }
                _ => self.append(&to_list.call0()?, depth + 1),
            };
        }
        if as_sequence(object).is_none() {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!("{name} holds a {kind}, expected integers")));
        }
        self.append_items(object, depth)
    }

    fn append_items(&mut self, items: &Object<'_>, depth: usize) -> PyResult<Vec<usize>> {
        let mut stack = Stack::default();
        for item in items.try_iter()? {
            stack.add(1, self.append(&item?, depth + 1)?, self.name)?;
        }
        Ok(stack.shape())
    }

    fn append_packed(&mut self, py: Python<'_>, array: &Foreign) -> PyResult<()> {
        let size = array.dtype.element_size();
        let is_signed = array.dtype.code.0 == 0;
        for start in (0..array.values()).step_by(STEP) {
            let count = STEP.min(array.values() - start);
            let first = with_exposed_provenance::<u8>(array.address + start * size);
            // SAFETY: these values are in the array, which is packed host memory that its export keeps.
            let bytes = unsafe { std::slice::from_raw_parts(first, count * size) };
            match size {
                1 => self.push_all::<1>(bytes, is_signed),
                2 => self.push_all::<2>(bytes, is_signed),
                4 => self.push_all::<4>(bytes, is_signed),
                _ => self.push_all::<8>(bytes, is_signed),
            }?;
            self.pace.advance(py, count)?;
        }
        Ok(())
    }

    /// Little-endian integers of `SIZE` bytes each.
    fn push_all<const SIZE: usize>(&mut self, bytes: &[u8], is_signed: bool) -> PyResult<()> {
        bytes.as_chunks::<SIZE>().0.iter().try_for_each(|value| {
            let mut wide = [if is_signed && value[SIZE - 1] >= 0x80 { 0xFF } else { 0 }; 16];
            wide[..SIZE].copy_from_slice(value);
            self.push(i128::from_le_bytes(wide))
        })
    }

    /// For a long array that cannot be read in place. `tolist` on all of it would not answer Ctrl-C.
    fn append_in_pieces(
        &mut self,
        array: &Object<'_>,
        shape: &[usize],
        depth: usize,
    ) -> PyResult<Vec<usize>> {
        let mut stack = Stack::default();
        let rows_in_piece = STEP / items_in(&shape[1..]);
        for start in (0..shape[0]).step_by(rows_in_piece.max(1)) {
            if rows_in_piece == 0 {
                stack.add(1, self.append(&array.get_item(start)?, depth + 1)?, self.name)?;
                continue;
            }
            let end = shape[0].min(start + rows_in_piece);
            let piece = array.get_item(PySlice::new(array.py(), start as isize, end as isize, 1))?;
            let piece_shape = self.append(&piece.call_method0("tolist")?, depth + 1)?;
            stack.add(end - start, piece_shape.into_iter().skip(1).collect(), self.name)?;
        }
        Ok(stack.shape())
    }
}

/// The shape of items that follow each other.
#[derive(Default)]
struct Stack {
    count: usize,
    item_shape: Option<Vec<usize>>,
}

impl Stack {
    fn add(&mut self, count: usize, shape: Vec<usize>, name: &str) -> PyResult<()> {
        let first = self.item_shape.get_or_insert_with(|| shape.clone());
        // `==` would call `memcmp`, which some processors take 100 ns over when a shape is empty.
        require!(
            first.iter().eq(&shape),
            "{name} has items of shapes {first:?} and {shape:?}, expected one shape"
        );
        self.count += count;
        Ok(())
    }

    fn shape(self) -> Vec<usize> {
        std::iter::once(self.count).chain(self.item_shape.unwrap_or_default()).collect()
    }
}

/// How many values a rectangular `object` has. Finding out what is wrong with it is left to its conversion.
fn measure(object: &Object<'_>, depth: usize) -> PyResult<usize> {
    if depth > MAX_DIMENSIONS {
        return Ok(0);
    }
    if object.is_instance_of::<PyInt>() {
        return Ok(1);
    }
    if let Some(shape) = array_shape(object)? {
        return Ok(product(&shape));
    }
    let Some(first) = first_item(object)? else { return Ok(0) };
    Ok(length(object)?.unwrap_or(0).saturating_mul(measure(&first, depth + 1)?))
}

/// How many values, or empty lists, `tolist` makes of an array.
fn items_in(shape: &[usize]) -> usize {
    let end = shape.iter().position(|&len| len == 0).unwrap_or(shape.len());
    product(&shape[..end])
}

fn array_shape(object: &Object<'_>) -> PyResult<Option<Vec<usize>>> {
    let py = object.py();
    if Kind::of(object)? == Kind::List {
        return Ok(None);
    }
    let Some(shape) = object.getattr_opt(intern!(py, "shape"))? else { return Ok(None) };
    unless_refused(py, shape.extract())
}

/// A memoryview, for one, has no items of more than one dimension.
fn can_slice(array: &Object<'_>, shape: &[usize]) -> PyResult<bool> {
    Ok(array.hasattr("__dlpack__")? || (shape.len() == 1 && as_sequence(array).is_some()))
}

/// A string is a sequence too, but not one of integers.
fn as_sequence<'a, 'py>(object: &'a Object<'py>) -> Option<&'a Bound<'py, PySequence>> {
    if object.is_instance_of::<PyString>() { None } else { object.cast().ok() }
}

fn first_item<'py>(object: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    if Kind::of(object)?.is_array() {
        return Ok(None);
    }
    as_sequence(object).map_or(Ok(None), |items| unless_refused(object.py(), items.get_item(0)))
}

fn length(object: &Object<'_>) -> PyResult<Option<usize>> {
    match object.len() {
        Err(cause) if cause.is_instance_of::<PyOverflowError>(object.py()) => Ok(Some(usize::MAX)),
        outcome => unless_refused(object.py(), outcome),
    }
}

/// Borrows `object` if it is a packed array of integers or booleans in host memory, which can be read in
/// place. Any other array goes through `tolist`.
fn packed_on_host(object: &Object<'_>) -> PyResult<Option<Foreign>> {
    // DLPack's codes for signed, unsigned and boolean.
    const INTEGER_CODES: [u8; 3] = [0, 1, 6];
    let py = object.py();
    let is_on_host = || {
        PyResult::Ok(
            object.hasattr("__dlpack__")?
                && unless_refused(py, device_of(object))? == Some(Some(Device::Host)),
        )
    };
    let borrowed = match Foreign::borrow_quickly(object)? {
        None if is_on_host()? => unless_refused(py, Foreign::borrow(object, Device::Host))?,
        borrowed => borrowed,
    };
    Ok(borrowed.filter(|array| {
        let dtype = array.dtype;
        let is_integer = INTEGER_CODES.contains(&dtype.code.0)
            && [8, 16, 32, 64].contains(&dtype.bits)
            && dtype.lanes == 1;
        is_integer && array.values() > 0 && array.is_packed_from(0)
    }))
}
