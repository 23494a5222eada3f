//! Tells whether the contents of a file that an engine has open are still the same.
//!
//! Any write moves the file's mtime and ctime, but a program can put the mtime back. The ctime also moves when
//! nothing is written: on a `chmod`, a rename or a delete. So a new ctime alone makes us look at the contents.

use std::fs::File;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::SourceFile;
use super::evidence::{sample_digest, status_changes};
use crate::error::{Result, error};
use crate::lock::lock;
use crate::sys::file::{Access, FileStatus};

pub(crate) struct FileWatch {
    pub source: SourceFile,
    sample: [u8; 32],
    /// The last status under which the contents were found to be the same.
    accepted: Mutex<FileStatus>,
    has_been_read: AtomicBool,
}

impl FileWatch {
    /// Refuses a file that has changed in any way since the checkpoint was opened.
    pub fn new(source: &SourceFile, file: &File) -> Result<Self> {
        let sample = sample_digest(file, source.size()).map_err(|cause| source.io_error(cause))?;
        source.verify(file)?;
        Ok(Self {
            source: source.clone(),
            sample,
            accepted: Mutex::new(source.status),
            has_been_read: AtomicBool::new(false),
        })
    }

    pub fn has_been_read(&self) -> bool {
        self.has_been_read.load(Relaxed)
    }

    /// Checks the file if this is its first read. An engine may stand open for a long time before that.
    pub fn begin_read(&self, file: &File) -> Result<()> {
        if !self.has_been_read() {
            self.check(file)?;
            self.has_been_read.store(true, Relaxed);
        }
        Ok(())
    }

    /// Refuses a descriptor whose contents have changed. It reads nothing unless the status has.
    pub fn check(&self, file: &File) -> Result<()> {
        let now = self.source.status_of(file)?;
        if self.is_accepted(&now) {
            return Ok(());
        }
        if !self.has_same_contents(file, &now)? {
            let change = self.source.changed_to(file, &now);
            // A read that reaches the cut may notice it first, and the kind should not depend on that.
            if now.size < self.source.size() && self.has_been_read() {
                return Err(error!(Io, "{change}; was it truncated?").following(&change));
            }
            return Err(change);
        }
        *lock(&self.accepted) = now;
        Ok(())
    }

    /// The same for a file that has no open descriptor. One that is gone from its path cannot change any more.
    pub fn check_at_path(&self) -> Result<()> {
        if self.source.status_at_path().is_some_and(|now| !self.is_accepted(&now)) {
            self.reopen(Access::Buffered)?;
        }
        Ok(())
    }

    /// Opens the file again, and checks it.
    pub fn reopen(&self, access: Access) -> Result<File> {
        let file = self.source.open_path(access)?.map_err(|cause| self.source.io_error(cause))?;
        self.check(&file)?;
        Ok(file)
    }

    fn is_accepted(&self, now: &FileStatus) -> bool {
        status_changes(&lock(&self.accepted), now).is_empty()
    }

    fn has_same_contents(&self, file: &File, now: &FileStatus) -> Result<bool> {
        let source = &self.source;
        let before = &source.status;
        let is_only_ctime_new =
            status_changes(before, &FileStatus { ctime: before.ctime, ..*now }).is_empty();
        if !is_only_ctime_new {
            return Ok(false);
        }
        // The sample would miss a small edit, so before the first read a new ctime needs a visible cause. Later
        // it does not, or a `chown` to the same owner would stop a running server.
        let has_visible_cause = now.attributes != before.attributes || source.status_at_path().is_none();
        if !has_visible_cause && !self.has_been_read() {
            return Ok(false);
        }
        let header_changes = source.header_changes(file, now.size).map_err(|cause| source.io_error(cause))?;
        let sample = sample_digest(file, now.size).map_err(|cause| source.io_error(cause))?;
        Ok(header_changes.is_empty() && sample == self.sample)
    }
}
