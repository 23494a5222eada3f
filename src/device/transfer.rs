//! Moving bytes from staging to their destination.

use std::any::Any;

use super::StreamSync;
use crate::codec::Dtype;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Tile};

/// In a batch's index, this stands for a row of zeros.
pub(crate) const BLANK_ROW: u32 = u32::MAX;

/// One move from staging to its destination.
pub(crate) enum Transfer<'a> {
    /// An expert's planes into its slot. Each plane is at its offset in `staged_at`.
    Planes { staging: &'a Buffer, staged_at: &'a [usize], slot: &'a mut [Buffer] },
    /// Stored rows to an accelerator, which decodes them into the tile.
    Rows(RowTransfer<'a>),
}

pub(crate) struct RowTransfer<'a> {
    /// The distinct rows, followed by the index: a u32 for each output row, which picks one of them.
    pub staging: &'a Buffer,
    /// The index's offset in `staging`.
    pub index_at: usize,
    /// With the pinned backend, the index picks from this whole table instead.
    pub pinned_rows: Option<&'a Buffer>,
    /// Device memory as large as `staging`.
    pub device_staging: &'a mut Buffer,
    pub tile: &'a mut Tile,
    pub table: usize,
    pub heads: usize,
    pub dtype: Dtype,
    pub stream_sync: Option<&'a dyn StreamSync>,
}

/// Something that owns both ends of a transfer. It is `Any` so that whoever started the transfer can get
/// its own type back.
pub(crate) trait TransferOwner: Any + Send {
    fn transfer(&mut self) -> Transfer<'_>;

    /// Whether the transfer should overtake bulk ones.
    fn is_urgent(&self) -> bool;

    /// Called once the transfer is in the device's queue. [`Self::transfer`] is not called after that.
    fn on_enqueued(&mut self);

    /// Called if the transfer does not end. It leaks both ends, and fails the request with `cause`.
    fn leak(self: Box<Self>, cause: Error);
}

pub(crate) struct EndedTransfer {
    pub owner: Box<dyn TransferOwner>,
    pub outcome: Result<()>,
}

/// Runs transfers. It keeps each one's owner until the device has finished with the memory.
pub(crate) trait CopyQueue: Send {
    fn has_room(&self) -> bool;

    /// The queue must have room. A transfer that waits for one of the application's streams holds up no other.
    fn start(&mut self, owner: Box<dyn TransferOwner>);

    /// Collects what has ended, in any order, without waiting. It says whether it did any work.
    fn advance(&mut self, ended: &mut Vec<EndedTransfer>) -> bool;

    /// Waits for the device, then destroys the queue's events. The owners stay until the drop. If the device
    /// does not answer in time, they are [leaked](TransferOwner::leak).
    fn close(&mut self) -> Result<()>;
}
