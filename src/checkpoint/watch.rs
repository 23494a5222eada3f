//! Tells whether the contents of an open file are still the same.
//!
//! Any write moves the file's mtime and ctime, but a program can put the mtime back. The times also move when
//! nothing is written: on a `touch`, a `chmod`, a rename or a delete. So new times are accepted only if such a
//! cause can be seen, and the header and some samples of the contents are still the same.

use std::fs::File;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::SourceFile;
use super::evidence::{sample_digest, status_changes};
use crate::error::{Error, Result, error};
use crate::lock::lock;
use crate::sys::file::{Access, FileStatus};
use crate::sys::file_events::{EventsOfFile, FileEvents};

/// The kernel reports an event a moment after the file's times have moved.
const EVENT_DELAY: Duration = Duration::from_millis(10);

pub(crate) struct FileWatch {
    pub source: SourceFile,
    pub sample: [u8; 32],
    events: Option<EventsOfFile>,
    accepted: Mutex<Accepted>,
}

/// How the file last was when its contents were found to be the same.
#[derive(Clone, Copy)]
struct Accepted {
    status: FileStatus,
    is_at_its_path: bool,
    metadata_changes: u64,
}

impl FileWatch {
    /// Refuses a file that has changed in any way since the checkpoint was opened. Without `events`, a `touch`
    /// cannot be told from a write.
    pub fn new(source: &SourceFile, file: &File, events: Option<&Arc<FileEvents>>) -> Result<Self> {
        let events = events.and_then(|events| events.add(file));
        let sample = sample_digest(file, source.size()).map_err(|cause| source.io_error(cause))?;
        source.verify(file)?;
        let is_at_its_path = source.status_at_path().is_some();
        let accepted = Mutex::new(Accepted { status: source.status, is_at_its_path, metadata_changes: 0 });
        Ok(Self { source: source.clone(), sample, events, accepted })
    }

    /// The file's status at the last check that it passed.
    pub(super) fn status(&self) -> FileStatus {
        lock(&self.accepted).status
    }

    /// Refuses a descriptor whose contents have changed. It reads nothing unless the status has.
    pub fn check(&self, file: &File) -> Result<()> {
        if self.is_accepted(&self.source.status_of(file)?) {
            return Ok(());
        }
        let mut accepted = lock(&self.accepted);
        let now = self.source.status_of(file)?;
        if let Some(newer) = self.explain(file, &accepted, now)? {
            *accepted = newer;
            return Ok(());
        }
        let change = self.source.changed_to(file, &now);
        // A read that reaches the cut may notice it first, and the kind should not depend on that.
        if now.size < self.source.size() {
            return Err(error!(Io, "{change}; was it truncated?").following(&change));
        }
        Err(change)
    }

    /// The same for a file that has no open descriptor. One that is gone from its path cannot be read any more.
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
        // A write is reported only when it ends, so it may have been under way when a new mtime was accepted.
        self.status() == *now && (now.mtime == self.source.status.mtime || !self.is_written())
    }

    fn is_written(&self) -> bool {
        self.events.as_ref().is_some_and(|events| events.seen().has_been_written)
    }

    /// What to accept from now on, or `None` if the contents may have changed.
    fn explain(&self, file: &File, before: &Accepted, now: FileStatus) -> Result<Option<Accepted>> {
        let Self { source, events, .. } = self;
        let is_same_but_for = |status| status_changes(&before.status, &status).is_empty();
        let FileStatus { mtime, ctime, .. } = before.status;
        if !is_same_but_for(FileStatus { mtime, ctime, ..now }) {
            return Ok(None);
        }
        let seen = events.as_ref().map(|events| {
            std::thread::sleep(EVENT_DELAY);
            events.seen()
        });
        let seen = seen.unwrap_or_default();
        let is_at_its_path = source.status_at_path().is_some();
        let shows_in_status =
            now.attributes != before.status.attributes || is_at_its_path != before.is_at_its_path;
        let has_cause = is_same_but_for(now)
            || seen.metadata_changes > before.metadata_changes
            || (now.mtime == mtime && shows_in_status);
        if seen.has_been_written || !has_cause {
            return Ok(None);
        }
        let header_changes = source.header_changes(file, now.size).map_err(|cause| source.io_error(cause))?;
        let sample = sample_digest(file, now.size).map_err(|cause| source.io_error(cause))?;
        let is_same = header_changes.is_empty() && sample == self.sample;
        // If the times have moved again meanwhile, the events may be of that change, so they are left to explain it.
        let is_settled = source.status_of(file)?.ctime == now.ctime;
        let metadata_changes = if is_settled { seen.metadata_changes } else { before.metadata_changes };
        Ok(is_same.then_some(Accepted { status: now, is_at_its_path, metadata_changes }))
    }
}

/// Makes every check fail once one has found a change, even if the file is then put back.
#[derive(Default)]
pub(crate) struct FirstChange(OnceLock<Error>);

impl FirstChange {
    pub fn check(&self, check: impl FnOnce() -> Result<()>) -> Result<()> {
        if let Some(change) = self.0.get() {
            return Err(change.clone());
        }
        // A check that could not be made says nothing about the file.
        check().map_err(|error| match error.raw_os_error() {
            Some(_) => error,
            None => self.0.get_or_init(|| logged(error)).clone(),
        })
    }
}

fn logged(change: Error) -> Error {
    tracing::error!("{change}; requests fail until the model is loaded again");
    change
}
