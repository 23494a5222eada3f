//! Checks on what C passes in. Each `name` is the argument's in the header.
//!
//! The unsafe functions here need what the header asks of callers: a pointer that is neither null nor
//! misaligned is valid for its type and count, for as long as the result is used.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::status::{Failure, Result, guard, require};

pub(crate) fn check<T>(pointer: *const T, name: &str) -> Result<()> {
    require!(!pointer.is_null(), "{name} is NULL");
    require!(pointer.is_aligned(), "{name} is at {pointer:p}, expected a multiple of {}", align_of::<T>());
    Ok(())
}

/// The pointer of an empty array is not checked.
pub(crate) fn check_array<T>(start: *const T, count: usize, name: &str) -> Result<()> {
    let max = isize::MAX as usize / size_of::<T>();
    require!(count <= max, "{name} has a count of {count}, expected at most {max}");
    if count == 0 { Ok(()) } else { check(start, name) }
}

pub(crate) fn item<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items.get(index).ok_or_else(|| {
        Failure::argument(format_args!("there is no {what} {index}, expected an index below {}", items.len()))
    })
}

pub(crate) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check(pointer, name)?;
    // SAFETY: see the top of this file.
    Ok(unsafe { &*pointer })
}

/// `None` if the pointer is null, and otherwise the result of `convert`.
pub(crate) fn optional<P, T>(pointer: *const P, convert: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    (!pointer.is_null()).then(convert).transpose()
}

pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    check_array(start, count, name)?;
    // SAFETY: see the top of this file.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } })
}

pub(crate) unsafe fn array_mut<'a, T>(start: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    check_array(start, count, name)?;
    // SAFETY: see the top of this file.
    Ok(if count == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, count) } })
}

/// A selection of tables or heads. Null with a count of 0 gives `None`, which means "all".
pub(crate) unsafe fn selection<'a>(
    start: *const usize,
    count: usize,
    name: &str,
) -> Result<Option<&'a [usize]>> {
    // SAFETY: see the top of this file.
    (!start.is_null() || count > 0).then(|| unsafe { array(start, count, name) }).transpose()
}

pub(crate) unsafe fn path<'a>(start: *const c_char, name: &str) -> Result<&'a Path> {
    check(start, name)?;
    // SAFETY: see the top of this file.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(start) }.to_bytes()).as_ref())
}

pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: see the top of this file.
    let text = unsafe { path(start, name) }?.to_str();
    text.ok_or_else(|| Failure::argument(format_args!("{name} is not UTF-8")))
}

/// Where a result goes. It holds null or 0 until it is set.
pub(crate) struct Out<T>(*mut T);

impl<T: Default> Out<T> {
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        check(pointer, name)?;
        let out = Self(pointer);
        out.set(T::default());
        Ok(out)
    }

    pub fn set(&self, value: T) {
        // SAFETY: `new` checked the pointer, and its caller vouched for it.
        unsafe { self.0.write(value) }
    }
}

impl<T> Out<*mut T> {
    /// Hands C a handle, which `take` gets back.
    pub fn give(&self, handle: T) {
        self.set(Box::into_raw(Box::new(handle)));
    }
}

pub(crate) unsafe fn take<T>(handle: *mut T, name: &str) -> Result<T> {
    check(handle, name)?;
    // SAFETY: it came from `Out::give`, and C does not use it again.
    Ok(*unsafe { Box::from_raw(handle) })
}

pub(crate) unsafe fn free<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: as for `take`.
        guard(|| unsafe { take(handle, "the handle to free") }.map(drop));
    }
}
