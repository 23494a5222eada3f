//! Who owns which bytes: buffers, pages, expert slots and the budget.

pub(crate) mod available;
pub(crate) mod budget;
mod buffer;
mod copy;
mod fork_mark;
mod pages;
pub(crate) mod resident;
pub(crate) mod row_cache;
pub(crate) mod slots;

pub use buffer::Buffer;
pub(crate) use buffer::{DeviceMemory, HostPin, Tile, Tiler};
pub(crate) use copy::copy_past_cache;
pub(crate) use fork_mark::ForkMark;
pub(crate) use pages::Pages;
