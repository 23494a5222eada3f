//! Exclusive windows onto host or device memory.
//!
//! A window keeps its allocation alive, and windows of one allocation never overlap. Whoever holds
//! one may therefore write to it, and memory that the kernel or a device is using cannot be freed.

use std::fmt;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use super::Pages;
use crate::config::Device;
use crate::error::{Result, ensure, error};

/// An allocation on an accelerator, freed on drop.
pub(crate) trait DeviceMemory: Send + Sync {
    fn device(&self) -> Device;
    fn address(&self) -> usize;
    fn len(&self) -> usize;
    /// Copies to host memory from `offset`, and waits.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()>;
}

/// Host memory's registration with an accelerator, which can then read it directly. It is undone on drop.
pub(crate) trait Registration: Send + Sync {
    /// Where the accelerator's kernels find the memory.
    fn mapped_address(&self) -> usize;

    /// Whether it can no longer be undone. It is then leaked, with the memory.
    fn must_leak(&self) -> bool;
}

enum Backing {
    Vec(Vec<u8>),
    /// The registration is listed first because it must be undone before the pages are freed.
    Pages {
        registration: Option<Box<dyn Registration>>,
        _pages: Box<dyn Pages>,
    },
    Device(Box<dyn DeviceMemory>),
    /// The application's memory.
    Borrowed,
    /// A part of another allocation on the host.
    Window {
        _parent: Buffer,
    },
}

struct Allocation {
    address: usize,
    len: usize,
    device: Device,
    backing: Backing,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Backing::Pages { registration: Some(registration), .. } = &self.backing
            && registration.must_leak()
        {
            std::mem::forget(std::mem::replace(&mut self.backing, Backing::Borrowed));
        }
    }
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
    fn whole(address: usize, len: usize, device: Device, backing: Backing) -> Self {
        Self { allocation: Arc::new(Allocation { address, len, device, backing }), address, len }
    }

    pub(crate) fn from_pages(mut pages: Box<dyn Pages>, registration: Option<Box<dyn Registration>>) -> Self {
        let bytes = pages.bytes_mut();
        let len = bytes.len();
        let address = bytes.as_mut_ptr().expose_provenance();
        Self::whole(address, len, Device::Host, Backing::Pages { registration, _pages: pages })
    }

    pub(crate) fn from_device(memory: Box<dyn DeviceMemory>) -> Self {
        Self::whole(memory.address(), memory.len(), memory.device(), Backing::Device(memory))
    }

    /// The application's own memory. `address` is a `CUdeviceptr` if `device` is CUDA.
    ///
    /// # Safety
    /// The `len` bytes from `address`, which is not 0, must be initialised memory on `device`. They must stay
    /// allocated, and others must not touch them, while the engine has them:
    ///
    /// - It has a destination until the completion or, on a stream, until the stream has passed that.
    /// - It has slot memory until it has closed and its leases are gone. Leased slots may be read.
    pub unsafe fn from_raw_parts(address: usize, len: usize, device: Device) -> Self {
        Self::whole(address, len, device, Backing::Borrowed)
    }

    /// Lends `bytes` as a buffer, and does not return or unwind until every window onto it is gone.
    pub(crate) fn lend<T>(bytes: &mut [u8], borrower: impl FnOnce(Self) -> T) -> T {
        struct Loan(Arc<Allocation>);
        impl Drop for Loan {
            fn drop(&mut self) {
                while Arc::strong_count(&self.0) > 1 {
                    // Only a worker that closing gave up on has a window this late.
                    std::thread::sleep(Duration::from_millis(1));
                }
                // Pairs with the release in `Arc`'s drop, so that the other threads' writes are seen.
                fence(Ordering::Acquire);
            }
        }
        let buffer =
            Self::whole(bytes.as_mut_ptr().expose_provenance(), bytes.len(), Device::Host, Backing::Borrowed);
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
        self.device().cuda_ordinal()
    }

    pub(crate) fn device(&self) -> Device {
        self.allocation.device
    }

    /// Whether the CPU can read and write the bytes.
    pub(crate) fn is_on_host(&self) -> bool {
        self.device() == Device::Host
    }

    /// Where an accelerator's kernels find this host memory, if it is registered with one.
    pub(crate) fn mapped_address(&self) -> Option<usize> {
        let Backing::Pages { registration: Some(registration), .. } = &self.allocation.backing else {
            return None;
        };
        Some(registration.mapped_address() + self.offset_in_allocation())
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.allocation.backing, Backing::Borrowed)
    }

    /// The bytes, if they are in host memory.
    pub fn as_slice(&self) -> Option<&[u8]> {
        if !self.is_on_host() {
            return None;
        }
        // SAFETY: the window lies in live, initialised host memory, and writing needs `&mut self`.
        Some(unsafe { std::slice::from_raw_parts(with_exposed_provenance(self.address), self.len) })
    }

    /// Fills `out` with the bytes from `offset`, wherever they are, unless that is device memory
    /// from [`Self::from_raw_parts`]. It does not wait for work on the application's streams.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        ensure!(
            offset.checked_add(out.len()).is_some_and(|end| end <= self.len),
            Request,
            "cannot read {} bytes from offset {offset} of a buffer of {} bytes",
            out.len(),
            self.len
        );
        if let Backing::Device(memory) = &self.allocation.backing {
            return memory.read(self.offset_in_allocation() + offset, out);
        }
        let bytes = self.as_slice().ok_or_else(|| {
            error!(
                Request,
                "this buffer is the application's own memory on {}; copy it with that device's API",
                self.device()
            )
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
        assert!(self.is_on_host(), "staging is host memory");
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

    /// Makes this window of host memory an allocation of its own. [`Self::reclaim`] then grows back to it.
    pub(crate) fn into_allocation(self) -> Self {
        assert!(self.is_on_host(), "only host memory is read into");
        Self::whole(self.address, self.len, Device::Host, Backing::Window { _parent: self })
    }

    pub(crate) fn offset_in_allocation(&self) -> usize {
        self.address - self.allocation.address
    }

    /// Grows back to the whole allocation, if every other window onto it is gone.
    #[must_use]
    pub(crate) fn reclaim(&mut self) -> bool {
        let Some(allocation) = Arc::get_mut(&mut self.allocation) else { return false };
        self.address = allocation.address;
        self.len = allocation.len;
        true
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        Self::whole(bytes.as_mut_ptr().expose_provenance(), bytes.len(), Device::Host, Backing::Vec(bytes))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("cuda_device", &self.cuda_device()).finish()
    }
}
