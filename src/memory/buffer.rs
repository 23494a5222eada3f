//! Exclusive windows onto host or device memory.
//!
//! A window keeps its allocation alive, and windows of one allocation never overlap. Whoever holds
//! one may therefore write to it, and memory that the kernel or a device is using cannot be freed.

use std::fmt;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::Pages;
use crate::config::Device;
use crate::error::{Result, ensure, error};

/// An allocation on a device, freed on drop.
pub(crate) trait DeviceMemory: Send + Sync {
    fn ordinal(&self) -> usize;
    fn address(&self) -> usize;
    fn len(&self) -> usize;
    /// Copies to the host from `offset`, and waits.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()>;
}

/// Host memory's registration with a device, undone on drop.
pub(crate) trait HostPin: Send + Sync {
    /// Where the device's kernels find the memory.
    fn mapped_address(&self) -> usize;
}

enum Backing {
    Vec(Vec<u8>),
    /// The pin is listed first because it must be released before the pages are.
    Pages {
        pin: Option<Box<dyn HostPin>>,
        _pages: Pages,
    },
    Device(Box<dyn DeviceMemory>),
    /// Someone else's memory, on the CUDA device with this ordinal or on the host.
    Borrowed(Option<usize>),
}

struct Allocation {
    address: usize,
    len: usize,
    backing: Backing,
}

/// Bytes in host or CUDA memory: a request's destination, or a plane of a leased expert.
///
/// Make one from a `Vec<u8>`, or on the engine's device with
/// [`Engine::buffer`](crate::Engine::buffer).
pub struct Buffer {
    allocation: Arc<Allocation>,
    address: usize,
    len: usize,
}

impl Buffer {
    fn whole(address: usize, len: usize, backing: Backing) -> Self {
        Self { allocation: Arc::new(Allocation { address, len, backing }), address, len }
    }

    pub(crate) fn from_pages(pages: Pages, pin: Option<Box<dyn HostPin>>) -> Self {
        Self::whole(pages.address(), pages.len(), Backing::Pages { pin, _pages: pages })
    }

    pub(crate) fn from_device(memory: Box<dyn DeviceMemory>) -> Self {
        Self::whole(memory.address(), memory.len(), Backing::Device(memory))
    }

    /// The host engine's own memory: a `CUdeviceptr` if `device` is CUDA.
    ///
    /// # Safety
    /// The `len` bytes from `address`, which is not 0, must be initialised memory on `device`. They must stay
    /// allocated, and others must not touch them, while the engine has them: a destination until its
    /// completion, and slot memory until the engine has closed and its leases are gone. Leased slots may be read.
    pub unsafe fn from_raw_parts(address: usize, len: usize, device: Device) -> Self {
        Self::whole(address, len, Backing::Borrowed(device.cuda_ordinal()))
    }

    /// Lends `bytes` as a buffer, and does not return or unwind until every window onto it is gone.
    pub(crate) fn lend<T>(bytes: &mut [u8], borrower: impl FnOnce(Self) -> T) -> T {
        struct Loan(Arc<Allocation>);
        impl Drop for Loan {
            fn drop(&mut self) {
                while Arc::strong_count(&self.0) > 1 {
                    std::thread::yield_now();
                }
                fence(Ordering::Acquire);
            }
        }
        let buffer =
            Self::whole(bytes.as_mut_ptr().expose_provenance(), bytes.len(), Backing::Borrowed(None));
        let _loan = Loan(buffer.allocation.clone());
        borrower(buffer)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the first byte: a `CUdeviceptr` if [`Self::cuda_device`] is `Some`.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The ordinal of the CUDA device that holds the bytes, or `None` for host memory.
    pub fn cuda_device(&self) -> Option<usize> {
        match &self.allocation.backing {
            Backing::Device(memory) => Some(memory.ordinal()),
            Backing::Borrowed(ordinal) => *ordinal,
            _ => None,
        }
    }

    /// Where a device's kernels find this host memory, if it is registered with one.
    pub(crate) fn mapped_address(&self) -> Option<usize> {
        let Backing::Pages { pin: Some(pin), .. } = &self.allocation.backing else { return None };
        Some(pin.mapped_address() + (self.address - self.allocation.address))
    }

    pub(crate) fn device(&self) -> Device {
        self.cuda_device().map_or(Device::Host, Device::Cuda)
    }

    /// The bytes, if they are in host memory.
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the window lies in live, initialised host memory, and writing needs `&mut self`.
        let bytes = || unsafe { std::slice::from_raw_parts(with_exposed_provenance(self.address), self.len) };
        self.cuda_device().is_none().then(bytes)
    }

    /// Fills `out` with the bytes from `offset`, wherever they are, unless that is device memory
    /// from [`Self::from_raw_parts`].
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        ensure!(
            offset.checked_add(out.len()).is_some_and(|end| end <= self.len),
            Request,
            "cannot read {} bytes from offset {offset} of a buffer of {} bytes",
            out.len(),
            self.len
        );
        if let Backing::Device(memory) = &self.allocation.backing {
            return memory.read(self.address - self.allocation.address + offset, out);
        }
        let bytes = self.as_slice().ok_or_else(|| {
            error!(Request, "this buffer is the host's own memory on {}; copy it with CUDA", self.device())
        })?;
        out.copy_from_slice(&bytes[offset..][..out.len()]);
        Ok(())
    }

    /// The vector that this buffer was made from, or else a copy of its bytes.
    pub fn into_vec(mut self) -> Result<Vec<u8>> {
        if let Some(Allocation { backing: Backing::Vec(bytes), .. }) = Arc::get_mut(&mut self.allocation) {
            return Ok(std::mem::take(bytes));
        }
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn host(&self) -> &[u8] {
        self.as_slice().expect("staging is host memory")
    }

    pub(crate) fn host_mut(&mut self) -> &mut [u8] {
        assert!(self.cuda_device().is_none(), "staging is host memory");
        // SAFETY: the window lies in live, initialised host memory, and no other overlaps it.
        unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(self.address), self.len) }
    }

    /// Cuts the first `len` bytes off as a window of their own.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.len, "a window cannot outgrow its parent");
        let front = Self { allocation: self.allocation.clone(), address: self.address, len };
        self.address += len;
        self.len -= len;
        front
    }

    /// Grows back to the whole allocation, if every other window onto it is gone.
    #[must_use]
    pub(crate) fn reclaim(&mut self) -> bool {
        let whole = Arc::get_mut(&mut self.allocation).map(|allocation| (allocation.address, allocation.len));
        whole.inspect(|&whole| (self.address, self.len) = whole).is_some()
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        Self::whole(bytes.as_mut_ptr().expose_provenance(), bytes.len(), Backing::Vec(bytes))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("cuda_device", &self.cuda_device()).finish()
    }
}

/// Cuts a destination of strided lines into tiles that threads can fill at once: bands of lines
/// from the top, each cut from the left.
pub(crate) struct Tiler {
    rest: Buffer,
    stride: usize,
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

    pub fn is_on_device(&self) -> bool {
        self.band.cuda_device().is_some()
    }

    pub fn line_mut(&mut self, line: usize) -> &mut [u8] {
        assert!(line < self.lines && !self.is_on_device(), "the line is in this tile, on the host");
        let start = with_exposed_provenance_mut(self.address() + line * self.stride);
        // SAFETY: `Tiler::cut` checked the bounds, and gave these columns to this tile alone.
        unsafe { std::slice::from_raw_parts_mut(start, self.width) }
    }
}
