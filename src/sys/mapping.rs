//! Anonymous, page-aligned memory.

use std::ffi::{c_ulong, c_void};
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::{NonNull, without_provenance_mut};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use nix::sys::resource::{Resource, getrlimit};
use rustix::mm::{Advice, MlockFlags, mlock_with};
use rustix::param::page_size;

use crate::error::{Result, error};

const MPOL_PREFERRED: c_ulong = 1;

/// Zeroed pages, which become resident when they are first touched.
pub(crate) struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and this type gives access to it only through `&mut`.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: usize) -> Result<Self> {
        let mapped_len = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap_anonymous(None, mapped_len, access, MapFlags::MAP_PRIVATE) }.map_err(|cause| {
                error!(Capacity, "cannot allocate {len} bytes of host memory: {cause}")
                    .caused_by(&cause.into())
            })?;
        // SAFETY: advice on our own mapping, which changes no contents. It may be refused.
        let _ = unsafe { madvise(start, mapped_len.get(), MmapAdvise::MADV_HUGEPAGE) };
        Ok(Self { start, len })
    }

    /// Takes pages from this NUMA node while it has any.
    pub fn prefer_node(&self, node: usize) -> io::Result<()> {
        let word_bits = c_ulong::BITS as usize;
        // The kernel ignores a mask's last bit, so there is one word to spare.
        let mut mask: Vec<c_ulong> = vec![0; node / word_bits + 2];
        mask[node / word_bits] = 1 << (node % word_bits);
        let start = self.start.as_ptr();
        let mask_bits = mask.len() * word_bits;
        // SAFETY: sets a policy on our own mapping, and `mask` holds `mask_bits` bits.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, start, self.len, MPOL_PREFERRED, mask.as_ptr(), mask_bits, 0)
        };
        Errno::result(status)?;
        Ok(())
    }

    /// Leaves the pages out of a forked child, which must then never use them. That makes a fork quicker,
    /// and our next writes copy nothing.
    pub fn exclude_from_forks(&self) {
        // SAFETY: advice on our own mapping, which changes nothing in this process. It may be refused.
        let _ = unsafe { madvise(self.start, self.len, MmapAdvise::MADV_DONTFORK) };
    }

    /// Gives a forked child zeros in place of the contents.
    pub(super) fn zero_in_forks(&self) -> io::Result<()> {
        // An emulator may report success for any advice, and follow none. A kernel refuses this one.
        const NO_SUCH_ADVICE: i32 = -1;
        // SAFETY: it has no meaning, so it changes nothing.
        if unsafe { libc::madvise(self.start.as_ptr(), self.len, NO_SUCH_ADVICE) } == 0 {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // SAFETY: advice on our own mapping, which changes nothing in this process.
        unsafe { madvise(self.start, self.len, MmapAdvise::MADV_WIPEONFORK) }?;
        Ok(())
    }

    /// Keeps each page out of swap from its first touch until it is unmapped.
    pub fn lock(&self) -> Result<()> {
        // SAFETY: locks our own mapping, which changes no contents.
        unsafe { mlock_with(self.start.as_ptr(), self.len, MlockFlags::ONFAULT) }.map_err(|cause| {
            let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
            error!(
                Capacity,
                "cannot lock {} bytes of host memory: {cause}; RLIMIT_MEMLOCK is {limit} bytes. Raise it with \
                 `ulimit -l`, or set memory.lock = false to let the table be swapped",
                self.len
            )
            .caused_by(&cause.into())
        })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is initialised, and no buffer points into it while it can be borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().cast(), self.len()) }
    }

    pub fn address(&self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

/// Makes pages resident without changing them, so others may be using them. It needs Linux 5.14.
pub(crate) fn populate(addresses: Range<usize>) -> io::Result<()> {
    let start = addresses.start - addresses.start % page_size();
    // SAFETY: this advice reads and writes no memory, and fails if the range is not mapped.
    unsafe {
        rustix::mm::madvise(without_provenance_mut(start), addresses.end - start, Advice::LinuxPopulateWrite)
    }?;
    Ok(())
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: our own mapping, and the buffers that point into it are gone.
        let _ = unsafe { munmap(self.start, self.len.max(1)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_records_the_preferred_node() {
        let mapping = Mapping::new(1 << 20).unwrap();
        if let Err(cause) = mapping.prefer_node(0) {
            // Containers often deny mbind, and some kernels have no NUMA.
            assert!(matches!(cause.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)), "{cause}");
            return crate::testing::skip(format_args!("mbind is not available: {cause}"));
        }
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        let start = |line: &str| usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
        let ours = maps.lines().rfind(|line| start(line) <= mapping.address()).unwrap();
        assert!(ours.contains("prefer:0"), "{ours}");
    }
}
