//! Structs that start with their size, so that callers and libraries of different ages agree.
//!
//! The unsafe functions here have the same safety contract as those of `pointer`.

use std::mem::MaybeUninit;

use crate::pointer::{array, borrow, check_array};
use crate::status::{Result, guard, require, understage_status};

/// More than any struct will need. A larger size was probably never set.
const MAX_BYTES: usize = 4096;

/// # Safety
/// The type is `repr(C)`, starts with a `usize`, and is valid whatever its bits are. It has no padding:
/// a field that a later version put there would hold whatever an older caller left in those bytes.
pub(crate) unsafe trait Tagged: Sized {
    /// Its size when it was first released.
    const MIN_BYTES: usize;
}

/// `tagged!(type, field)` names the field that was last when the type was first released.
macro_rules! tagged {
    ($type:ty, $last:ident) => {
        // SAFETY: its fields are integers, floats and pointers, and the C tests compile it with -Wpadded.
        unsafe impl $crate::tagged::Tagged for $type {
            const MIN_BYTES: usize = (std::mem::offset_of!($type, $last) + 1).next_multiple_of(8);
        }
    };
}

pub(crate) use tagged;

unsafe fn stated_size<T: Tagged>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: the struct starts with its size.
    let size = *unsafe { borrow(pointer.cast::<usize>(), name) }?;
    require!(
        (T::MIN_BYTES..=MAX_BYTES).contains(&size) && size.is_multiple_of(align_of::<T>()),
        "{name} has a struct_size of {size}, expected its sizeof, which is {} in this version",
        size_of::<T>()
    );
    Ok(size)
}

/// Every field at its default.
pub(crate) fn zeroed<T: Tagged>() -> T {
    // SAFETY: any bits are valid.
    unsafe { MaybeUninit::zeroed().assume_init() }
}

/// Copies the caller's struct, with zeros in the fields that the caller does not know.
pub(crate) unsafe fn read<T: Tagged>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the struct is as long as it says.
    let bytes = unsafe { array(pointer.cast::<u8>(), stated_size(pointer, name)?, name) }?;
    let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
    require!(
        newer.iter().all(|&byte| byte == 0),
        "{name} sets a field beyond the {} bytes that version {} knows",
        known.len(),
        env!("CARGO_PKG_VERSION")
    );
    let mut value = zeroed::<T>();
    // SAFETY: `known` fits, and any bits are valid.
    unsafe { (&raw mut value).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len()) };
    Ok(value)
}

/// Copies an array of the caller's structs. Its stride is the first element's `struct_size`.
pub(crate) unsafe fn read_all<T: Tagged>(start: *const T, count: usize, name: &str) -> Result<Vec<T>> {
    check_array(start, count, name)?;
    let element = |index: usize| {
        // SAFETY: the array has `count` elements of one type.
        unsafe {
            let stride = stated_size(start, name)?;
            let name = format!("{name}[{index}]");
            let element = start.byte_add(index * stride);
            let size = stated_size(element, &name)?;
            require!(size == stride, "{name} has a struct_size of {size}, expected {stride} like the first");
            read(element, &name)
        }
    };
    (0..count).map(element).collect()
}

/// Fills the caller's struct, all but its size.
unsafe fn write<T: Tagged>(pointer: *mut T, name: &str, value: T) -> Result<()> {
    // SAFETY: the struct is as long as it says, and no more of either side is touched than it has.
    unsafe {
        let size = stated_size(pointer, name)?;
        let bytes = pointer.cast::<u8>();
        bytes.write_bytes(0, size);
        bytes.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        pointer.cast::<usize>().write(size);
    }
    Ok(())
}

/// The body of an entry point that fills the struct `out` from a handle. The names are for error messages.
pub(crate) unsafe fn report<H, T: Tagged>(
    handle: *const H,
    handle_name: &str,
    out: *mut T,
    out_name: &str,
    describe: impl FnOnce(&H) -> Result<T>,
) -> understage_status {
    // SAFETY: the caller vouches for both pointers.
    guard(|| unsafe { write(out, out_name, describe(borrow(handle, handle_name)?)?) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct that has grown by a field since its release.
    #[repr(C)]
    struct Grown {
        struct_size: usize,
        first: usize,
        added: usize,
    }

    tagged!(Grown, first);

    #[test]
    fn an_older_callers_struct_is_neither_read_nor_written_beyond_its_end() {
        let mut memory = [16usize, 5, 99];
        // SAFETY: the memory is longer than it says.
        unsafe {
            let value = read(memory.as_ptr().cast::<Grown>(), "old").unwrap();
            assert_eq!((value.first, value.added), (5, 0));
            write(memory.as_mut_ptr().cast(), "old", Grown { struct_size: 0, first: 6, added: 7 }).unwrap();
        }
        assert_eq!(memory, [16, 6, 99]);
    }
}
