//! This process's memory and files, as Linux shows them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, c_int, c_void};
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The kernel cuts a request to read ahead down to the drive's limit, which is at least this much.
const READ_AHEAD_BYTES: usize = 128 << 10;

/// A shared mapping of a file, or a part of one.
#[derive(Clone, PartialEq)]
pub struct Mapping {
    pub addresses: Range<usize>,
    /// The offset in the file of the first address.
    offset: u64,
    inode: u64,
    /// The file's present name. It ends in " (deleted)" if there is none.
    pub path: PathBuf,
}

pub fn file_mappings() -> Result<Vec<Mapping>> {
    let text = fs::read("/proc/self/maps").context("cannot read /proc/self/maps")?;
    Ok(text.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect())
}

pub fn mapping_of(mappings: &[Mapping], address: usize) -> Result<&Mapping> {
    let found = mappings.iter().find(|mapping| mapping.addresses.contains(&address));
    found.context("the model's weights are not mapped from a file")
}

impl Mapping {
    /// A line is `START-END PERMISSIONS OFFSET DEVICE INODE PATH`.
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.splitn(6, |&byte| byte == b' ').collect();
        let [addresses, b"r--s", offset, _, inode, path] = fields[..] else { return None };
        let (start, end) = str::from_utf8(addresses).ok()?.split_once('-')?;
        Some(Self {
            addresses: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            offset: u64::from_str_radix(str::from_utf8(offset).ok()?, 16).ok()?,
            inode: str::from_utf8(inode).ok()?.parse().ok()?,
            path: OsStr::from_bytes(path.trim_ascii_start()).into(),
        })
    }

    pub fn offset_of(&self, address: usize) -> u64 {
        self.offset + (address - self.addresses.start) as u64
    }

    pub fn includes(&self, part: &Self) -> bool {
        let start = part.addresses.start;
        self.inode == part.inode && self.addresses.contains(&start) && self.offset_of(start) == part.offset
    }

    pub fn allow_read_ahead(&self) {
        advise(&self.addresses, libc::MADV_NORMAL);
    }

    /// Takes its pages out of the process, though not out of the page cache. From now on a touch reads one page.
    pub fn release(&self) {
        advise(&self.addresses, libc::MADV_DONTNEED);
        advise(&self.addresses, libc::MADV_RANDOM);
    }

    /// Takes these addresses' pages out of the page cache, unless some process has them mapped.
    pub fn uncache(&self, addresses: &Range<usize>) {
        if let Ok(file) = File::open(&self.path) {
            let offset = self.offset_of(addresses.start) as i64;
            // SAFETY: the file is open.
            unsafe {
                libc::posix_fadvise(
                    file.as_raw_fd(),
                    offset,
                    addresses.len() as i64,
                    libc::POSIX_FADV_DONTNEED,
                )
            };
        }
    }
}

/// Parts of mappings that have been read in, and locked there if the process may do that.
pub struct Resident(Vec<Range<usize>>);

impl Resident {
    /// The ranges must lie in shared mappings of files.
    pub fn new(ranges: Vec<Range<usize>>) -> Self {
        for range in &ranges {
            for start in range.clone().step_by(READ_AHEAD_BYTES) {
                advise(&(start..range.end.min(start + READ_AHEAD_BYTES)), libc::MADV_WILLNEED);
            }
        }
        for range in &ranges {
            // SAFETY: locking changes no contents.
            if unsafe { libc::mlock(range.start as *const c_void, range.len()) } != 0 {
                // Unlocked pages stay too, as long as the budget holds, because our reads bypass the page cache.
                advise(range, libc::MADV_POPULATE_READ);
            }
        }
        Self(ranges)
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        for range in &self.0 {
            // SAFETY: unlocking changes no contents.
            unsafe { libc::munlock(range.start as *const c_void, range.len()) };
        }
    }
}

/// The addresses must lie in a shared mapping of a file. Advice that is not taken costs only speed.
fn advise(addresses: &Range<usize>, advice: c_int) {
    // SAFETY: this takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = addresses.start / page * page;
    // SAFETY: none of the advice given here changes what such a mapping reads as.
    unsafe { libc::madvise(start as *mut c_void, addresses.end - start, advice) };
}

pub fn resident_bytes() -> Result<u64> {
    let status = fs::read("/proc/self/status").context("cannot read /proc/self/status")?;
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(line.context("/proc/self/status has no VmRSS")?.trim().parse::<u64>()? << 10)
}

/// The size of all the GGUF files that are open, or 0 if that cannot be found.
pub fn open_gguf_bytes() -> u64 {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let gguf = |path: PathBuf| {
        let metadata = fs::metadata(&path).ok().filter(|metadata| metadata.is_file())?;
        let mut magic = [0; 4];
        // The kernel's own files have no size, and reading one might consume it.
        File::open(&path).ok().filter(|_| metadata.len() > 0)?.read_exact(&mut magic).ok()?;
        (&magic == b"GGUF").then(|| ((metadata.dev(), metadata.ino()), metadata.len()))
    };
    descriptors.filter_map(|entry| gguf(entry.path())).collect::<BTreeMap<_, _>>().values().sum()
}
