//! Splits a request's destination between its batches, so that several threads can write to it at once.
//!
//! A line holds the rows of one position. A band is a run of lines, and a tile is one table's part of
//! each line of a band.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use super::Buffer;

/// Cuts bands from the top of a destination, and tiles from the left of each band.
pub(crate) struct Tiler {
    rest: Buffer,
    stride: usize,
    /// What is left of the current band.
    band: Option<Tile>,
}

/// `lines` runs of `width` bytes, `stride` apart, which no other tile touches.
pub(crate) struct Tile {
    /// The whole band, which other tiles share. It is never sliced as a whole.
    band: Arc<Buffer>,
    left: usize,
    width: usize,
    lines: usize,
    stride: usize,
}

impl Tiler {
    pub fn new(destination: Buffer, stride: usize) -> Self {
        Self { rest: destination, stride, band: None }
    }

    pub fn start_band(&mut self, lines: usize) {
        // The destination may end with the last line's data, short of a full stride.
        let band = Arc::new(self.rest.split_to(lines.saturating_mul(self.stride).min(self.rest.len())));
        self.band = Some(Tile { band, left: 0, width: self.stride, lines, stride: self.stride });
    }

    pub fn cut(&mut self, width: usize) -> Tile {
        let rest = self.band.as_mut().expect("a band was started");
        let tile = Tile { band: rest.band.clone(), width, ..*rest };
        let end = tile.lines.saturating_sub(1) * tile.stride + tile.left + width;
        assert!(width <= rest.width && end <= tile.band.len(), "a tile lies inside its band");
        rest.left += width;
        rest.width -= width;
        tile
    }
}

impl Tile {
    pub fn address(&self) -> usize {
        self.band.address() + self.left
    }

    pub fn lines(&self) -> usize {
        self.lines
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn is_on_host(&self) -> bool {
        self.band.is_on_host()
    }

    pub fn line_mut(&mut self, line: usize) -> &mut [u8] {
        assert!(line < self.lines && self.is_on_host(), "the line is in this tile, on the host");
        let start = with_exposed_provenance_mut(self.address() + line * self.stride);
        // SAFETY: `Tiler::cut` checked the bounds, and gave these columns to this tile alone.
        unsafe { std::slice::from_raw_parts_mut(start, self.width) }
    }
}
