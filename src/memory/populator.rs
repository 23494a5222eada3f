//! Makes the slots resident in the background. The first touch of a page costs several times its read.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use super::Buffer;
use crate::sys::{populate, thread};

/// One huge page. The kernel holds the process's address space locked while it populates a piece.
const PIECE_BYTES: usize = 2 << 20;
/// Less than this is not worth a thread.
const MIN_BYTES: usize = 16 << 20;

/// Dropping it stops the work.
pub(crate) struct Populator {
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// Addresses in one allocation, and an empty window that keeps that alive.
pub(crate) struct Region {
    addresses: Range<usize>,
    _window: Buffer,
}

impl Region {
    pub fn of(buffer: &mut Buffer) -> Self {
        Self { addresses: buffer.address()..buffer.address() + buffer.len(), _window: buffer.split_to(0) }
    }
}

impl Populator {
    /// Without a thread, or on a kernel that cannot do this, pages become resident as they are used.
    pub fn start(regions: Vec<Region>) -> Option<Self> {
        if regions.iter().map(|region| region.addresses.len()).sum::<usize>() < MIN_BYTES {
            return None;
        }
        let is_stopped = Arc::new(AtomicBool::new(false));
        let thread = thread::spawn("us-populate", {
            let is_stopped = is_stopped.clone();
            move || populate_in_turns(&regions, &is_stopped)
        });
        Some(Self { is_stopped, thread: Some(thread.ok()?) })
    }
}

/// The first slots of every array are used first, so this takes a piece of each region in turn.
fn populate_in_turns(regions: &[Region], is_stopped: &AtomicBool) {
    let longest = regions.iter().map(|region| region.addresses.len()).max().unwrap_or(0);
    for offset in (0..longest).step_by(PIECE_BYTES) {
        for Region { addresses, .. } in regions.iter().filter(|region| offset < region.addresses.len()) {
            let start = addresses.start + offset;
            if is_stopped.load(Relaxed) || populate(start..addresses.end.min(start + PIECE_BYTES)).is_err() {
                return;
            }
        }
    }
}

impl Drop for Populator {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
