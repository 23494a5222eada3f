//! Reads more files than the process may keep open. Some descriptors are permanent. The others are
//! transient: they are open only while their file is being read.

use std::fs::File;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use crate::checkpoint::FileWatch;
use crate::error::Result;
use crate::lock::lock;
use crate::sys::file::{Access, spare_descriptors};

/// An engine's share of the descriptors that the process has left. At least half stay the application's.
pub(super) struct FdBudget {
    /// How many files get a permanent descriptor.
    pub permanent: usize,
    transient: Arc<AtomicUsize>,
    max_transient: usize,
}

impl FdBudget {
    pub fn for_files(count: usize) -> Self {
        let spare = spare_descriptors();
        let permanent = if count <= spare / 2 { count } else { spare / 4 };
        Self { permanent, transient: Arc::default(), max_transient: (spare / 4).max(1) }
    }

    pub fn is_used_up(&self) -> bool {
        self.transient.load(Relaxed) >= self.max_transient
    }
}

/// An open file, which every read of it holds.
pub(super) struct Descriptor {
    pub file: File,
    /// The budget's count of transient descriptors, if this is one.
    counted_in: Option<Arc<AtomicUsize>>,
}

impl Descriptor {
    pub fn permanent(file: File) -> Arc<Self> {
        Arc::new(Self { file, counted_in: None })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(count) = &self.counted_in {
            count.fetch_sub(1, Relaxed);
        }
    }
}

/// The way to a file's descriptor.
pub(super) enum Handle {
    Permanent(Arc<Descriptor>),
    /// The descriptor that the reads in flight share, if there are any.
    Transient(Mutex<Weak<Descriptor>>),
}

impl Handle {
    /// The file's descriptor. It is `None` if the file would have to be opened and `may_open` is false.
    pub fn get(
        &self,
        watch: &FileWatch,
        access: Access,
        budget: &FdBudget,
        may_open: bool,
    ) -> Result<Option<Arc<Descriptor>>> {
        let mut current = match self {
            Self::Permanent(descriptor) => return Ok(Some(descriptor.clone())),
            Self::Transient(current) => lock(current),
        };
        let open = current.upgrade();
        if open.is_some() || !may_open {
            return Ok(open);
        }
        let file = watch.reopen(access)?;
        budget.transient.fetch_add(1, Relaxed);
        let descriptor = Arc::new(Descriptor { file, counted_in: Some(budget.transient.clone()) });
        *current = Arc::downgrade(&descriptor);
        Ok(Some(descriptor))
    }
}
