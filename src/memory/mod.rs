//! Who owns which bytes: buffers, pages, expert slots and the budget.

pub(crate) mod budget;
mod buffer;
mod copy;
mod pages;
pub(crate) mod populator;
pub(crate) mod resident;
pub(crate) mod row_cache;
pub(crate) mod slots;
mod tile;

pub use buffer::Buffer;
pub(crate) use buffer::{DeviceMemory, Registration};
pub(crate) use copy::{copy_past_cache, prefetch};
pub(crate) use pages::{HostMemory, Pages, SystemMemory};
pub(crate) use tile::{Tile, Tiler};
