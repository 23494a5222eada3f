//! Who owns which bytes: buffers, pages, expert slots and the budget.

pub(crate) mod available;
pub(crate) mod budget;
mod buffer;
mod pages;
pub(crate) mod resident;
pub(crate) mod slots;

pub use buffer::Buffer;
pub(crate) use buffer::{DeviceMemory, HostPin, Tile, Tiler};
pub(crate) use pages::Pages;
