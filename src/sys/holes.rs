//! Finds the parts of a file that were never written, and so read as zeros.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, fstatfs};
use rustix::fs::{SeekFrom, seek};

/// The search ends after this many runs of data, which bounds its time.
const MAX_RUNS: usize = 1 << 16;
const EXTENTS_PER_CALL: usize = 256;

const FS_IOC_FIEMAP: u32 = 0xC020_660B;
const FIEMAP_FLAG_SYNC: u32 = 0x1;
const FIEMAP_EXTENT_UNWRITTEN: u32 = 0x800;

/// The holes in the first `size` bytes, ascending, together with any space that was reserved and never written.
/// A file system that cannot tell gives none. This moves the descriptor's position, and reads no contents.
pub(crate) fn find_holes(file: &File, size: u64) -> Vec<Range<u64>> {
    let mut holes = Vec::new();
    let mut add = |hole: Range<u64>| holes.extend(Some(hole).filter(|hole| !hole.is_empty()));
    // On btrfs, seeking finds all reserved space, and listing the extents can take minutes.
    let is_btrfs = fstatfs(file).is_ok_and(|status| status.filesystem_type() == BTRFS_SUPER_MAGIC);
    let mut data_start = 0;
    for _ in 0..MAX_RUNS {
        let data_end = seek(file, SeekFrom::Hole(data_start)).unwrap_or(size).min(size);
        if !is_btrfs {
            find_reserved(file, data_start..data_end, &mut add);
        }
        data_start = match seek(file, SeekFrom::Data(data_end)) {
            Ok(offset) => offset.min(size),
            // No data follows.
            Err(rustix::io::Errno::NXIO) => size,
            Err(_) => break,
        };
        add(data_end..data_start);
        if data_start == size {
            break;
        }
    }
    holes
}

/// Finds space in `range` that `fallocate` reserved and nothing wrote. On ext4 and XFS, seeking takes such
/// space for data once its zeros have been read into the page cache.
fn find_reserved(file: &File, mut range: Range<u64>, add: &mut impl FnMut(Range<u64>)) {
    let mut flags = 0;
    while !range.is_empty() {
        let Ok(map) = ExtentMap::read(file, &range, flags) else { return };
        let Some(last) = map.extents().last() else { return };
        let mut unwritten = map.extents().iter().filter(|extent| extent.is_unwritten()).peekable();
        // An extent also counts as unwritten while its data waits in memory, so flush that and look again.
        if unwritten.peek().is_some() && flags != FIEMAP_FLAG_SYNC {
            flags = FIEMAP_FLAG_SYNC;
            continue;
        }
        for extent in unwritten {
            add(extent.logical.max(range.start)..extent.end().min(range.end));
        }
        range.start = last.end().max(range.start + 1);
    }
}

/// The kernel's `struct fiemap`, followed by room for its extents.
#[repr(C)]
struct ExtentMap {
    start: u64,
    length: u64,
    flags: u32,
    mapped_extents: u32,
    extent_count: u32,
    reserved: u32,
    extents: [FileExtent; EXTENTS_PER_CALL],
}

/// The kernel's `struct fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FileExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved64: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

impl ExtentMap {
    /// The first extents that overlap `range`.
    fn read(file: &File, range: &Range<u64>, flags: u32) -> nix::Result<Self> {
        let mut map = Self {
            start: range.start,
            length: range.end - range.start,
            flags,
            mapped_extents: 0,
            extent_count: EXTENTS_PER_CALL as u32,
            reserved: 0,
            extents: [FileExtent::default(); EXTENTS_PER_CALL],
        };
        // SAFETY: `map` has the layout that this request takes, with room for `extent_count` extents.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as libc::Ioctl, &raw mut map) })?;
        Ok(map)
    }

    fn extents(&self) -> &[FileExtent] {
        &self.extents[..EXTENTS_PER_CALL.min(self.mapped_extents as usize)]
    }
}

impl FileExtent {
    fn is_unwritten(&self) -> bool {
        self.flags & FIEMAP_EXTENT_UNWRITTEN != 0
    }

    fn end(&self) -> u64 {
        self.logical.saturating_add(self.length)
    }
}
