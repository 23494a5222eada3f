//! Reads more files than the process may keep open, by opening some only while they are being read.

use std::fs::File;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use nix::fcntl::OFlag;
use nix::sys::resource::{Resource, getrlimit};

use crate::checkpoint::SourceFile;
use crate::error::Result;

/// How an engine shares the descriptors that the process has left with its host.
pub(super) struct Allowance {
    /// Files that stay open.
    pub kept: usize,
    passing: Arc<AtomicUsize>,
    most_passing: usize,
}

impl Allowance {
    pub fn for_files(count: usize) -> Self {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize);
        let spare = limit.saturating_sub(std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count));
        let kept = if count <= spare / 2 { count } else { spare / 4 };
        Self { kept, passing: Arc::default(), most_passing: (spare / 4).max(1) }
    }

    pub fn is_used_up(&self) -> bool {
        self.passing.load(Relaxed) >= self.most_passing
    }
}

/// An open file, which every read of it holds.
pub(crate) struct Descriptor {
    pub(super) file: File,
    /// What counts it, unless it stays open.
    passing: Option<Arc<AtomicUsize>>,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.passing.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed));
    }
}

pub(super) enum Handle {
    Kept(Arc<Descriptor>),
    Passing(Mutex<Weak<Descriptor>>, OFlag),
}

impl Handle {
    /// `file` was opened with `flags`.
    pub fn new(file: File, flags: OFlag, keep: bool) -> Self {
        if keep {
            Self::Kept(Arc::new(Descriptor { file, passing: None }))
        } else {
            Self::Passing(Mutex::default(), flags)
        }
    }

    /// `None` if that takes a new descriptor and `may_open` is false.
    pub fn get(
        &self,
        source: &SourceFile,
        allowance: &Allowance,
        may_open: bool,
    ) -> Result<Option<Arc<Descriptor>>> {
        let (mut current, flags) = match self {
            Self::Kept(descriptor) => return Ok(Some(descriptor.clone())),
            Self::Passing(current, flags) => (current.lock().unwrap_or_else(PoisonError::into_inner), *flags),
        };
        let open = current.upgrade();
        if open.is_some() || !may_open {
            return Ok(open);
        }
        let file = source.reopen(flags)?.map_err(|cause| source.io_error(cause))?;
        allowance.passing.fetch_add(1, Relaxed);
        let descriptor = Arc::new(Descriptor { file, passing: Some(allowance.passing.clone()) });
        *current = Arc::downgrade(&descriptor);
        Ok(Some(descriptor))
    }
}
