//! A padded slot is one buffer while it is read into, and a window onto each plane afterwards.

use super::Planes;
use crate::memory::Buffer;

/// Nothing else may hold a window onto the slot.
pub(crate) fn whole_slot(mut planes: Planes) -> Buffer {
    let mut slot = planes.swap_remove(0);
    drop(planes);
    let is_whole = slot.reclaim();
    assert!(is_whole, "nothing else holds the slot's memory");
    slot
}

/// `places` has each plane's offset and length.
pub(crate) fn cut_into_planes(mut slot: Buffer, places: &[(usize, usize)]) -> Planes {
    let start = slot.address();
    let mut by_offset: Vec<usize> = (0..places.len()).collect();
    by_offset.sort_unstable_by_key(|&plane| places[plane]);
    let mut planes = Vec::with_capacity(places.len());
    for plane in by_offset {
        let (offset, len) = places[plane];
        drop(slot.split_to(start + offset - slot.address()));
        planes.push((plane, slot.split_to(len)));
    }
    planes.sort_unstable_by_key(|(plane, _)| *plane);
    planes.into_iter().map(|(_, window)| window).collect()
}
