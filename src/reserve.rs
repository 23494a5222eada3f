//! Vectors whose length the application sets. Too long a one is an error, where `Vec` would abort.

use crate::error::{Error, Result, error};

/// An empty vector with room for `len` items. `what` names them.
pub(crate) fn with_room_for<T>(len: usize, what: &str) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| no_room_for(len, what))?;
    Ok(items)
}

pub(crate) fn copy_of<T: Copy>(items: &[T], what: &str) -> Result<Vec<T>> {
    let mut copy = with_room_for(items.len(), what)?;
    copy.extend_from_slice(items);
    Ok(copy)
}

pub(crate) fn no_room_for(len: usize, what: &str) -> Error {
    error!(Capacity, "cannot allocate host memory for {len} {what}")
}
