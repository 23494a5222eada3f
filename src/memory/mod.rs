//! Who owns which bytes: buffers, pages, expert slots and the budget.

pub(crate) mod available;
pub(crate) mod budget;
mod buffer;
mod pages;
pub(crate) mod slots;

pub use buffer::Buffer;
pub(crate) use buffer::{DeviceMemory, Tile, Tiler};
pub(crate) use pages::Pages;
